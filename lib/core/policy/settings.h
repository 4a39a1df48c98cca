/* Turns the options into a pool's settings. */
#ifndef UNIPOOL_CORE_POLICY_SETTINGS_H_
#define UNIPOOL_CORE_POLICY_SETTINGS_H_

#include "lib/core/policy/pool.h"

unipool_status unipool_settings_apply(unipool_pool_state *pool);

/* Makes the driver's pool hold what the `reserve` option says. */
unipool_status unipool_settings_reserve(unipool_pool_state *pool);

/* Needs no scope. */
static inline uint64_t unipool_settings_cache_limit(const unipool_settings *settings) {
  bool beside_outsiders = UNIPOOL_PEEK(settings->has_outsider) || unipool_outsiders_expected();
  return beside_outsiders ? UNIPOOL_PEEK(settings->small_cache_limit)
                          : UNIPOOL_PEEK(settings->cache_limit);
}

#endif /* UNIPOOL_CORE_POLICY_SETTINGS_H_ */
