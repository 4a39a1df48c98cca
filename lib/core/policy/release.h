/* Moves idle memory outwards: from events and graphs to the free lists, from there to its stream
 * cache's private stream or, once a marker has passed, to anyone. See "Release" in docs/design.md.
 * Only giving plain memory back waits for the GPU. */
#ifndef UNIPOOL_CORE_POLICY_RELEASE_H_
#define UNIPOOL_CORE_POLICY_RELEASE_H_

#include "lib/core/cuda/marker.h"
#include "lib/core/policy/pool.h"

/* Free lists the blocks whose events have passed or whose graphs have died. If another thread is at
 * the driver, events are left for later unless `surely`. */
void unipool_collect(unipool_pool_state *pool, bool surely);

/* The same, and merges all bins. */
void unipool_gather(unipool_pool_state *pool);

/* Opens to anyone what was freed at stamps under `before`, which must have passed. */
void unipool_release(unipool_pool_state *pool, uint64_t before, unipool_release_depth depth);

/* The same for all memory whose work is seen to have finished, except graphs' inputs. */
void unipool_release_finished(unipool_pool_state *pool);

/* Before a request goes to the driver: gives the driver what its stream cache has cached, and
 * releases what could spare the pool from growing. The caller holds the slow path's lock. */
void unipool_release_for(unipool_pool_state *pool, const unipool_lookup *lookup);

/* Whether the cache, with `more`, has passed the `cache` option. Gaps do not count, since they
 * cannot go back. It needs no scope. */
static inline bool unipool_is_over_bound(const unipool_pool_state *pool, uint64_t more) {
  return UNIPOOL_PEEK(pool->heap.releasable) + more > UNIPOOL_PEEK(pool->settings.cache_limit) &&
         pool->memory.pool;
}

/* Gives the driver as much of the cache as it can have now. It enters its own scope. If another
 * thread is at the driver, it does nothing unless `surely`. */
void unipool_release_over_bound(unipool_pool_state *pool, bool surely);

typedef enum unipool_freeing {
  UNIPOOL_WITHOUT_WAITING,
  UNIPOOL_PLAIN_TOO,   /* for which the driver waits for the device */
  UNIPOOL_EXPORTED_TOO /* a last resort: once trimmed, they are in no counter */
} unipool_freeing;

/* Gives the driver the empty segments that are open to anyone. The caller holds the slow path's
 * lock. */
void unipool_free_segments(unipool_pool_state *pool, unipool_freeing which);

/* Does so without waiting, and has the driver's pool give the device all released memory but
 * `keep`. */
unipool_status unipool_trim_to(unipool_pool_state *pool, uint64_t keep);

#endif /* UNIPOOL_CORE_POLICY_RELEASE_H_ */
