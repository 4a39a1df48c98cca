/* Serves a miss: from the free lists, then from the driver, then by recovery. */
#ifndef UNIPOOL_CORE_POLICY_SLOW_PATH_H_
#define UNIPOOL_CORE_POLICY_SLOW_PATH_H_

#include "lib/core/policy/pool.h"

/* Gives a detached block. `from_driver` says whether it is in a new segment. */
unipool_status unipool_slow_path(unipool_pool_state *pool, unipool_stream_cache *cache,
                                 const unipool_lookup *lookup, unipool_block **block,
                                 bool *from_driver);

#endif /* UNIPOOL_CORE_POLICY_SLOW_PATH_H_ */
