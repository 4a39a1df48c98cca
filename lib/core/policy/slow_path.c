#include "lib/core/policy/slow_path.h"

#include "lib/core/policy/recovery.h"
#include "lib/core/policy/release.h"

static unipool_block *from_lists(unipool_pool_state *pool, unipool_stream_cache *cache,
                                 const unipool_lookup *lookup) {
  if (lookup->size <= UNIPOOL_LARGEST_SMALL &&
      UNIPOOL_PEEK(cache->binned) >
          UNIPOOL_PEEK(pool->heap.in_small_segments) / UNIPOOL_BINNED_PART) {
    unipool_caches_empty_bins(&pool->caches, cache);
  }
  return unipool_heap_take(&pool->heap, lookup, UNIPOOL_RELEASED_TOO);
}

typedef struct attempt {
  const unipool_lookup *lookup;
  unipool_block **block;
} attempt;

static unipool_status retry(unipool_pool_state *pool, unipool_effort effort, void *argument) {
  const attempt *again = argument;
  unipool_status status = unipool_grow(pool, again->lookup, effort, again->block, &(bool){false});
  if (status != UNIPOOL_OUT_OF_MEMORY || effort != UNIPOOL_LAST_TRY ||
      !unipool_pool_may_reuse(pool, again->lookup))
    return status;
  *again->block = unipool_heap_take(&pool->heap, again->lookup, UNIPOOL_ANY_KIND);
  return *again->block ? UNIPOOL_OK : status;
}

static bool could_ever_fit(const unipool_pool_state *pool, size_t size) {
  uint64_t limit = pool->settings.limit;
  return (!limit || size <= limit) && (pool->memory.managed || size <= pool->memory.total);
}

unipool_status unipool_slow_path(unipool_pool_state *pool, unipool_stream_cache *cache,
                                 const unipool_lookup *lookup, unipool_block **block,
                                 bool *from_driver) {
  *from_driver = false;
  if (!could_ever_fit(pool, lookup->size)) return UNIPOOL_OUT_OF_MEMORY;
  unipool_collect(pool, true);
  if (unipool_pool_may_reuse(pool, lookup) && (*block = from_lists(pool, cache, lookup)))
    return UNIPOOL_OK;
  unipool_status status = unipool_grow(pool, lookup, UNIPOOL_IF_ROOM, block, from_driver);
  if (status != UNIPOOL_OUT_OF_MEMORY || lookup->optional) return status;
  return unipool_recover(pool, lookup->size, retry, &(attempt){lookup, block});
}
