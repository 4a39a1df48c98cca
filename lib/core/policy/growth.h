/* Takes a new segment from the driver, within the limit. See "Placement" in docs/design.md. */
#ifndef UNIPOOL_CORE_POLICY_GROWTH_H_
#define UNIPOOL_CORE_POLICY_GROWTH_H_

#include "lib/core/policy/pool.h"

typedef enum unipool_effort {
  UNIPOOL_IF_ROOM,
  UNIPOOL_LAST_TRY /* the smallest segment will do, and a little over the limit */
} unipool_effort;

/* Gives the block that `lookup` asks for: from the new segment, unless releasing has turned one up.
 */
unipool_status unipool_grow(unipool_pool_state *pool, const unipool_lookup *lookup,
                            unipool_effort effort, unipool_block **block, bool *from_driver);

/* Counts plain memory that is about to be taken, if the limit allows it. Needs no scope. */
bool unipool_growth_set_aside(unipool_pool_state *pool, size_t size, unipool_effort effort);

#endif /* UNIPOOL_CORE_POLICY_GROWTH_H_ */
