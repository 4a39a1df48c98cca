/* Moves freed memory from events and graphs to the free lists, and from there to a private stream
 * or, once a marker has passed, to anyone. See "Release" in docs/design.md. Only freeing plain
 * memory waits for the GPU. */
#ifndef UNIPOOL_CORE_POLICY_RELEASE_H_
#define UNIPOOL_CORE_POLICY_RELEASE_H_

#include "lib/core/cuda/marker.h"
#include "lib/core/policy/pool.h"

/* Moves blocks whose events have passed or whose graphs have died to free lists. If the slow path's
 * lock is taken, it skips the events unless `must_lock`. */
void unipool_collect(unipool_pool_state *pool, bool must_lock);

/* The same, and merges all bins. */
void unipool_collect_and_merge(unipool_pool_state *pool);

/* Releases what was freed at stamps under `before`, which must have passed. */
void unipool_release(unipool_pool_state *pool, uint64_t before, unipool_release_depth depth);

/* The same for all memory whose work is seen to have finished, except graphs' inputs. */
void unipool_release_finished(unipool_pool_state *pool);

/* Confines the list's empty segments. Needs the slow path's lock, and for mapped pages no scope. */
void unipool_confine_list(unipool_pool_state *pool, unipool_free_list *list);

/* Before a request goes to the driver: confines its cache's empty segments, and releases what could
 * keep the pool from growing. Needs the slow path's lock. */
void unipool_release_for(unipool_pool_state *pool, const unipool_lookup *lookup);

/* Whether the cache plus `more` exceeds the `cache` option. Only empty segments count, and only
 * on the driver's pool, which can lend what the cache gives up. Needs no scope. */
static inline bool unipool_is_over_bound(const unipool_pool_state *pool, uint64_t more) {
  return UNIPOOL_PEEK(pool->heap.releasable) + more > UNIPOOL_PEEK(pool->settings.cache_limit) &&
         pool->memory.pool && !unipool_memory_is_mapped(&pool->memory);
}

/* Confines or releases what it can of the cache. Needs no scope. If the slow path's lock is taken,
 * it does nothing unless `must_lock`. */
void unipool_release_over_bound(unipool_pool_state *pool, bool must_lock);

typedef enum unipool_freeing {
  UNIPOOL_WITHOUT_WAITING,
  UNIPOOL_PLAIN_TOO,   /* for which the driver waits for the device */
  UNIPOOL_EXPORTED_TOO /* a last resort: once trimmed, they are in no counter */
} unipool_freeing;

/* Frees the empty released segments to the driver. Needs the slow path's lock. */
void unipool_free_segments(unipool_pool_state *pool, unipool_freeing which);

/* Does so without waiting, and trims the driver's pool to `keep` bytes. */
unipool_status unipool_trim_to(unipool_pool_state *pool, uint64_t keep);

#endif /* UNIPOOL_CORE_POLICY_RELEASE_H_ */
