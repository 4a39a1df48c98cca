/* What the driver can still get without asking us, for code, for stacks and for callers that we do
 * not see. See "Giving back" in docs/design.md. */
#ifndef UNIPOOL_CORE_POLICY_HEADROOM_H_
#define UNIPOOL_CORE_POLICY_HEADROOM_H_

#include "lib/core/policy/settings.h"

/* Asks the driver. If the headroom is short, it stays in doubt. */
void unipool_headroom_measure(unipool_pool_state *pool);

/* For whatever takes memory of the card. It needs no scope. */
void unipool_headroom_spend(unipool_pool_state *pool, uint64_t bytes);

/* Whether the cache could hold more than it may while the headroom is short. It needs no scope. */
static inline bool unipool_headroom_is_at_stake(const unipool_pool_state *pool) {
  uint64_t small = UNIPOOL_PEEK(pool->settings.small_cache_limit);
  return UNIPOOL_PEEK(pool->backing.on_card) > small &&
         unipool_settings_cache_limit(&pool->settings) > small;
}

/* Whether it must be measured before it is relied on. It needs no scope. */
static inline bool unipool_headroom_in_doubt(const unipool_pool_state *pool) {
  return UNIPOOL_PEEK(pool->headroom.spent) >= UNIPOOL_PEEK(pool->headroom.lasts_until);
}

#endif /* UNIPOOL_CORE_POLICY_HEADROOM_H_ */
