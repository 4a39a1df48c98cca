#include "lib/core/policy/growth.h"

#include "lib/core/policy/release.h"
#include "lib/core/sources/confinement.h"
#include "lib/core/support/message.h"

/* Whole blocks of this size fill it. Under a limit it is smaller. */
static size_t shared_chunk_size(const unipool_pool_state *pool, size_t size) {
  uint64_t share = pool->settings.limit / UNIPOOL_SHARED_CHUNKS_PER_LIMIT;
  if (pool->settings.limit && share < UNIPOOL_GRANULE) return unipool_max(share / size, 1) * size;
  return size <= UNIPOOL_LARGEST_SMALL ? UNIPOOL_GRANULE : unipool_round_up(UNIPOOL_GRANULE, size);
}

/* A block under a granule that outlives larger ones on either side would keep up to two granules.
 * So where it would open a new one, it gets neighbours of its own size. */
static bool needs_neighbours(const unipool_pool_state *pool, size_t size) {
  if (size <= UNIPOOL_LARGEST_MEDIUM) return true;
  if (size >= UNIPOOL_GRANULE || pool->backing.on_the_host || !pool->backing.pool) return false;
  unipool_totals totals = unipool_backing_totals(&pool->backing);
  return totals.reserved - totals.used < 2 * UNIPOOL_GRANULE;
}

/* The driver can place a block's successors only if it gets the block back in time for them. */
static bool driver_places(const unipool_pool_state *pool, const unipool_need *need) {
  return pool->backing.pool && (!need->home || need->home->kind == UNIPOOL_FOR_ANYONE ||
                                (unipool_need_is_a_lanes(need) && unipool_pool_confines(pool)));
}

static unipool_chunk exact_chunk(const unipool_pool_state *pool, const unipool_need *need) {
  unipool_chunk chunk = {.size = need->size,
                         .source = need->source ? need->source : pool->backing.source};
  chunk.tier = !unipool_pool_may_reuse(pool, need)   ? UNIPOOL_SINGLE
               : need->size <= UNIPOOL_LARGEST_SMALL ? UNIPOOL_SMALL
               : driver_places(pool, need)           ? UNIPOOL_WHOLE
                                                     : UNIPOOL_SPLIT;
  return chunk;
}

static unipool_chunk ample_chunk(unipool_pool_state *pool, const unipool_need *need) {
  unipool_chunk chunk = exact_chunk(pool, need);
  if (chunk.tier == UNIPOOL_SINGLE) return chunk;
  if (needs_neighbours(pool, need->size)) {
    chunk.size = shared_chunk_size(pool, need->size);
    chunk.tier = unipool_tier_for(need->size);
  } else if (pool->backing.on_the_host && !pool->settings.limit &&
             unipool_heap_is_outgrown(&pool->heap, need)) {
    /* Rising sizes would each leave a pinned chunk behind, which cannot go back yet. */
    chunk.size = (size_t)1 << unipool_doublings(need->size);
    chunk.tier = UNIPOOL_SPLIT;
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

/* The limit as the driver's steps allow it to be kept. */
static uint64_t most_reserved(const unipool_pool_state *pool) {
  uint64_t limit = pool->settings.limit;
  return limit ? unipool_round_up(limit, UNIPOOL_GRANULE) + UNIPOOL_GRANULE : UINT64_MAX;
}

/* Other pools' idle memory is in no figure of ours. A plain request draws on it, or fails at once.
 */
static bool driver_finds(uint64_t bytes) {
  CUdeviceptr address = 0;
  return !unipool_cuda.plain_alloc(&address, bytes) && !unipool_cuda.plain_free(address);
}

/* The driver would reserve the whole card before it refused. */
static bool has_room(const unipool_pool_state *pool, unipool_totals totals, size_t size,
                     const unipool_confined *own, unipool_effort effort) {
  const unipool_backing *backing = &pool->backing;
  uint64_t idle =
      unipool_excess(totals.reserved - totals.used, unipool_confined_bytes(backing, own));
  uint64_t growth = unipool_excess(size, idle);
  if (!growth) return true;
  if (effort != UNIPOOL_LAST_TRY && totals.reserved + growth > most_reserved(pool)) return false;
  if (backing->managed || growth <= unipool_backing_room(backing)) return true;
  return effort == UNIPOOL_LAST_TRY &&
         (!backing->pool || backing->on_the_host || driver_finds(growth));
}

static void undo(unipool_pool_state *pool, unipool_confined *own, const unipool_chunk *chunk) {
  if (own) {
    unipool_confined_undo(&pool->backing, own, chunk);
  } else if (!unipool_backing_give(&pool->backing, chunk, pool->device->own_stream)) {
    unipool_backing_settle(&pool->backing);
  }
}

static CUresult take(unipool_pool_state *pool, unipool_chunk *chunk, unipool_confined *own,
                     unipool_effort effort) {
  unipool_backing *backing = &pool->backing;
  /* A loop's usual request is for memory that it has just freed, and needs no figures. */
  if (pool->settings.limit || !own || own->unfinished < chunk->size) {
    unipool_totals totals = unipool_backing_totals(backing);
    if (!limit_allows(pool, totals.used, chunk->size, effort) ||
        !has_room(pool, totals, chunk->size, own, effort))
      return CUDA_ERROR_OUT_OF_MEMORY;
  }
  CUresult result = own ? unipool_confined_take(backing, own, chunk)
                        : unipool_backing_take(backing, chunk, pool->device->own_stream);
  if (result) return result;
  unipool_peak_raise(&pool->supply.most_used, backing->on_card + backing->plain);
  if (!pool->settings.limit || chunk->source != &unipool_pool_source) return CUDA_SUCCESS;

  /* The driver grows rather than join holes that work may still be using. */
  uint64_t reserved = unipool_backing_totals(backing).reserved;
  if (effort != UNIPOOL_LAST_TRY &&
      reserved > unipool_max(most_reserved(pool), pool->supply.reserved)) {
    undo(pool, own, chunk);
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  pool->supply.reserved = reserved;
  return CUDA_SUCCESS;
}

static unipool_status grow(unipool_pool_state *pool, const unipool_need *need,
                           unipool_effort effort, unipool_block **block) {
  unipool_give_chunks(pool, UNIPOOL_WITHOUT_WAITING);
  unipool_confined *own = unipool_confined_for(&pool->backing, need);
  unipool_chunk chunk = ample_chunk(pool, need);
  CUresult result = take(pool, &chunk, own, UNIPOOL_IF_ROOM);
  bool smaller_will_do = need->size > UNIPOOL_LARGEST_MEDIUM && chunk.size > need->size;
  if (result == CUDA_ERROR_OUT_OF_MEMORY && (smaller_will_do || effort == UNIPOOL_LAST_TRY)) {
    if (effort == UNIPOOL_LAST_TRY && pool->backing.exportable)
      unipool_give_chunks(pool, UNIPOOL_EXPORTED_TOO);
    chunk = exact_chunk(pool, need);
    result = take(pool, &chunk, own, effort);
  }
  UNIPOOL_TRY(unipool_driver_status(result, "allocating"));
  /* What was added for rising sizes must still be there when the next one comes. */
  bool keeps_the_rest = own || (chunk.tier == UNIPOOL_SPLIT && unipool_need_is_a_lanes(need));
  if ((*block = unipool_heap_grow(&pool->heap, &chunk, need, keeps_the_rest))) return UNIPOOL_OK;
  undo(pool, own, &chunk);
  return unipool_fail_host_memory();
}

unipool_status unipool_grow(unipool_pool_state *pool, const unipool_need *need,
                            unipool_effort effort, unipool_block **block, bool *from_driver) {
  unipool_lock(&pool->supply.lock, UNIPOOL_RANK_SUPPLY);
  unipool_release_for(pool, need);
  *block = unipool_pool_may_reuse(pool, need)
               ? unipool_heap_take(&pool->heap, need, UNIPOOL_FENCED_TOO)
               : NULL;
  *from_driver = !*block;
  unipool_status status = *block ? UNIPOOL_OK : grow(pool, need, effort, block);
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
