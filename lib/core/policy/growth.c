#include "lib/core/policy/growth.h"

#include "lib/core/base/clock.h"
#include "lib/core/base/message.h"
#include "lib/core/policy/headroom.h"
#include "lib/core/policy/reclaim.h"

/* For small and medium blocks: one granule, or two if blocks of this size would fill one badly. */
static size_t shared_chunk_size(const unipool_pool_state *pool, size_t size) {
  size_t chunk =
      UNIPOOL_GRANULE % size > UNIPOOL_GRANULE / 8 ? 2 * UNIPOOL_GRANULE : UNIPOOL_GRANULE;
  uint64_t share = pool->settings.limit / UNIPOOL_SHARED_CHUNKS_PER_LIMIT;
  return pool->settings.limit && share < chunk ? unipool_max(share / size, 1) * size : chunk;
}

/* Every chunk that lies empty goes back first. The driver can remap only whole granules, so it does
 * little with one here and one there. */
static unipool_chunk plan_chunk(unipool_pool_state *pool, const unipool_need *need) {
  size_t size = need->size;
  unipool_chunk chunk = {.size = size, .kind = pool->backing.kind, .tier = unipool_tier_of(size)};
  if (unipool_reclaim_await_giving(pool, unipool_deadline(UNIPOOL_GLANCE)))
    unipool_reclaim_chunks(pool);
  if (need->as_device_memory) {
    chunk.kind = UNIPOOL_FROM_HOST;
    chunk.tier = UNIPOOL_SINGLE;
    uint64_t reserved = unipool_backing_totals(&pool->backing).reserved - pool->backing.plain;
    unipool_backing_trim(&pool->backing, unipool_excess(reserved, size));
  } else if (!pool->settings.cache_limit) {
    chunk.tier = UNIPOOL_SINGLE;
  } else if (chunk.tier != UNIPOOL_LARGE) {
    chunk.size = shared_chunk_size(pool, size);
  } else if (pool->supply.given_back >= size / 2) {
    size_t spare = unipool_min(size / UNIPOOL_SPARE_PART, UNIPOOL_GRANULE);
    chunk.size = unipool_round_up(size + spare, UNIPOOL_ALIGNMENT);
    if (size <= UNIPOOL_LARGEST_EXPORT)
      chunk.size = unipool_min(chunk.size, UNIPOOL_LARGEST_EXPORT);
  }
  return chunk;
}

static bool limit_allows(const unipool_pool_state *pool, uint64_t used, size_t size,
                         unipool_effort effort) {
  uint64_t limit = pool->settings.limit;
  if (!limit || used + size <= limit) return true;
  /* Gaps in our chunks are not the program's doing, so a little of them is forgiven. */
  uint64_t forgiven = unipool_min(unipool_pool_idle(pool), limit / UNIPOOL_LIMIT_SLACK_PART);
  return effort == UNIPOOL_LAST_TRY && used + size <= limit + forgiven;
}

/* The driver would reserve the whole card before it refused. */
static bool card_has_room(unipool_pool_state *pool, unipool_totals totals, size_t size) {
  uint64_t growth = unipool_excess(size, totals.reserved - totals.used);
  if (!growth || pool->backing.managed) return true;
  uint64_t free_bytes = unipool_backing_room(&pool->backing);
  pool->supply.card_free = growth <= free_bytes ? free_bytes - growth : free_bytes;
  return growth <= free_bytes;
}

/* Others' frees that are still in flight make the driver grow instead of reusing their memory. */
static bool overshot_limit(const unipool_pool_state *pool, uint64_t reserved_before) {
  uint64_t limit = pool->settings.limit;
  uint64_t reserved = limit ? unipool_backing_totals(&pool->backing).reserved : 0;
  return reserved > reserved_before &&
         reserved > unipool_round_up(limit, UNIPOOL_GRANULE) + UNIPOOL_GRANULE;
}

/* One that takes turns with us holds nothing when we grow. We borrow from the default pool beside
 * ours only what outsiders left there, so its peak shows them. */
void unipool_growth_look_for_outsider(unipool_pool_state *pool, unipool_totals totals) {
  const unipool_backing *backing = &pool->backing;
  uint64_t taken =
      unipool_max(unipool_backing_outside(backing, totals),
                  unipool_pool_counter(backing->beside, CU_MEMPOOL_ATTR_USED_MEM_HIGH, 0));
  if (taken > pool->device->total * UNIPOOL_SMALL_CACHE / 100) pool->settings.has_outsider = true;
}

static CUresult take(unipool_pool_state *pool, unipool_chunk *chunk, unipool_effort effort) {
  unipool_totals totals = unipool_backing_totals(&pool->backing);
  unipool_growth_look_for_outsider(pool, totals);
  bool last_try = effort == UNIPOOL_LAST_TRY;
  if (!limit_allows(pool, totals.used, chunk->size, effort) ||
      !(card_has_room(pool, totals, chunk->size) || last_try)) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  CUresult result = unipool_backing_take(&pool->backing, chunk);
  if (result) return result;
  if (!last_try && overshot_limit(pool, totals.reserved) &&
      !unipool_backing_give(&pool->backing, chunk)) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  unipool_headroom_spend(pool, chunk->size + UNIPOOL_GRANULE);
  pool->supply.given_back = unipool_excess(pool->supply.given_back, chunk->size);
  if (chunk->tier == UNIPOOL_SMALL && pool->supply.owed_to_small) {
    pool->supply.owed_to_small = unipool_excess(pool->supply.owed_to_small, chunk->size);
    pool->supply.repayments++;
  }
  return CUDA_SUCCESS;
}

static unipool_status carve(unipool_pool_state *pool, const unipool_chunk *chunk,
                            const unipool_need *need, unipool_block **block) {
  *block = unipool_heap_grow(&pool->heap, chunk, need);
  if (*block) return UNIPOOL_OK;
  unipool_backing_give(&pool->backing, chunk);
  return unipool_fail_host_memory();
}

unipool_status unipool_grow(unipool_pool_state *pool, const unipool_need *need,
                            unipool_effort effort, unipool_block **block) {
  unipool_lock(&pool->supply.lock, UNIPOOL_RANK_SUPPLY);
  unipool_chunk chunk = plan_chunk(pool, need);
  CUresult result = take(pool, &chunk, UNIPOOL_IF_ROOM);
  bool smaller_will_do = chunk.tier == UNIPOOL_LARGE && chunk.size > need->size;
  if (result == CUDA_ERROR_OUT_OF_MEMORY && (smaller_will_do || effort == UNIPOOL_LAST_TRY)) {
    unipool_reclaim_chunks(pool);
    chunk.size = need->size;
    if (effort == UNIPOOL_LAST_TRY) unipool_reclaim_exported_chunks(pool);
    result = take(pool, &chunk, effort);
  }
  unipool_status status =
      result ? unipool_driver_status(result, "allocating") : carve(pool, &chunk, need, block);
  unipool_unlock(&pool->supply.lock, UNIPOOL_RANK_SUPPLY);
  return status;
}

/* The driver's pool may hold more than it uses, and lends that only to a card that is full. */
bool unipool_growth_set_aside(unipool_pool_state *pool, size_t size, unipool_effort effort) {
  if (!pool->settings.limit) {
    pool->backing.plain += size;
    return true;
  }
  unipool_scope scope;
  if (unipool_pool_enter(pool, &scope)) return false;
  unipool_lock(&pool->supply.lock, UNIPOOL_RANK_SUPPLY);
  unipool_totals totals = unipool_backing_totals(&pool->backing);
  bool allowed =
      limit_allows(pool, effort == UNIPOOL_LAST_TRY ? totals.used : totals.reserved, size, effort);
  if (allowed) pool->backing.plain += size;
  unipool_unlock(&pool->supply.lock, UNIPOOL_RANK_SUPPLY);
  unipool_scope_leave(&scope);
  return allowed;
}
