/* Gives the card the part of the driver's pool that has not been needed for the `idle_release`
 * period, while the program goes on with the rest. Only the monitor calls it. */
#ifndef UNIPOOL_CORE_POLICY_IDLE_RELEASE_H_
#define UNIPOOL_CORE_POLICY_IDLE_RELEASE_H_

#include "lib/core/policy/pool.h"

/* The period is watched in parts, so memory goes back at most one part late. */
enum { UNIPOOL_PERIOD_PARTS = 4 };

/* It starts as zeros. */
typedef struct unipool_idle_watch {
  uint64_t highs[1 + UNIPOOL_PERIOD_PARTS]; /* the most used, in this part and in those before it */
  uint64_t part_began;
} unipool_idle_watch;

void unipool_idle_release_look(unipool_pool_state *pool, unipool_idle_watch *watch);

#endif /* UNIPOOL_CORE_POLICY_IDLE_RELEASE_H_ */
