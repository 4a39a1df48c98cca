/* Starts a device's pool on first use. */
#ifndef UNIPOOL_CORE_API_START_H_
#define UNIPOOL_CORE_API_START_H_

#include "lib/core/policy/pool.h"

/* Held while a pool starts. */
extern pthread_mutex_t unipool_start_lock;

/* Opens, changes or closes the file, as the `trace` option now says. */
unipool_status unipool_start_trace(void);

/* Also rebuilds what a device reset has destroyed. */
unipool_status unipool_start(unipool_pool_state **pool, int ordinal);

/* The same, and enters the pool's scope. */
unipool_status unipool_start_and_enter(unipool_pool_state **pool, int ordinal,
                                       unipool_scope *scope);

/* Applies the options to a pool, and starts the threads that they need. Needs the pool's scope. */
unipool_status unipool_apply_options(unipool_pool_state *pool);

/* As unipool_start, for a device or UNIPOOL_HOST. unipool_start_and_enter accepts both too. */
unipool_status unipool_start_numbered(unipool_pool_state **pool, int number);

#endif /* UNIPOOL_CORE_API_START_H_ */
