/* A pool's chunks, split into blocks and merged again on the host. It never calls the driver. */
#ifndef UNIPOOL_CORE_HEAP_HEAP_H_
#define UNIPOOL_CORE_HEAP_HEAP_H_

#include "lib/core/heap/free_list.h"
#include "lib/core/support/tuning.h"

typedef struct unipool_heap {
  pthread_mutex_t lock;
  int8_t device;
  unipool_chunk *chunks;
  unipool_block *spare_records;
  unipool_shelf fenced;
  unipool_shelf orphans; /* its `next` leads to every stream's shelf */
  /* These may be read without the lock. */
  _Atomic uint64_t idle[UNIPOOL_SHELF_KINDS];
  _Atomic uint64_t releasable; /* in empty chunks, except those that are kept */
  _Atomic uint64_t in_small_chunks;
  _Atomic uint64_t chunk_count;
  _Atomic uint64_t too_large_to_export;
} unipool_heap;

/* A request, rounded, and the shelf that it may take from and will return to, if any. */
typedef struct unipool_need {
  size_t size;
  unipool_shelf *home;
  uint32_t epoch;
  const unipool_source *source; /* if set, the block gets a chunk of its own from there */
  bool dispensable;             /* its caller can do without, so it is not worth a recovery */
} unipool_need;

static inline bool unipool_need_is_a_lanes(const unipool_need *need) {
  return need->home && need->home->kind == UNIPOOL_FOR_A_STREAM;
}

/* Where blocks of this size share a chunk. */
static inline unipool_tier unipool_tier_for(size_t size) {
  return size <= UNIPOOL_LARGEST_SMALL    ? UNIPOOL_SMALL
         : size <= UNIPOOL_LARGEST_MEDIUM ? UNIPOOL_MEDIUM
                                          : UNIPOOL_GROUP;
}

/* Such a chunk does not go back to the driver merely because it is empty. */
static inline bool unipool_chunk_is_kept(const unipool_chunk *chunk) {
  return UNIPOOL_PEEK(chunk->exported) || UNIPOOL_PEEK(chunk->in_a_capture);
}

/* What the free of a live block would make releasable. It takes no lock. */
static inline uint64_t unipool_heap_released_by(const unipool_block *block) {
  const unipool_chunk *chunk = block->chunk;
  bool is_last = UNIPOOL_PEEK(chunk->vacant) + block->size == chunk->size;
  return is_last && !unipool_chunk_is_kept(chunk) ? chunk->size : 0;
}

void unipool_heap_init(unipool_heap *heap, int device);

/* Makes a stream's shelf known, once. */
void unipool_heap_add_shelf(unipool_heap *heap, unipool_shelf *shelf);

/* Makes orphans of all on the shelf, and of the blocks that would have returned to it. Returns its
 * new epoch. */
uint32_t unipool_heap_disown(unipool_heap *heap, unipool_shelf *shelf);

typedef enum unipool_reach {
  UNIPOOL_OWN_SHELF,
  UNIPOOL_FENCED_TOO,
  UNIPOOL_ANY_TIER /* a last resort, since it lets a small block strand a large chunk */
} unipool_reach;

/* The best fit, in hand and not yet in the table, or NULL. */
unipool_block *unipool_heap_take(unipool_heap *heap, const unipool_need *need, unipool_reach reach);

/* Whether the request's own shelf has an empty chunk that is too small for it, but at least half of
 * it. */
bool unipool_heap_is_outgrown(unipool_heap *heap, const unipool_need *need);

/* Adds a new chunk and takes from it. NULL, with nothing added, if the host is out of memory. No
 * other stream gets the rest of a chunk that is `confined`. */
unipool_block *unipool_heap_grow(unipool_heap *heap, const unipool_chunk *described,
                                 const unipool_need *need, bool confined);

/* Shelves a freed block: at its home, or among the orphans if it needs a fence or its home has
 * passed to another. A graph's block always stays with a graph that lives. */
void unipool_heap_put(unipool_heap *heap, unipool_block *block);

/* The same for one that was stamped at its free. */
void unipool_heap_put_stamped(unipool_heap *heap, unipool_block *block);

/* These keep chunks that are in use from going back to the driver. So the heap splits them. */
void unipool_heap_note_capture(unipool_heap *heap);
void unipool_heap_note_export(unipool_heap *heap, unipool_chunk *chunk);

/* Whether some chunk has nothing in it, and has not been exported. */
bool unipool_heap_has_empty_chunk(unipool_heap *heap);

/* What a release takes from the streams' shelves. Each includes those before it. */
typedef enum unipool_release_depth {
  UNIPOOL_ORPHANS,
  UNIPOOL_EMPTY_CHUNKS,
  UNIPOOL_GAPS,
  UNIPOOL_GRAPH_INPUTS
} unipool_release_depth;

/* Opens to anyone what was freed at stamps under `before`, which must have passed. The shelf
 * `spared` keeps its blocks. */
void unipool_heap_release(unipool_heap *heap, uint64_t before, unipool_release_depth depth,
                          const unipool_shelf *spared);

/* Takes the empty chunks with stamps under `before` in hand, each as one block, and gives them as a
 * list with the shelf's epoch. Once the driver has one back, the caller forgets it, and otherwise
 * restores it. */
unipool_block *unipool_heap_take_chunks(unipool_heap *heap, unipool_shelf *shelf,
                                        bool (*wanted)(const unipool_chunk *), uint64_t before,
                                        uint32_t *epoch);
void unipool_heap_forget_chunk(unipool_heap *heap, unipool_block *whole);
void unipool_heap_restore_chunk(unipool_heap *heap, unipool_block *whole, unipool_shelf *shelf,
                                uint32_t epoch);

/* Where the block that `address` lies in starts, or 0. */
uintptr_t unipool_heap_start_of(unipool_heap *heap, uintptr_t address);

/* Calls `visit` for every block, chunk by chunk, under the lock. */
void unipool_heap_visit(unipool_heap *heap, void (*visit)(const unipool_block *, void *),
                        void *argument);

#endif /* UNIPOOL_CORE_HEAP_HEAP_H_ */
