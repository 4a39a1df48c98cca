#include "lib/core/heap/heap.h"

#include <stdlib.h>
#include <string.h>

#include "lib/core/cuda/marker.h"

enum { RECORDS_AT_A_TIME = 128 };

_Static_assert(sizeof(unipool_block) == 128, "a record fills one pair of cache lines");

static void lock(unipool_heap *heap) { unipool_lock(&heap->lock, UNIPOOL_RANK_HEAP); }
static void unlock(unipool_heap *heap) { unipool_unlock(&heap->lock, UNIPOOL_RANK_HEAP); }

static void recycle(unipool_heap *heap, unipool_block *record) {
  record->after = heap->spare_records;
  heap->spare_records = record;
}

/* No operation needs more than a record for a segment, one for a slab and one for a block. */
static bool has_records(unipool_heap *heap) {
  const unipool_block *spare = heap->spare_records;
  if (spare && spare->after && spare->after->after) return true;
  unipool_block *fresh = aligned_alloc(_Alignof(unipool_block), RECORDS_AT_A_TIME * sizeof *fresh);
  if (!fresh) return false;
  memset(fresh, 0, RECORDS_AT_A_TIME * sizeof *fresh);
  for (int index = RECORDS_AT_A_TIME; index--;) {
    fresh[index].device = heap->device;
    recycle(heap, &fresh[index]);
  }
  return true;
}

static unipool_block *new_record(unipool_heap *heap, unipool_segment *segment, uintptr_t address,
                                 size_t size) {
  unipool_block *record = heap->spare_records;
  heap->spare_records = record->after;
  UNIPOOL_POKE(record->word, address);
  record->size = size;
  record->segment = segment;
  record->freed_at = 0;
  record->before = record->after = NULL;
  return record;
}

/* `sign` is 1 when the block joins its free list, and UINT64_MAX when it leaves. */
static inline void count_idle(unipool_heap *heap, const unipool_block *block, uint64_t sign) {
  UNIPOOL_BUMP(heap->idle[block->list->kind], sign * block->size);
  if (block->list->kind == UNIPOOL_FOR_A_GRAPH) return;
  unipool_segment *segment = block->segment;
  size_t before = UNIPOOL_PEEK(segment->vacant);
  size_t after = before + sign * block->size;
  UNIPOOL_POKE(segment->vacant, after);
  if (unipool_max(before, after) == segment->size && !unipool_segment_is_kept(segment))
    UNIPOOL_BUMP(heap->releasable, sign * segment->size);
}

static void take_off_list(unipool_heap *heap, unipool_block *block) {
  count_idle(heap, block, UINT64_MAX);
  unipool_list_remove(block);
}

static void absorb_next(unipool_heap *heap, unipool_block *block) {
  unipool_block *next = block->after;
  block->size += next->size;
  block->freed_at = unipool_max(block->freed_at, next->freed_at);
  block->after = next->after;
  if (block->after) block->after->before = block;
  recycle(heap, next);
}

#define LIES_ON(block, on) ((block) && (block)->list == (on))

/* Returns the block that it has become part of. */
static unipool_block *put_on_list(unipool_heap *heap, unipool_free_list *list,
                                  unipool_block *block) {
  if (LIES_ON(block->after, list)) {
    take_off_list(heap, block->after);
    absorb_next(heap, block);
  }
  if (LIES_ON(block->before, list)) {
    block = block->before;
    take_off_list(heap, block);
    absorb_next(heap, block);
  }
  unipool_list_add(list, block);
  count_idle(heap, block, 1);
  return block;
}

/* Detaches the first `size` bytes of an idle block, and leaves the rest on its list. */
static unipool_block *carve(unipool_heap *heap, unipool_block *block, size_t size) {
  unipool_free_list *list = block->list;
  take_off_list(heap, block);
  if (block->size <= size) return block;
  unipool_block *rest =
      new_record(heap, block->segment, unipool_block_address(block) + size, block->size - size);
  rest->freed_at = block->freed_at;
  rest->before = block;
  rest->after = block->after;
  if (rest->after) rest->after->before = rest;
  block->after = rest;
  block->size = size;
  put_on_list(heap, list, rest);
  return block;
}

static void move(unipool_heap *heap, unipool_block *block, unipool_free_list *to) {
  take_off_list(heap, block);
  put_on_list(heap, to, block);
}

void unipool_heap_init(unipool_heap *heap, int device) {
  pthread_mutex_init(&heap->lock, NULL);
  heap->device = (int8_t)device;
  heap->released.kind = UNIPOOL_FOR_ANYONE;
  heap->deferred.kind = UNIPOOL_FOR_NOBODY;
}

void unipool_heap_add_list(unipool_heap *heap, unipool_free_list *list) {
  lock(heap);
  list->kind = UNIPOOL_FOR_A_STREAM;
  list->next = heap->deferred.next;
  heap->deferred.next = list;
  unlock(heap);
}

uint32_t unipool_heap_defer_list(unipool_heap *heap, unipool_free_list *list) {
  lock(heap);
  for (int kind = 0; kind < UNIPOOL_SEGMENT_KINDS; kind++) {
    while (list->roots[kind]) {
      list->roots[kind]->freed_at = unipool_stamp(); /* a graph has used it since it was freed */
      move(heap, list->roots[kind], &heap->deferred);
    }
  }
  list->slab = list->kind == UNIPOOL_FOR_A_STREAM ? UNIPOOL_FIRST_SLAB : 0;
  uint32_t epoch = ++list->epoch;
  unlock(heap);
  return epoch;
}

static unipool_free_list *own_list(const unipool_lookup *lookup) {
  return lookup->home && lookup->home->epoch == lookup->epoch ? lookup->home : NULL;
}

static unipool_block *best_fit(const unipool_free_list *list, unipool_segment_kind kind,
                               size_t size) {
  return list ? unipool_list_after(list, kind, size, 0) : NULL;
}

static unipool_block *better_fit(const unipool_free_list *own, const unipool_free_list *released,
                                 unipool_segment_kind kind, size_t size) {
  unipool_block *found = best_fit(own, kind, size);
  if (found && (kind == UNIPOOL_SMALL || found->size == size)) return found;
  unipool_block *open = best_fit(released, kind, size);
  return open && (!found || open->size < found->size) ? open : found;
}

static unipool_block *find(unipool_heap *heap, const unipool_lookup *lookup, unipool_reach reach) {
  const unipool_free_list *own = own_list(lookup);
  const unipool_free_list *released =
      reach == UNIPOOL_OWN_LIST ? NULL : unipool_heap_released(heap, lookup->region);
  size_t size = lookup->size;
  bool small = size <= UNIPOOL_LARGEST_SMALL;
  unipool_block *found = small ? NULL : better_fit(own, released, UNIPOOL_WHOLE, size);
  if (found && found->size == size) return found;
  found = better_fit(own, released, unipool_segment_kind_for(size), size);
  if (!found && !small) found = better_fit(own, released, UNIPOOL_SPLIT, size);
  for (unipool_segment_kind kind = 0; !found && reach == UNIPOOL_ANY_KIND && kind < UNIPOOL_WHOLE;
       kind++)
    found = best_fit(released, kind, size);
  return found;
}

static unipool_block *take_from(unipool_heap *heap, unipool_block *block,
                                const unipool_lookup *lookup) {
  unipool_free_list *own = own_list(lookup);
  if (own && own->slab > lookup->size && block->list != own &&
      block->segment->kind == UNIPOOL_SMALL) {
    block = put_on_list(heap, own, carve(heap, block, own->slab));
    own->slab = unipool_min(2 * own->slab, UNIPOOL_LARGEST_SLAB);
  }
  /* A request is exact while the cache is off, and another thread may have turned that on since. */
  block = carve(heap, block, unipool_round_up(lookup->size, UNIPOOL_ALIGNMENT));
  block->home = lookup->home;
  UNIPOOL_POKE(block->sent, false);
  block->epoch = lookup->epoch;
  block->used_by_graph = own && own->kind == UNIPOOL_FOR_A_GRAPH;
  /* Back on its list, a large block in a small segment would serve small requests, and vice
   * versa. */
  bool wrong_class =
      (block->segment->kind == UNIPOOL_SMALL) != (lookup->size <= UNIPOOL_LARGEST_SMALL);
  block->needs_marker =
      !own || block->used_by_graph || block->segment->kind == UNIPOOL_SINGLE || wrong_class;
  return block;
}

unipool_block *unipool_heap_take(unipool_heap *heap, const unipool_lookup *lookup,
                                 unipool_reach reach) {
  lock(heap);
  unipool_block *block = has_records(heap) ? find(heap, lookup, reach) : NULL;
  if (block) block = take_from(heap, block, lookup);
  unlock(heap);
  return block;
}

static void count_segment(unipool_heap *heap, const unipool_segment *segment, uint64_t sign) {
  UNIPOOL_BUMP(heap->segment_count, sign);
  if (segment->region) UNIPOOL_BUMP(heap->region_segments, sign);
  if (segment->kind == UNIPOOL_SMALL) UNIPOOL_BUMP(heap->in_small_segments, sign * segment->size);
}

unipool_block *unipool_heap_grow(unipool_heap *heap, const unipool_segment *described,
                                 const unipool_lookup *lookup, bool confined) {
  unipool_segment *segment = malloc(sizeof *segment);
  unipool_block *block = NULL;
  lock(heap);
  if (segment && has_records(heap)) {
    *segment = *described;
    segment->next = heap->segments;
    if (segment->next) segment->next->previous = segment;
    heap->segments = segment;
    count_segment(heap, segment, 1);
    segment->first = new_record(heap, segment, segment->address, segment->size);
    segment->first->freed_at = unipool_stamp();
    unipool_free_list *list =
        confined ? own_list(lookup) : unipool_heap_released(heap, segment->region);
    block =
        take_from(heap, put_on_list(heap, list ? list : &heap->deferred, segment->first), lookup);
  }
  unlock(heap);
  if (!block) free(segment);
  return block;
}

void unipool_heap_put(unipool_heap *heap, unipool_block *block) {
  block->freed_at = unipool_stamp();
  unipool_heap_put_stamped(heap, block);
}

void unipool_heap_put_stamped(unipool_heap *heap, unipool_block *block) {
  lock(heap);
  unipool_free_list *home = block->home;
  bool returns = home && home->epoch == block->epoch &&
                 (!block->needs_marker || home->kind == UNIPOOL_FOR_A_GRAPH);
  block = put_on_list(heap, returns ? home : &heap->deferred, block);
  /* The stream also takes adjacent released space, or the two could never merge. */
  if (returns && home->kind == UNIPOOL_FOR_A_STREAM && block->segment->kind != UNIPOOL_SMALL) {
    const unipool_free_list *released = unipool_heap_released(heap, block->segment->region);
    if (LIES_ON(block->after, released)) move(heap, block->after, home);
    if (LIES_ON(block->before, released)) move(heap, block->before, home);
  }
  unlock(heap);
}

/* Its one block is not on a free list, so the kind of segment may change. */
static void let_split(unipool_segment *segment) {
  if (segment->kind == UNIPOOL_WHOLE) segment->kind = UNIPOOL_SPLIT;
}

void unipool_heap_note_capture(unipool_heap *heap) {
  lock(heap);
  for (unipool_segment *segment = heap->segments; segment; segment = segment->next) {
    bool is_live = segment->kind == UNIPOOL_WHOLE ? unipool_block_is_live(segment->first)
                                                  : segment->vacant < segment->size;
    if (!is_live || segment->kind == UNIPOOL_SINGLE) continue;
    segment->in_a_capture = true;
    let_split(segment);
  }
  unlock(heap);
}

void unipool_heap_note_export(unipool_heap *heap, unipool_segment *segment) {
  lock(heap);
  /* One that we would never reuse is better off in the driver's pool. */
  segment->exported = segment->kind != UNIPOOL_SINGLE;
  let_split(segment);
  unlock(heap);
}

bool unipool_heap_has_empty_segment(unipool_heap *heap) {
  lock(heap);
  const unipool_segment *segment = heap->segments;
  while (segment && (segment->vacant < segment->size || segment->exported)) segment = segment->next;
  unlock(heap);
  return segment;
}

static bool is_within(const unipool_segment *segment, unipool_release_depth depth) {
  if (segment->in_a_capture) return depth == UNIPOOL_GRAPH_INPUTS;
  return depth >= UNIPOOL_GAPS || segment->vacant == segment->size;
}

static void release_from(unipool_heap *heap, unipool_free_list *list, uint64_t before,
                         unipool_release_depth depth) {
  for (int kind = 0; kind < UNIPOOL_SEGMENT_KINDS; kind++) {
    for (unipool_block *block = best_fit(list, (unipool_segment_kind)kind, 0), *next; block;
         block = next) {
      next = unipool_list_next(block);
      if (block->freed_at < before && is_within(block->segment, depth))
        move(heap, block, unipool_heap_released(heap, block->segment->region));
    }
  }
}

void unipool_heap_release(unipool_heap *heap, uint64_t before, unipool_release_depth depth,
                          const unipool_free_list *spared) {
  lock(heap);
  release_from(heap, &heap->deferred, before, UNIPOOL_GRAPH_INPUTS);
  bool any = depth > UNIPOOL_EMPTY_SEGMENTS ||
             (depth == UNIPOOL_EMPTY_SEGMENTS && (heap->releasable || heap->region_segments));
  for (unipool_free_list *list = heap->deferred.next; list && any; list = list->next) {
    if (list != spared) release_from(heap, list, before, depth);
  }
  unlock(heap);
}

unipool_block *unipool_heap_take_segments(unipool_heap *heap, unipool_free_list *list,
                                          bool (*wanted)(const unipool_segment *), uint64_t before,
                                          uint32_t *epoch) {
  unipool_block *taken = NULL;
  lock(heap);
  for (int kind = UNIPOOL_SEGMENT_KINDS; kind--;) {
    unipool_block *block = best_fit(list, (unipool_segment_kind)kind, 0);
    for (unipool_block *next; block && list->whole_segments; block = next) {
      next = unipool_list_next(block);
      if (block->size != block->segment->size || block->freed_at >= before ||
          !wanted(block->segment))
        continue;
      take_off_list(heap, block);
      block->next = taken;
      taken = block;
    }
  }
  *epoch = list->epoch;
  unlock(heap);
  return taken;
}

void unipool_heap_forget_segment(unipool_heap *heap, unipool_block *whole) {
  unipool_segment *segment = whole->segment;
  lock(heap);
  *(segment->previous ? &segment->previous->next : &heap->segments) = segment->next;
  if (segment->next) segment->next->previous = segment->previous;
  count_segment(heap, segment, UINT64_MAX);
  UNIPOOL_ASSERT(!segment->vacant && (heap->segments || !heap->releasable));
  recycle(heap, whole);
  unlock(heap);
  free(segment);
}

void unipool_heap_restore_segment(unipool_heap *heap, unipool_block *whole, unipool_free_list *list,
                                  uint32_t epoch) {
  lock(heap);
  put_on_list(heap, list->epoch == epoch ? list : &heap->deferred, whole);
  unlock(heap);
}

uintptr_t unipool_heap_start_of(unipool_heap *heap, uintptr_t address) {
  lock(heap);
  const unipool_segment *segment = heap->segments;
  while (segment && address - segment->address >= segment->size) segment = segment->next;
  const unipool_block *block = segment ? segment->first : NULL;
  while (block && address - unipool_block_address(block) >= block->size) block = block->after;
  uintptr_t start = block ? unipool_block_address(block) : 0;
  unlock(heap);
  return start;
}

void unipool_heap_visit(unipool_heap *heap, void (*visit)(const unipool_block *, void *),
                        void *argument) {
  lock(heap);
  for (const unipool_segment *segment = heap->segments; segment; segment = segment->next) {
    for (const unipool_block *block = segment->first; block; block = block->after)
      visit(block, argument);
  }
  unlock(heap);
}
