/* Turns the options into a pool's settings. */
#ifndef UNIPOOL_CORE_POLICY_SETTINGS_H_
#define UNIPOOL_CORE_POLICY_SETTINGS_H_

#include "lib/core/policy/pool.h"

unipool_status unipool_settings_apply(unipool_pool_state *pool);

/* Makes the driver's pool hold what the `reserve` option says. */
unipool_status unipool_settings_reserve(unipool_pool_state *pool);

#endif /* UNIPOOL_CORE_POLICY_SETTINGS_H_ */
