/* Rising sizes of pinned memory. Each would leave an idle block behind that is too small for the
 * next, and that only an idle device lets anyone else have. So a request that has outgrown such a
 * block gets a power of two, as from the frameworks' own pools. A device's pool is not affected. */
#ifndef UNIPOOL_CORE_POLICY_OUTGROWN_H_
#define UNIPOOL_CORE_POLICY_OUTGROWN_H_

#include "lib/core/policy/pool.h"

/* Whether a busy device keeps even fenced chunks from going back. Needs a scope, as do the rest. */
bool unipool_outgrown_chunks_are_stuck(unipool_pool_state *pool);

/* The size to take from the shelves, once the request's own has failed it. */
size_t unipool_outgrown_size_to_reuse(unipool_pool_state *pool, const unipool_need *need);

/* The size to ask the driver for. */
size_t unipool_outgrown_size_to_pin(unipool_pool_state *pool, const unipool_need *need);

#endif /* UNIPOOL_CORE_POLICY_OUTGROWN_H_ */
