#include "lib/core/policy/release.h"

#include "lib/core/sources/confinement.h"
#include "lib/core/support/clock.h"

void unipool_collect(unipool_pool_state *pool, bool must_lock) {
  unipool_captures_collect(&pool->order.captures);
  if (!UNIPOOL_PEEK(pool->order.pending.bytes)) return;
  if (must_lock) unipool_slow_path_lock(pool);
  if (!must_lock && !unipool_slow_path_try_lock(pool)) return;
  unipool_pending_collect(&pool->order.pending, &pool->heap);
  unipool_slow_path_unlock(pool);
}

static bool can_be_confined(const unipool_segment *segment) {
  return segment->kind != UNIPOOL_SMALL && !unipool_segment_is_kept(segment);
}

static bool has_long_had_much_idle(const unipool_pool_state *pool, unipool_confined *confined) {
  if (unipool_stamp() - confined->since < UNIPOOL_IDLE_TIME) return false;
  if (confined->least > unipool_memory_totals(&pool->memory).reserved / UNIPOOL_UNNEEDED_PART)
    return true;
  confined->since = unipool_stamp();
  confined->least = confined->bytes;
  return false;
}

/* The driver's pool merges a cache's new frees with its long-idle memory, so the monitor never
 * finds that old. Instead the cache releases it here, before it confines more. */
static void release_if_long_idle(unipool_pool_state *pool, unipool_confined *confined, bool marks) {
  bool releases = confined && has_long_had_much_idle(pool, confined);
  uint64_t passed = marks || releases ? unipool_marker_set(unipool_pool_devices(pool)) : 0;
  if (!confined || confined->freed_at >= passed) return;
  confined->unfinished = 0;
  if (releases) unipool_confined_release(&pool->memory, confined, passed);
}

/* Confines the list's empty segments. With `marks`, it first sets a marker behind their work. */
static void confine(unipool_pool_state *pool, unipool_free_list *list, bool marks) {
  uint32_t epoch;
  /* One more free on the private stream would keep all its memory from a request that is waiting.
   */
  if (!UNIPOOL_PEEK(list->whole_segments) || !unipool_pool_confines(pool) ||
      pool->slow_path.waiting)
    return;
  unipool_block *whole =
      unipool_heap_take_segments(&pool->heap, list, can_be_confined, UINT64_MAX, &epoch);
  if (whole && !unipool_memory_is_mapped(&pool->memory))
    release_if_long_idle(pool, unipool_confined_find(&pool->memory, list, epoch), marks);
  for (unipool_block *next; whole; whole = next) {
    next = whole->next;
    /* Asked again, since the first use by another device may have come just before this free. */
    if (unipool_pool_confines(pool) && whole->segment->source == pool->memory.source &&
        unipool_confine(&pool->memory, whole->segment, whole->freed_at, list, epoch)) {
      unipool_heap_forget_segment(&pool->heap, whole);
    } else {
      unipool_heap_restore_segment(&pool->heap, whole, list, epoch);
    }
  }
}

void unipool_confine_list(unipool_pool_state *pool, unipool_free_list *list) {
  confine(pool, list, false);
}

static bool frees_without_waiting(const unipool_segment *segment) {
  return !segment->exported && !segment->source->free_waits;
}

static bool is_not_exported(const unipool_segment *segment) { return !segment->exported; }

static bool is_any(const unipool_segment *segment) { return segment; }

static void free_from(unipool_pool_state *pool, unipool_free_list *list, unipool_freeing which,
                      uint64_t before) {
  static bool (*const wanted[])(const unipool_segment *) = {frees_without_waiting, is_not_exported,
                                                            is_any};
  unipool_heap *heap = &pool->heap;
  uint32_t epoch;
  if (!UNIPOOL_PEEK(list->whole_segments)) return;
  unipool_block *whole = unipool_heap_take_segments(heap, list, wanted[which], before, &epoch);
  if (!whole) return;
  for (unipool_block *next; whole; whole = next) {
    next = whole->next;
    if (unipool_memory_free(&pool->memory, whole->segment, pool->device->own_stream)) {
      unipool_heap_restore_segment(heap, whole, list, epoch);
    } else {
      unipool_heap_forget_segment(heap, whole);
    }
  }
  unipool_memory_sync_own_stream(&pool->memory);
}

static void free_segments(unipool_pool_state *pool, unipool_freeing which, uint64_t before) {
  for (int region = pool->memory.last_region; region >= 0; region--)
    free_from(pool, unipool_heap_released(&pool->heap, region), which, before);
}

void unipool_free_segments(unipool_pool_state *pool, unipool_freeing which) {
  free_segments(pool, which, UINT64_MAX);
}

static void release(unipool_pool_state *pool, uint64_t before, unipool_release_depth depth,
                    const unipool_free_list *spared) {
  for (int index = 0; index < UNIPOOL_PRIVATE_STREAMS && depth != UNIPOOL_DEFERRED; index++) {
    unipool_confined *each = &pool->memory.confined[index];
    if (each->home && each->home != spared) unipool_confined_release(&pool->memory, each, before);
  }
  unipool_heap_release(&pool->heap, before, depth, spared);
  free_segments(pool, UNIPOOL_WITHOUT_WAITING, before);
  unipool_pages_retire_views(&pool->memory.pages, before);
  for (int region = pool->memory.last_region; region; region--) {
    if (!unipool_memory_sleeps(&pool->memory, region))
      unipool_pages_retire_views(&pool->memory.regions[region], before);
  }
}

void unipool_release(unipool_pool_state *pool, uint64_t before, unipool_release_depth depth) {
  unipool_slow_path_lock(pool);
  release(pool, before, depth, NULL);
  unipool_slow_path_unlock(pool);
}

void unipool_collect_and_merge(unipool_pool_state *pool) {
  unipool_collect(pool, true);
  unipool_slow_path_lock(pool); /* the monitor may be merging some */
  unipool_caches_empty_bins_over(&pool->caches, 0);
  unipool_slow_path_unlock(pool);
}

void unipool_release_finished(unipool_pool_state *pool) {
  unipool_collect_and_merge(pool);
  unipool_release(pool, unipool_marker_poll(unipool_pool_devices(pool)), UNIPOOL_GAPS);
}

/* Gives the latest stamp that has passed, or 0 if the device was busy a moment ago. */
static uint64_t poll_device(unipool_pool_state *pool, bool always) {
  uint64_t now = unipool_now();
  if (!always && now < pool->slow_path.next_poll) return 0;
  uint64_t stamp = unipool_stamp();
  uint64_t passed = unipool_marker_poll(unipool_pool_devices(pool));
  pool->slow_path.next_poll = passed > stamp ? 0 : now + UNIPOOL_BETWEEN_POLLS;
  return passed;
}

static void confine_all(unipool_pool_state *pool) {
  for (int index = 1, count = pool->caches.in_use; index < count; index++)
    confine(pool, &pool->caches.all[index].list, true);
}

void unipool_release_over_bound(unipool_pool_state *pool, bool must_lock) {
  unipool_scope scope;
  if (unipool_pool_enter(pool, &scope)) return;
  if (must_lock) unipool_slow_path_lock(pool);
  if (must_lock || unipool_slow_path_try_lock(pool)) {
    unipool_pending_collect(&pool->order.pending, &pool->heap);
    confine_all(pool);
    if (unipool_is_over_bound(pool, unipool_caches_totals(&pool->caches).binned) ||
        UNIPOOL_PEEK(pool->memory.spilled)) {
      unipool_caches_empty_bins_over(&pool->caches, 0);
      unipool_heap_release(&pool->heap, poll_device(pool, must_lock), UNIPOOL_EMPTY_SEGMENTS, NULL);
      unipool_free_segments(pool, UNIPOOL_WITHOUT_WAITING);
    }
    unipool_slow_path_unlock(pool);
  }
  unipool_scope_leave(&scope);
}

void unipool_release_for(unipool_pool_state *pool, const unipool_lookup *lookup) {
  unipool_free_list *own = unipool_lookup_is_on_a_stream(lookup) ? lookup->home : NULL;
  if (own) confine(pool, own, false);
  const unipool_confined *confined = unipool_confined_for(&pool->memory, lookup);
  uint64_t own_idle = confined ? confined->bytes : 0;
  uint64_t limit = pool->settings.limit;
  uint64_t reserved = limit ? unipool_memory_totals(&pool->memory).reserved
                            : unipool_memory_reserved(&pool->memory);
  uint64_t much = reserved / UNIPOOL_SLACK_PART;
  bool own_too = own_idle + (own ? UNIPOOL_PEEK(own->whole_segments) : 0) + lookup->size >= much ||
                 (limit && reserved + lookup->size > limit);
  unipool_caches_empty_bins_over(&pool->caches, unipool_max(much, UNIPOOL_GRANULE));

  bool has_any = UNIPOOL_PEEK(pool->heap.releasable) || lookup->region ||
                 pool->memory.confining > (confined && !own_too ? 1 : 0);
  bool wanted = has_any && (own_too || own_idle < lookup->size);
  if (!wanted && !UNIPOOL_PEEK(pool->heap.idle[UNIPOOL_FOR_NOBODY])) return;
  uint64_t passed = poll_device(pool, lookup->size >= much);
  if (!passed) return;
  release(pool, passed, wanted ? UNIPOOL_EMPTY_SEGMENTS : UNIPOOL_DEFERRED, own_too ? NULL : own);
}

unipool_status unipool_trim_to(unipool_pool_state *pool, uint64_t keep) {
  unipool_slow_path_lock(pool);
  unipool_free_segments(pool, UNIPOOL_WITHOUT_WAITING);
  unipool_status status = unipool_memory_trim(&pool->memory, keep);
  unipool_slow_path_unlock(pool);
  return status;
}
