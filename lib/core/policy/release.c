#include "lib/core/policy/release.h"

#include "lib/core/sources/confinement.h"
#include "lib/core/support/clock.h"

static void lock(unipool_pool_state *pool) {
  unipool_lock(&pool->supply.lock, UNIPOOL_RANK_SUPPLY);
}

static bool try_lock(unipool_pool_state *pool) {
  return unipool_try_lock(&pool->supply.lock, UNIPOOL_RANK_SUPPLY);
}

static void unlock(unipool_pool_state *pool) {
  unipool_unlock(&pool->supply.lock, UNIPOOL_RANK_SUPPLY);
}

void unipool_collect(unipool_pool_state *pool, bool surely) {
  unipool_captures_collect(&pool->order.captures);
  if (!UNIPOOL_PEEK(pool->order.pending.bytes)) return;
  if (surely) lock(pool);
  if (!surely && !try_lock(pool)) return;
  unipool_pending_collect(&pool->order.pending, &pool->heap);
  unlock(pool);
}

static bool can_be_confined(const unipool_chunk *chunk) {
  return chunk->tier != UNIPOOL_SMALL && !unipool_chunk_is_kept(chunk);
}

static bool has_long_had_much_idle(const unipool_pool_state *pool, unipool_confined *confined) {
  if (unipool_stamp() - confined->since < UNIPOOL_IDLE_TIME) return false;
  if (confined->least > unipool_backing_totals(&pool->backing).reserved / UNIPOOL_UNNEEDED_PART)
    return true;
  confined->since = unipool_stamp();
  confined->least = confined->bytes;
  return false;
}

/* The driver merges what a lane keeps freeing with what has long been idle, so the monitor never
 * finds the latter old. The lane itself releases it, just before it adds more. */
static void catch_up(unipool_pool_state *pool, unipool_confined *confined, bool marks) {
  bool releases = confined && has_long_had_much_idle(pool, confined);
  uint64_t passed = marks || releases ? unipool_marker_set(unipool_pool_devices(pool)) : 0;
  if (!confined || confined->freed_at >= passed) return;
  confined->unfinished = 0;
  if (releases) unipool_confined_release(&pool->backing, confined);
}

/* With `marks`, a marker will tell when the chunks' work has finished, whatever is queued next. */
static void confine(unipool_pool_state *pool, unipool_shelf *shelf, bool marks) {
  uint32_t epoch;
  if (!UNIPOOL_PEEK(shelf->whole_chunks) || !unipool_pool_confines(pool)) return;
  unipool_block *whole =
      unipool_heap_take_chunks(&pool->heap, shelf, can_be_confined, UINT64_MAX, &epoch);
  if (whole) catch_up(pool, unipool_confined_find(&pool->backing, shelf, epoch), marks);
  for (unipool_block *next; whole; whole = next) {
    next = whole->next;
    /* Asked again, since the first use by another device may have come just before this free. */
    if (unipool_pool_confines(pool) &&
        unipool_confine(&pool->backing, whole->chunk, whole->freed_at, shelf, epoch)) {
      unipool_heap_forget_chunk(&pool->heap, whole);
    } else {
      unipool_heap_restore_chunk(&pool->heap, whole, shelf, epoch);
    }
  }
}

static bool goes_without_waiting(const unipool_chunk *chunk) {
  return !chunk->exported && !chunk->source->free_waits;
}

static bool is_not_exported(const unipool_chunk *chunk) { return !chunk->exported; }

static bool is_any(const unipool_chunk *chunk) { return chunk; }

static void give_chunks(unipool_pool_state *pool, unipool_giving which, uint64_t before) {
  static bool (*const wanted[])(const unipool_chunk *) = {goes_without_waiting, is_not_exported,
                                                          is_any};
  unipool_heap *heap = &pool->heap;
  uint32_t epoch;
  if (!UNIPOOL_PEEK(heap->fenced.whole_chunks)) return;
  unipool_block *whole =
      unipool_heap_take_chunks(heap, &heap->fenced, wanted[which], before, &epoch);
  if (!whole) return;
  for (unipool_block *next; whole; whole = next) {
    next = whole->next;
    if (unipool_backing_give(&pool->backing, whole->chunk, pool->device->own_stream)) {
      unipool_heap_restore_chunk(heap, whole, &heap->fenced, epoch);
    } else {
      unipool_heap_forget_chunk(heap, whole);
    }
  }
  unipool_backing_settle(&pool->backing);
}

void unipool_give_chunks(unipool_pool_state *pool, unipool_giving which) {
  give_chunks(pool, which, UINT64_MAX);
}

static void release(unipool_pool_state *pool, uint64_t before, unipool_release_depth depth,
                    const unipool_shelf *spared) {
  for (int index = 0; index < UNIPOOL_PRIVATE_STREAMS && depth != UNIPOOL_ORPHANS; index++) {
    unipool_confined *each = &pool->backing.confined[index];
    if (each->home && each->home != spared && each->freed_at < before)
      unipool_confined_release(&pool->backing, each);
  }
  unipool_heap_release(&pool->heap, before, depth, spared);
  give_chunks(pool, UNIPOOL_WITHOUT_WAITING, before);
}

void unipool_release(unipool_pool_state *pool, uint64_t before, unipool_release_depth depth) {
  lock(pool);
  release(pool, before, depth, NULL);
  unlock(pool);
}

void unipool_gather(unipool_pool_state *pool) {
  unipool_collect(pool, true);
  unipool_lanes_empty_bins_over(&pool->lanes, 0);
}

void unipool_release_finished(unipool_pool_state *pool) {
  unipool_gather(pool);
  unipool_release(pool, unipool_marker_glance(unipool_pool_devices(pool)), UNIPOOL_GAPS);
}

static void confine_all(unipool_pool_state *pool) {
  for (int index = 1, count = pool->lanes.in_use; index < count; index++)
    confine(pool, &pool->lanes.all[index].shelf, true);
}

void unipool_release_over_bound(unipool_pool_state *pool, bool surely) {
  unipool_scope scope;
  if (unipool_pool_enter(pool, &scope)) return;
  if (surely) lock(pool);
  if (surely || try_lock(pool)) {
    unipool_pending_collect(&pool->order.pending, &pool->heap);
    confine_all(pool);
    if (unipool_is_over_bound(pool, unipool_lanes_totals(&pool->lanes).binned) ||
        UNIPOOL_PEEK(pool->backing.spilled)) {
      unipool_lanes_empty_bins_over(&pool->lanes, 0);
      unipool_heap_release(&pool->heap, unipool_marker_glance(unipool_pool_devices(pool)),
                           UNIPOOL_EMPTY_CHUNKS, NULL);
      unipool_give_chunks(pool, UNIPOOL_WITHOUT_WAITING);
    }
    unlock(pool);
  }
  unipool_scope_leave(&scope);
}

void unipool_release_for(unipool_pool_state *pool, const unipool_need *need) {
  unipool_shelf *own = unipool_need_is_a_lanes(need) ? need->home : NULL;
  if (own) confine(pool, own, false);
  const unipool_confined *confined = unipool_confined_for(&pool->backing, need);
  uint64_t own_idle = confined ? confined->bytes : 0;
  uint64_t limit = pool->settings.limit;
  uint64_t reserved =
      limit ? unipool_backing_totals(&pool->backing).reserved
            : unipool_pool_counter(pool->backing.pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT,
                                   pool->backing.on_card);
  uint64_t much = reserved / UNIPOOL_SLACK_PART;
  bool own_too = own_idle + (own ? UNIPOOL_PEEK(own->whole_chunks) : 0) + need->size >= much ||
                 (limit && reserved + need->size > limit);
  unipool_lanes_empty_bins_over(&pool->lanes, unipool_max(much, UNIPOOL_GRANULE));

  bool has_any = UNIPOOL_PEEK(pool->heap.releasable) ||
                 pool->backing.confining > (confined && !own_too ? 1 : 0);
  bool wanted = has_any && (own_too || own_idle < need->size);
  if (!wanted && !UNIPOOL_PEEK(pool->heap.idle[UNIPOOL_FOR_NOBODY])) return;
  uint64_t now = unipool_now();
  if (now < pool->supply.next_glance && need->size < much) return;
  uint64_t stamp = unipool_stamp();
  uint64_t passed = unipool_marker_glance(unipool_pool_devices(pool));
  pool->supply.next_glance = passed > stamp ? 0 : now + UNIPOOL_BETWEEN_GLANCES;
  release(pool, passed, wanted ? UNIPOOL_EMPTY_CHUNKS : UNIPOOL_ORPHANS, own_too ? NULL : own);
}

unipool_status unipool_trim_to(unipool_pool_state *pool, uint64_t keep) {
  lock(pool);
  unipool_give_chunks(pool, UNIPOOL_WITHOUT_WAITING);
  unipool_status status = unipool_backing_trim(&pool->backing, keep);
  unlock(pool);
  return status;
}
