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

/* No operation needs more than a record for a chunk, one for a slab and one for a block. */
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

static unipool_block *new_record(unipool_heap *heap, unipool_chunk *chunk, uintptr_t address,
                                 size_t size) {
  unipool_block *record = heap->spare_records;
  heap->spare_records = record->after;
  UNIPOOL_POKE(record->tag, address);
  record->size = size;
  record->chunk = chunk;
  record->freed_at = 0;
  record->before = record->after = NULL;
  return record;
}

/* `sign` is 1 for a block that has come to its shelf, and UINT64_MAX for one that is leaving. */
static inline void count_idle(unipool_heap *heap, const unipool_block *block, uint64_t sign) {
  UNIPOOL_BUMP(heap->idle[block->shelf->kind], sign * block->size);
  if (block->shelf->kind == UNIPOOL_FOR_A_GRAPH) return;
  unipool_chunk *chunk = block->chunk;
  size_t before = UNIPOOL_PEEK(chunk->vacant);
  size_t after = before + sign * block->size;
  UNIPOOL_POKE(chunk->vacant, after);
  if (unipool_max(before, after) == chunk->size && !unipool_chunk_is_kept(chunk))
    UNIPOOL_BUMP(heap->releasable, sign * chunk->size);
}

static void unshelve(unipool_heap *heap, unipool_block *block) {
  count_idle(heap, block, UINT64_MAX);
  unipool_shelf_remove(block);
}

static void absorb_next(unipool_heap *heap, unipool_block *block) {
  unipool_block *next = block->after;
  block->size += next->size;
  block->freed_at = unipool_max(block->freed_at, next->freed_at);
  block->after = next->after;
  if (block->after) block->after->before = block;
  recycle(heap, next);
}

#define LIES_ON(block, on) ((block) && (block)->shelf == (on))

/* Returns the block that it has become part of. */
static unipool_block *shelve(unipool_heap *heap, unipool_shelf *shelf, unipool_block *block) {
  if (LIES_ON(block->after, shelf)) {
    unshelve(heap, block->after);
    absorb_next(heap, block);
  }
  if (LIES_ON(block->before, shelf)) {
    block = block->before;
    unshelve(heap, block);
    absorb_next(heap, block);
  }
  unipool_shelf_add(shelf, block);
  count_idle(heap, block, 1);
  return block;
}

/* Takes the start of an idle block in hand, and leaves the rest where it was. */
static unipool_block *carve(unipool_heap *heap, unipool_block *block, size_t size) {
  unipool_shelf *shelf = block->shelf;
  unshelve(heap, block);
  if (block->size <= size) return block;
  unipool_block *rest =
      new_record(heap, block->chunk, unipool_block_address(block) + size, block->size - size);
  rest->freed_at = block->freed_at;
  rest->before = block;
  rest->after = block->after;
  if (rest->after) rest->after->before = rest;
  block->after = rest;
  block->size = size;
  shelve(heap, shelf, rest);
  return block;
}

static void move(unipool_heap *heap, unipool_block *block, unipool_shelf *to) {
  unshelve(heap, block);
  shelve(heap, to, block);
}

void unipool_heap_init(unipool_heap *heap, int device) {
  pthread_mutex_init(&heap->lock, NULL);
  heap->device = (int8_t)device;
  heap->fenced.kind = UNIPOOL_FOR_ANYONE;
  heap->orphans.kind = UNIPOOL_FOR_NOBODY;
}

void unipool_heap_add_shelf(unipool_heap *heap, unipool_shelf *shelf) {
  lock(heap);
  shelf->kind = UNIPOOL_FOR_A_STREAM;
  shelf->next = heap->orphans.next;
  heap->orphans.next = shelf;
  unlock(heap);
}

uint32_t unipool_heap_disown(unipool_heap *heap, unipool_shelf *shelf) {
  lock(heap);
  for (int tier = 0; tier < UNIPOOL_TIERS; tier++) {
    while (shelf->roots[tier]) {
      shelf->roots[tier]->freed_at = unipool_stamp(); /* a graph has used it since it was freed */
      move(heap, shelf->roots[tier], &heap->orphans);
    }
  }
  shelf->slab = shelf->kind == UNIPOOL_FOR_A_STREAM ? UNIPOOL_FIRST_SLAB : 0;
  uint32_t epoch = ++shelf->epoch;
  unlock(heap);
  return epoch;
}

static unipool_shelf *own_shelf(const unipool_need *need) {
  return need->home && need->home->epoch == need->epoch ? need->home : NULL;
}

static unipool_block *best_fit(const unipool_shelf *shelf, unipool_tier tier, size_t size) {
  return shelf ? unipool_shelf_after(shelf, tier, size, 0) : NULL;
}

static unipool_block *better_fit(const unipool_shelf *own, const unipool_shelf *fenced,
                                 unipool_tier tier, size_t size) {
  unipool_block *found = best_fit(own, tier, size);
  if (found && (tier == UNIPOOL_SMALL || found->size == size)) return found;
  unipool_block *open = best_fit(fenced, tier, size);
  return open && (!found || open->size < found->size) ? open : found;
}

static unipool_block *find(unipool_heap *heap, const unipool_shelf *own, size_t size,
                           unipool_reach reach) {
  const unipool_shelf *fenced = reach == UNIPOOL_OWN_SHELF ? NULL : &heap->fenced;
  bool small = size <= UNIPOOL_LARGEST_SMALL;
  unipool_block *found = small ? NULL : better_fit(own, fenced, UNIPOOL_WHOLE, size);
  if (found && found->size == size) return found;
  found = better_fit(own, fenced, unipool_tier_for(size), size);
  if (!found && !small) found = better_fit(own, fenced, UNIPOOL_SPLIT, size);
  for (unipool_tier tier = 0; !found && reach == UNIPOOL_ANY_TIER && tier < UNIPOOL_WHOLE; tier++)
    found = best_fit(fenced, tier, size);
  return found;
}

static unipool_block *take_from(unipool_heap *heap, unipool_block *block,
                                const unipool_need *need) {
  unipool_shelf *own = own_shelf(need);
  if (own && own->slab > need->size && block->shelf != own && block->chunk->tier == UNIPOOL_SMALL) {
    block = shelve(heap, own, carve(heap, block, own->slab));
    own->slab = unipool_min(2 * own->slab, UNIPOOL_LARGEST_SLAB);
  }
  /* A request is exact while the cache is off, and another thread may have turned that on since. */
  block = carve(heap, block, unipool_round_up(need->size, UNIPOOL_ALIGNMENT));
  block->home = need->home;
  block->epoch = need->epoch;
  block->used_by_graph = own && own->kind == UNIPOOL_FOR_A_GRAPH;
  /* On its own shelf, a block from the other sort of chunk would go to the other sort of request.
   */
  bool strays = (block->chunk->tier == UNIPOOL_SMALL) != (need->size <= UNIPOOL_LARGEST_SMALL);
  block->needs_fence =
      !own || block->used_by_graph || block->chunk->tier == UNIPOOL_SINGLE || strays;
  return block;
}

unipool_block *unipool_heap_take(unipool_heap *heap, const unipool_need *need,
                                 unipool_reach reach) {
  lock(heap);
  unipool_block *block = has_records(heap) ? find(heap, own_shelf(need), need->size, reach) : NULL;
  if (block) block = take_from(heap, block, need);
  unlock(heap);
  return block;
}

bool unipool_heap_is_outgrown(unipool_heap *heap, const unipool_need *need) {
  lock(heap);
  const unipool_block *block = best_fit(own_shelf(need), UNIPOOL_SPLIT, need->size / 2);
  while (block && block->size != block->chunk->size) block = unipool_shelf_next(block);
  unlock(heap);
  return block;
}

static void count_chunk(unipool_heap *heap, const unipool_chunk *chunk, uint64_t sign) {
  UNIPOOL_BUMP(heap->chunk_count, sign);
  if (chunk->size > UNIPOOL_LARGEST_EXPORT) UNIPOOL_BUMP(heap->too_large_to_export, sign);
  if (chunk->tier == UNIPOOL_SMALL) UNIPOOL_BUMP(heap->in_small_chunks, sign * chunk->size);
}

unipool_block *unipool_heap_grow(unipool_heap *heap, const unipool_chunk *described,
                                 const unipool_need *need, bool confined) {
  unipool_chunk *chunk = malloc(sizeof *chunk);
  unipool_block *block = NULL;
  lock(heap);
  if (chunk && has_records(heap)) {
    *chunk = *described;
    chunk->next = heap->chunks;
    if (chunk->next) chunk->next->previous = chunk;
    heap->chunks = chunk;
    count_chunk(heap, chunk, 1);
    chunk->first = new_record(heap, chunk, chunk->address, chunk->size);
    chunk->first->freed_at = unipool_stamp();
    unipool_shelf *shelf = confined ? own_shelf(need) : &heap->fenced;
    block = take_from(heap, shelve(heap, shelf ? shelf : &heap->orphans, chunk->first), need);
  }
  unlock(heap);
  if (!block) free(chunk);
  return block;
}

void unipool_heap_put(unipool_heap *heap, unipool_block *block) {
  block->freed_at = unipool_stamp();
  unipool_heap_put_stamped(heap, block);
}

void unipool_heap_put_stamped(unipool_heap *heap, unipool_block *block) {
  lock(heap);
  unipool_shelf *home = block->home;
  bool returns = home && home->epoch == block->epoch &&
                 (!block->needs_fence || home->kind == UNIPOOL_FOR_A_GRAPH);
  block = shelve(heap, returns ? home : &heap->orphans, block);
  /* A stream takes the open space beside its block too, or the two could never merge. */
  if (block->shelf->kind == UNIPOOL_FOR_A_STREAM && block->chunk->tier != UNIPOOL_SMALL) {
    if (LIES_ON(block->after, &heap->fenced)) move(heap, block->after, home);
    if (LIES_ON(block->before, &heap->fenced)) move(heap, block->before, home);
  }
  unlock(heap);
}

/* Its one block is not on a shelf, so the tier may change. */
static void let_split(unipool_chunk *chunk) {
  if (chunk->tier == UNIPOOL_WHOLE) chunk->tier = UNIPOOL_SPLIT;
}

void unipool_heap_note_capture(unipool_heap *heap) {
  lock(heap);
  for (unipool_chunk *chunk = heap->chunks; chunk; chunk = chunk->next) {
    bool is_live = chunk->tier == UNIPOOL_WHOLE ? unipool_block_is_live(chunk->first)
                                                : chunk->vacant < chunk->size;
    if (!is_live || chunk->tier == UNIPOOL_SINGLE) continue;
    chunk->in_a_capture = true;
    let_split(chunk);
  }
  unlock(heap);
}

void unipool_heap_note_export(unipool_heap *heap, unipool_chunk *chunk) {
  lock(heap);
  /* One that we would never reuse is better off in the driver's pool. */
  chunk->exported = chunk->tier != UNIPOOL_SINGLE;
  let_split(chunk);
  unlock(heap);
}

bool unipool_heap_has_empty_chunk(unipool_heap *heap) {
  lock(heap);
  const unipool_chunk *chunk = heap->chunks;
  while (chunk && (chunk->vacant < chunk->size || chunk->exported)) chunk = chunk->next;
  unlock(heap);
  return chunk;
}

static bool is_within(const unipool_chunk *chunk, unipool_release_depth depth) {
  if (chunk->in_a_capture) return depth == UNIPOOL_GRAPH_INPUTS;
  return depth >= UNIPOOL_GAPS || chunk->vacant == chunk->size;
}

static void release_from(unipool_heap *heap, unipool_shelf *shelf, uint64_t before,
                         unipool_release_depth depth) {
  for (int tier = 0; tier < UNIPOOL_TIERS; tier++) {
    for (unipool_block *block = best_fit(shelf, (unipool_tier)tier, 0), *next; block;
         block = next) {
      next = unipool_shelf_next(block);
      if (block->freed_at < before && is_within(block->chunk, depth))
        move(heap, block, &heap->fenced);
    }
  }
}

void unipool_heap_release(unipool_heap *heap, uint64_t before, unipool_release_depth depth,
                          const unipool_shelf *spared) {
  lock(heap);
  release_from(heap, &heap->orphans, before, UNIPOOL_GRAPH_INPUTS);
  bool any = depth > UNIPOOL_EMPTY_CHUNKS || (depth == UNIPOOL_EMPTY_CHUNKS && heap->releasable);
  for (unipool_shelf *shelf = heap->orphans.next; shelf && any; shelf = shelf->next) {
    if (shelf != spared) release_from(heap, shelf, before, depth);
  }
  unlock(heap);
}

unipool_block *unipool_heap_take_chunks(unipool_heap *heap, unipool_shelf *shelf,
                                        bool (*wanted)(const unipool_chunk *), uint64_t before,
                                        uint32_t *epoch) {
  unipool_block *taken = NULL;
  lock(heap);
  for (int tier = UNIPOOL_TIERS; tier--;) {
    unipool_block *block = best_fit(shelf, (unipool_tier)tier, 0);
    for (unipool_block *next; block && shelf->whole_chunks; block = next) {
      next = unipool_shelf_next(block);
      if (block->size != block->chunk->size || block->freed_at >= before || !wanted(block->chunk))
        continue;
      unshelve(heap, block);
      block->next = taken;
      taken = block;
    }
  }
  *epoch = shelf->epoch;
  unlock(heap);
  return taken;
}

void unipool_heap_forget_chunk(unipool_heap *heap, unipool_block *whole) {
  unipool_chunk *chunk = whole->chunk;
  lock(heap);
  *(chunk->previous ? &chunk->previous->next : &heap->chunks) = chunk->next;
  if (chunk->next) chunk->next->previous = chunk->previous;
  count_chunk(heap, chunk, UINT64_MAX);
  UNIPOOL_ASSERT(!chunk->vacant && (heap->chunks || !heap->releasable));
  recycle(heap, whole);
  unlock(heap);
  free(chunk);
}

void unipool_heap_restore_chunk(unipool_heap *heap, unipool_block *whole, unipool_shelf *shelf,
                                uint32_t epoch) {
  lock(heap);
  shelve(heap, shelf->epoch == epoch ? shelf : &heap->orphans, whole);
  unlock(heap);
}

uintptr_t unipool_heap_start_of(unipool_heap *heap, uintptr_t address) {
  lock(heap);
  const unipool_chunk *chunk = heap->chunks;
  while (chunk && address - chunk->address >= chunk->size) chunk = chunk->next;
  const unipool_block *block = chunk ? chunk->first : NULL;
  while (block && address - unipool_block_address(block) >= block->size) block = block->after;
  uintptr_t start = block ? unipool_block_address(block) : 0;
  unlock(heap);
  return start;
}

void unipool_heap_visit(unipool_heap *heap, void (*visit)(const unipool_block *, void *),
                        void *argument) {
  lock(heap);
  for (const unipool_chunk *chunk = heap->chunks; chunk; chunk = chunk->next) {
    for (const unipool_block *block = chunk->first; block; block = block->after)
      visit(block, argument);
  }
  unlock(heap);
}
