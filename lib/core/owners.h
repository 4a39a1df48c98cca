/* The names that bytes are counted under. */
#ifndef UNIPOOL_CORE_OWNERS_H_
#define UNIPOOL_CORE_OWNERS_H_

#include <unipool/unipool.h>

unipool_status unipool_owner_check(unipool_owner owner);
int unipool_owner_count(void);
const char *unipool_owner_name(unipool_owner owner);

typedef struct unipool_label {
  char text[128];
} unipool_label;

/* Who may hold the pool's memory without unipool, such as "jax+other". */
unipool_label unipool_outsiders(void);

#endif /* UNIPOOL_CORE_OWNERS_H_ */
