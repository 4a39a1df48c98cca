#include "lib/core/policy/supply.h"

#include "lib/core/base/clock.h"
#include "lib/core/policy/outgrown.h"
#include "lib/core/policy/patience.h"
#include "lib/core/policy/reclaim.h"
#include "lib/core/policy/recovery.h"

static unipool_block *from_shelves(unipool_pool_state *pool, unipool_lane *lane,
                                   const unipool_need *need) {
  unipool_reclaim_finished(pool, true);
  if (need->size <= UNIPOOL_LARGEST_SMALL &&
      UNIPOOL_PEEK(lane->binned) > UNIPOOL_PEEK(pool->heap.in_small_chunks) / UNIPOOL_BINNED_PART) {
    unipool_lanes_empty_bins(&pool->lanes, lane);
  }
  return unipool_heap_take(&pool->heap, need, UNIPOOL_FENCED_TOO);
}

/* Whether the driver can cut a new chunk from what the pool holds already. */
static bool can_be_cut(const unipool_pool_state *pool, unipool_gain gain, size_t size) {
  uint64_t lacking = unipool_excess(unipool_max(size, UNIPOOL_GRANULE), gain.needs_no_fence);
  if (pool->supply.given_back < lacking) return false;
  if (!lacking || !pool->backing.pool) return true;
  /* The driver may since have lent or released what we gave it. */
  unipool_totals totals = unipool_backing_totals(&pool->backing);
  return totals.reserved - totals.used >= lacking;
}

/* Small and large requests could take each other's chunks in every lap of a loop, with a fence each
 * way. So small ones soon take back what they have lost, and nothing in return. */
static bool is_owed(const unipool_pool_state *pool, size_t size) {
  return size <= UNIPOOL_LARGEST_SMALL && pool->supply.owed_to_small &&
         pool->supply.repayments >= UNIPOOL_REPAYMENTS_OF_A_LOOP;
}

/* NULL if the driver is to be asked after all. */
static unipool_block *rather_than_grow(unipool_pool_state *pool, const unipool_lane *lane,
                                       const unipool_need *need) {
  if (is_owed(pool, need->size)) return NULL;
  unipool_gain gain = unipool_heap_gain(&pool->heap, need);
  if (can_be_cut(pool, gain, need->size)) {
    if (!gain.needs_no_fence || !unipool_outgrown_chunks_are_stuck(pool)) return NULL;
    unipool_block *block = unipool_heap_take(&pool->heap, need, UNIPOOL_LOOSE_FIT);
    gain.needs_no_fence = 0; /* the driver gets none of them to cut from */
    if (block || can_be_cut(pool, gain, need->size)) return block;
  }
  if (unipool_patience_try_fence(pool, lane, need->size, gain)) {
    unipool_block *block = unipool_heap_take(&pool->heap, need, UNIPOOL_FENCED_TOO);
    if (block || can_be_cut(pool, unipool_heap_gain(&pool->heap, need), need->size)) return block;
  }
  return unipool_heap_take(&pool->heap, need, UNIPOOL_LOOSE_FIT);
}

static bool may_reuse(const unipool_pool_state *pool, const unipool_need *need) {
  return pool->settings.cache_limit && !need->as_device_memory;
}

typedef struct attempt {
  const unipool_need *need;
  unipool_block **block;
} attempt;

static unipool_status retry(unipool_pool_state *pool, unipool_effort effort, void *argument) {
  const attempt *again = argument;
  bool caches = may_reuse(pool, again->need);
  if (caches && (*again->block = unipool_heap_take(&pool->heap, again->need, UNIPOOL_FENCED_TOO)))
    return UNIPOOL_OK;
  unipool_status status = unipool_grow(pool, again->need, effort, again->block);
  if (status != UNIPOOL_OUT_OF_MEMORY || effort != UNIPOOL_LAST_TRY || !caches) return status;
  *again->block = unipool_heap_take(&pool->heap, again->need, UNIPOOL_ANY_TIER);
  if (*again->block) unipool_reclaim_to_driver(pool, 0, UINT64_MAX);
  return *again->block ? UNIPOOL_OK : status;
}

/* What the driver's pool seemed to have room for can turn out to be holes. Recovery would then wait
 * long for a busy device, in order to cut anew a chunk that fits as it is. */
static bool rather_than_wait(unipool_pool_state *pool, attempt *again) {
  if (!may_reuse(pool, again->need) || !unipool_heap_has_loose_fit(&pool->heap, again->need))
    return false;
  unipool_fence_plan plan = {unipool_deadline(UNIPOOL_LONGEST_WAIT_FOR_OWN), UNIPOOL_IF_QUIET,
                             false};
  if (!unipool_reclaim_fence(pool, plan)) return !retry(pool, UNIPOOL_IF_ROOM, again);
  *again->block = unipool_heap_take(&pool->heap, again->need, UNIPOOL_LOOSE_FIT);
  return *again->block;
}

static bool could_ever_fit(const unipool_pool_state *pool, size_t size) {
  uint64_t limit = pool->settings.limit;
  return (!limit || size <= limit) && (pool->backing.managed || size <= pool->backing.total);
}

unipool_status unipool_supply(unipool_pool_state *pool, unipool_lane *lane,
                              const unipool_need *need, unipool_block **block, bool *from_driver) {
  bool may_fit = could_ever_fit(pool, need->size);
  *block = NULL;
  unipool_need ample = *need;
  if (may_fit && may_reuse(pool, need)) {
    ample.size = unipool_outgrown_size_to_reuse(pool, need);
    *block = from_shelves(pool, lane, &ample);
    if (!*block) *block = rather_than_grow(pool, lane, &ample);
    if (!*block) ample.size = unipool_outgrown_size_to_pin(pool, &ample);
  }
  *from_driver = !*block;
  if (*block) return UNIPOOL_OK;

  unipool_status status =
      may_fit ? unipool_grow(pool, &ample, UNIPOOL_IF_ROOM, block) : UNIPOOL_OUT_OF_MEMORY;
  if (status == UNIPOOL_OUT_OF_MEMORY && ample.size > need->size)
    status = unipool_grow(pool, need, UNIPOOL_IF_ROOM, block);
  if (status != UNIPOOL_OUT_OF_MEMORY || !may_fit || need->dispensable) return status;
  attempt again = {need, block};
  if (rather_than_wait(pool, &again)) return UNIPOOL_OK;
  return unipool_recover(pool, need->size, retry, &again);
}
