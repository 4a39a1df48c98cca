/* The names that bytes are counted under. */
#ifndef UNIPOOL_CORE_SUPPORT_OWNERS_H_
#define UNIPOOL_CORE_SUPPORT_OWNERS_H_

#include <stdbool.h>
#include <unipool/unipool.h>

enum { UNIPOOL_MAX_OWNERS = 16 };

unipool_status unipool_owner_check(unipool_owner owner);
int unipool_owner_count(void);
const char *unipool_owner_name(unipool_owner owner);

typedef struct unipool_label {
  char text[128];
} unipool_label;

/* Who may hold the pool's memory without unipool, such as "solver+other". */
unipool_label unipool_unrouted_label(void);

bool unipool_unrouted_named(void);

/* The owner whose request this thread is serving: see unipool_adapter_requester. */
extern _Thread_local const char *unipool_requester;

#endif /* UNIPOOL_CORE_SUPPORT_OWNERS_H_ */
