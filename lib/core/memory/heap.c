#include "lib/core/memory/heap.h"

#include <stdlib.h>
#include <string.h>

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
  if (unipool_max(before, after) == chunk->size && !UNIPOOL_PEEK(chunk->exported))
    UNIPOOL_BUMP(heap->releasable, sign * chunk->size);
}

static void unshelve(unipool_heap *heap, unipool_block *block) {
  count_idle(heap, block, UINT64_MAX);
  unipool_shelf_remove(block);
}

static void absorb_next(unipool_heap *heap, unipool_block *block) {
  unipool_block *next = block->after;
  block->size += next->size;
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
  rest->before = block;
  rest->after = block->after;
  if (rest->after) rest->after->before = rest;
  block->after = rest;
  block->size = size;
  shelve(heap, shelf, rest);
  return block;
}

static void move_all(unipool_heap *heap, unipool_shelf *from, unipool_shelf *to) {
  for (int tier = 0; tier < UNIPOOL_TIERS; tier++) {
    while (from->roots[tier]) shelve(heap, to, carve(heap, from->roots[tier], SIZE_MAX));
  }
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

uint32_t unipool_heap_disown(unipool_heap *heap, unipool_shelf *shelf, uint64_t stream) {
  lock(heap);
  move_all(heap, shelf, &heap->orphans);
  shelf->stream = stream;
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

/* An own block and the fenced ones beside it may be large enough together. */
static unipool_block *widen(unipool_heap *heap, unipool_shelf *own, unipool_tier tier, size_t size,
                            bool loosely) {
  for (unipool_block *block = best_fit(own, tier, 0); block; block = unipool_shelf_next(block)) {
    size_t found = 0;
    unipool_block *last = block;
    if (LIES_ON(last->before, &heap->fenced)) last = last->before;
    for (; LIES_ON(last, own) || LIES_ON(last, &heap->fenced); last = last->after) {
      if ((found += last->size) >= size) break;
    }
    if (found < size || unipool_profile_refuses(&heap->profile, block, size, heap->held, loosely))
      continue;
    if (LIES_ON(block->before, &heap->fenced))
      block = shelve(heap, own, carve(heap, block->before, SIZE_MAX));
    while (block->size < size)
      block = shelve(heap, own, carve(heap, block->after, size - block->size));
    return block;
  }
  return NULL;
}

/* Passes over the chunks that the profile refuses. */
static unipool_block *snug_fit(unipool_heap *heap, const unipool_shelf *shelf, unipool_tier tier,
                               size_t size, const unipool_shelf *own, bool loosely) {
  unipool_block *block = best_fit(shelf, tier, size);
  while (block &&
         ((shelf != own && unipool_profile_keeps_out(&heap->profile, block->chunk, size, own)) ||
          unipool_profile_refuses(&heap->profile, block, size, heap->held, loosely)))
    block = unipool_shelf_next(block);
  return block;
}

static unipool_block *find(unipool_heap *heap, unipool_shelf *own, size_t size,
                           unipool_reach reach) {
  const unipool_shelf *fenced = reach == UNIPOOL_OWN_SHELF ? NULL : &heap->fenced;
  unipool_tier first = unipool_tier_of(size);
  unipool_tier last = first == UNIPOOL_SMALL ? UNIPOOL_SMALL : UNIPOOL_LARGE;
  bool loosely = reach >= UNIPOOL_LOOSE_FIT;
  for (unipool_tier tier = first; tier <= last; tier++) {
    unipool_block *found = snug_fit(heap, own, tier, size, own, loosely);
    if (found && (tier == UNIPOOL_SMALL || found->size == size)) return found;
    unipool_block *open = snug_fit(heap, fenced, tier, size, own, loosely);
    if (open && (!found || open->size < found->size)) found = open;
    if (found) return found;
  }
  for (unipool_tier tier = first; fenced && tier != UNIPOOL_SMALL && tier <= last; tier++) {
    unipool_block *found = fenced->roots[tier] ? widen(heap, own, tier, size, loosely) : NULL;
    if (found) return found;
  }
  for (unipool_tier tier = UNIPOOL_SMALL; reach == UNIPOOL_ANY_TIER && tier <= UNIPOOL_LARGE;
       tier++) {
    unipool_block *found = best_fit(fenced, tier, size);
    if (found) return found;
  }
  return NULL;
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
  unipool_chunk *chunk = block->chunk;
  chunk->taken += block->size;
  chunk->busiest = unipool_max(chunk->busiest, chunk->taken);
  block->home = need->home;
  unipool_profile_note_taken(&heap->profile, block);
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
  if (block && reach == UNIPOOL_LOOSE_FIT)
    unipool_profile_note_overruled(&heap->profile, block, need->size);
  if (block) block = take_from(heap, block, need);
  unlock(heap);
  return block;
}

bool unipool_heap_has_loose_fit(unipool_heap *heap, const unipool_need *need) {
  if (unipool_tier_of(need->size) == UNIPOOL_SMALL) return false;
  const unipool_shelf *own = own_shelf(need);
  lock(heap);
  bool found = snug_fit(heap, own, UNIPOOL_LARGE, need->size, own, true);
  unlock(heap);
  return found;
}

static void count_chunk(unipool_heap *heap, const unipool_chunk *chunk, uint64_t sign) {
  UNIPOOL_BUMP(heap->chunk_count, sign);
  if (chunk->size > UNIPOOL_LARGEST_EXPORT) UNIPOOL_BUMP(heap->too_large_to_export, sign);
  if (chunk->tier != UNIPOOL_SINGLE) heap->held += sign * chunk->size;
  if (chunk->tier == UNIPOOL_SMALL) UNIPOOL_BUMP(heap->in_small_chunks, sign * chunk->size);
}

unipool_block *unipool_heap_grow(unipool_heap *heap, const unipool_chunk *described,
                                 const unipool_need *need) {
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
    unipool_profile_note_cut(&heap->profile, need->size);
    block = take_from(heap, shelve(heap, &heap->fenced, chunk->first), need);
  }
  unlock(heap);
  if (!block) free(chunk);
  return block;
}

void unipool_heap_put(unipool_heap *heap, unipool_block *block) {
  lock(heap);
  unipool_shelf *home = block->home;
  bool returns = home && home->epoch == block->epoch &&
                 (!block->needs_fence || home->kind == UNIPOOL_FOR_A_GRAPH);
  block->chunk->taken -= block->size;
  unipool_profile_note_returned(&heap->profile, block);
  block = shelve(heap, returns ? home : &heap->orphans, block);
  /* With its unused end, the chunk is in one piece, and so counts as empty. */
  unipool_block *end = block->after;
  if (!block->before && LIES_ON(end, &heap->fenced) && !end->after && end->size <= block->size &&
      block->shelf->kind != UNIPOOL_FOR_A_GRAPH)
    shelve(heap, block->shelf, carve(heap, end, SIZE_MAX));
  unlock(heap);
}

static uint64_t gain_from(const unipool_shelf *shelf, size_t size) {
  unipool_tier tier = unipool_tier_of(size);
  const unipool_block *fit = best_fit(shelf, tier, size);
  if (!fit && tier == UNIPOOL_MEDIUM) fit = best_fit(shelf, UNIPOOL_LARGE, size);
  uint64_t usable = shelf->bytes[tier] + (tier == UNIPOOL_MEDIUM ? shelf->bytes[UNIPOOL_LARGE] : 0);
  return unipool_max(shelf->whole_chunks, fit ? usable : 0);
}

unipool_gain unipool_heap_gain(unipool_heap *heap, const unipool_need *need) {
  unipool_gain gain = {.orphans = UNIPOOL_PEEK(heap->idle[UNIPOOL_FOR_NOBODY])};
  lock(heap);
  gain.needs_no_fence = heap->fenced.whole_chunks;
  for (const unipool_shelf *shelf = heap->orphans.next; shelf; shelf = shelf->next) {
    uint64_t bytes = gain_from(shelf, need->size);
    *(shelf == need->home ? &gain.own : &gain.other_lanes) += bytes;
    if (need->home && shelf != need->home && shelf->stream == need->home->stream)
      gain.same_stream += bytes;
  }
  unlock(heap);
  return gain;
}

uint64_t unipool_heap_idle_at_home(unipool_heap *heap, const unipool_need *need) {
  lock(heap);
  const unipool_shelf *own = own_shelf(need);
  uint64_t bytes = 0;
  if (own == &heap->fenced) {
    bytes = own->whole_chunks;
  } else if (own) {
    bytes = own->bytes[UNIPOOL_MEDIUM] + own->bytes[UNIPOOL_LARGE];
  }
  unlock(heap);
  return bytes;
}

bool unipool_heap_has_idle_chunk(unipool_heap *heap) {
  lock(heap);
  bool found = heap->releasable > heap->fenced.whole_chunks;
  unlock(heap);
  return found;
}

void unipool_heap_set_aside(unipool_heap *heap, unipool_shelf *aside, bool streams_too) {
  *aside = (unipool_shelf){.kind = UNIPOOL_FOR_NOBODY};
  lock(heap);
  for (unipool_shelf *shelf = &heap->orphans; shelf; shelf = streams_too ? shelf->next : NULL) {
    move_all(heap, shelf, aside);
  }
  unlock(heap);
}

void unipool_heap_reopen(unipool_heap *heap, unipool_shelf *aside, bool fenced) {
  lock(heap);
  move_all(heap, aside, fenced ? &heap->fenced : &heap->orphans);
  unlock(heap);
}

unipool_block *unipool_heap_take_chunk(unipool_heap *heap, bool exported_too) {
  unipool_block *block = NULL;
  lock(heap);
  bool any = heap->fenced.whole_chunks || exported_too;
  for (unipool_tier tier = 0; tier < UNIPOOL_TIERS && !block && any; tier++) {
    block = best_fit(&heap->fenced, tier, 0);
    while (block &&
           (block->size != block->chunk->size || (block->chunk->exported && !exported_too)))
      block = unipool_shelf_next(block);
  }
  if (block) unshelve(heap, block);
  unlock(heap);
  return block;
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

void unipool_heap_restore_chunk(unipool_heap *heap, unipool_block *whole) {
  lock(heap);
  shelve(heap, &heap->fenced, whole);
  unlock(heap);
}

void unipool_heap_forget_profile(unipool_heap *heap) {
  lock(heap);
  unipool_profile_forget(&heap->profile);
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
