#include "lib/core/policy/slow_path.h"

#include "lib/core/policy/recovery.h"
#include "lib/core/policy/release.h"

static unipool_block *from_shelves(unipool_pool_state *pool, unipool_lane *lane,
                                   const unipool_need *need) {
  if (need->size <= UNIPOOL_LARGEST_SMALL &&
      UNIPOOL_PEEK(lane->binned) > UNIPOOL_PEEK(pool->heap.in_small_chunks) / UNIPOOL_BINNED_PART) {
    unipool_lanes_empty_bins(&pool->lanes, lane);
  }
  return unipool_heap_take(&pool->heap, need, UNIPOOL_FENCED_TOO);
}

typedef struct attempt {
  const unipool_need *need;
  unipool_block **block;
} attempt;

static unipool_status retry(unipool_pool_state *pool, unipool_effort effort, void *argument) {
  const attempt *again = argument;
  unipool_status status = unipool_grow(pool, again->need, effort, again->block, &(bool){false});
  if (status != UNIPOOL_OUT_OF_MEMORY || effort != UNIPOOL_LAST_TRY ||
      !unipool_pool_may_reuse(pool, again->need))
    return status;
  *again->block = unipool_heap_take(&pool->heap, again->need, UNIPOOL_ANY_TIER);
  return *again->block ? UNIPOOL_OK : status;
}

static bool could_ever_fit(const unipool_pool_state *pool, size_t size) {
  uint64_t limit = pool->settings.limit;
  return (!limit || size <= limit) && (pool->backing.managed || size <= pool->backing.total);
}

unipool_status unipool_supply(unipool_pool_state *pool, unipool_lane *lane,
                              const unipool_need *need, unipool_block **block, bool *from_driver) {
  *from_driver = false;
  if (!could_ever_fit(pool, need->size)) return UNIPOOL_OUT_OF_MEMORY;
  unipool_collect(pool, true);
  if (unipool_pool_may_reuse(pool, need) && (*block = from_shelves(pool, lane, need)))
    return UNIPOOL_OK;
  unipool_status status = unipool_grow(pool, need, UNIPOOL_IF_ROOM, block, from_driver);
  if (status != UNIPOOL_OUT_OF_MEMORY || need->dispensable) return status;
  return unipool_recover(pool, need->size, retry, &(attempt){need, block});
}
