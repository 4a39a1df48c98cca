/* A miss: finds memory for a request that its stream cache has none for. */
#ifndef UNIPOOL_CORE_POLICY_SLOW_PATH_H_
#define UNIPOOL_CORE_POLICY_SLOW_PATH_H_

#include "lib/core/policy/pool.h"

/* Gives a block in hand. `from_driver` says whether the driver had to be asked for it. */
unipool_status unipool_slow_path(unipool_pool_state *pool, unipool_stream_cache *cache,
                                 const unipool_lookup *lookup, unipool_block **block,
                                 bool *from_driver);

#endif /* UNIPOOL_CORE_POLICY_SLOW_PATH_H_ */
