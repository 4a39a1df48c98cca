/* Takes a new segment from the driver, within the limit. See "Placement" in docs/design.md. */
#ifndef UNIPOOL_CORE_POLICY_GROWTH_H_
#define UNIPOOL_CORE_POLICY_GROWTH_H_

#include "lib/core/policy/pool.h"

typedef enum unipool_effort {
  UNIPOOL_IF_ROOM,
  UNIPOOL_LAST_TRY /* the smallest segment will do, and a little over the limit */
} unipool_effort;

/* Serves `lookup` from memory that it can release now, or else from a new segment. */
unipool_status unipool_grow(unipool_pool_state *pool, const unipool_lookup *lookup,
                            unipool_effort effort, unipool_block **block, bool *from_driver);

/* The same where the source can do without the driver, or NULL. Needs no scope, and never blocks.
 */
unipool_block *unipool_grow_without_driver(unipool_pool_state *pool, const unipool_lookup *lookup);

/* Counts plain memory that is about to be taken, if the limit allows it. Needs no scope. */
bool unipool_growth_count_plain(unipool_pool_state *pool, size_t size, unipool_effort effort);

/* The same for a waking region's pages, by the rules that admitted their segments. In a scope. */
bool unipool_growth_count_pages(unipool_pool_state *pool, const unipool_pages *pages,
                                unipool_effort effort);

#endif /* UNIPOOL_CORE_POLICY_GROWTH_H_ */
