/* What the library's own threads have in common: they take no signals, never bring a context back
 * after a reset, and leave the driver before it shuts down. */
#ifndef UNIPOOL_CORE_POLICY_BACKGROUND_H_
#define UNIPOOL_CORE_POLICY_BACKGROUND_H_

#include "lib/core/policy/pool.h"

/* The driver has started. `name` has at most 15 characters. */
bool unipool_background_start(const char *name, void *(*run)(void *), void *argument);

/* Call these around work that exit must wait for. False, with no end needed, once exit has
 * begun. */
bool unipool_background_begin(void);
void unipool_background_end(void);

/* Enters the pool's scope, between those two calls, unless its device has been reset. */
bool unipool_background_enter(const unipool_pool_state *pool, unipool_scope *scope);

#endif /* UNIPOOL_CORE_POLICY_BACKGROUND_H_ */
