/* A pool's chunks, split into blocks and merged again on the host. It never calls the driver. */
#ifndef UNIPOOL_CORE_MEMORY_HEAP_H_
#define UNIPOOL_CORE_MEMORY_HEAP_H_

#include "lib/core/base/tuning.h"
#include "lib/core/memory/profile.h"
#include "lib/core/memory/shelf.h"

typedef struct unipool_heap {
  pthread_mutex_t lock;
  int8_t device;
  unipool_chunk *chunks;
  unipool_block *spare_records;
  unipool_shelf fenced;
  unipool_shelf orphans; /* its `next` leads to every stream's shelf */
  uint64_t held;
  /* These may be read without the lock. */
  _Atomic uint64_t idle[UNIPOOL_SHELF_KINDS];
  _Atomic uint64_t releasable; /* in chunks that could go back to the driver after a fence */
  _Atomic uint64_t in_small_chunks;
  _Atomic uint64_t chunk_count;
  _Atomic uint64_t too_large_to_export;
  unipool_profile profile;
} unipool_heap;

/* A request, rounded, and the shelf that it may take from and will return to, if any. */
typedef struct unipool_need {
  size_t size;
  unipool_shelf *home;
  uint32_t epoch;
  /* The driver refuses memory of a pool on the host as the device's side of a copy. */
  bool as_device_memory;
  bool dispensable; /* its caller can do without, so it is not worth a recovery */
  bool needs_fence; /* nobody can reuse it before one, so padding it would gain nothing */
} unipool_need;

static inline unipool_tier unipool_tier_of(size_t size) {
  return size <= UNIPOOL_LARGEST_SMALL    ? UNIPOOL_SMALL
         : size <= UNIPOOL_LARGEST_MEDIUM ? UNIPOOL_MEDIUM
                                          : UNIPOOL_LARGE;
}

/* What the free of a live block would make releasable. It takes no lock. */
static inline uint64_t unipool_heap_released_by(const unipool_block *block) {
  const unipool_chunk *chunk = block->chunk;
  bool is_last = UNIPOOL_PEEK(chunk->vacant) + block->size == chunk->size;
  return is_last && !UNIPOOL_PEEK(chunk->exported) ? chunk->size : 0;
}

void unipool_heap_init(unipool_heap *heap, int device);

/* Makes a stream's shelf known, once. */
void unipool_heap_add_shelf(unipool_heap *heap, unipool_shelf *shelf);

/* Makes orphans of all on the shelf, and of the blocks that would have returned to it. Returns its
 * new epoch. `stream` is the key of the one that gets it next, or 0. */
uint32_t unipool_heap_disown(unipool_heap *heap, unipool_shelf *shelf, uint64_t stream);

typedef enum unipool_reach {
  UNIPOOL_OWN_SHELF,
  UNIPOOL_FENCED_TOO,
  UNIPOOL_LOOSE_FIT, /* also a chunk that the profile would rather see cut anew */
  UNIPOOL_ANY_TIER   /* a last resort, since it lets a small block strand a large chunk */
} unipool_reach;

/* The best fit, in hand and not yet in the table, or NULL. */
unipool_block *unipool_heap_take(unipool_heap *heap, const unipool_need *need, unipool_reach reach);

/* Whether the request's own shelf has a large block for UNIPOOL_LOOSE_FIT. */
bool unipool_heap_has_loose_fit(unipool_heap *heap, const unipool_need *need);

/* Adds a new chunk and takes from it. NULL, with nothing added, if the host is out of memory. */
unipool_block *unipool_heap_grow(unipool_heap *heap, const unipool_chunk *described,
                                 const unipool_need *need);

/* Shelves a freed block: at its home, or among the orphans if it needs a fence or its home has
 * passed to another. A graph's block always stays with a graph that lives. */
void unipool_heap_put(unipool_heap *heap, unipool_block *block);

/* What a fence would gain for a request, in bytes. */
typedef struct unipool_gain {
  uint64_t own;
  uint64_t other_lanes;
  uint64_t same_stream; /* the part of that which other owners have on the stream that asks */
  uint64_t orphans;
  uint64_t needs_no_fence; /* in empty chunks */
} unipool_gain;

unipool_gain unipool_heap_gain(unipool_heap *heap, const unipool_need *need);

/* The bytes on the request's own shelf, without small blocks. On the fenced one, which anyone's
 * blocks leave gaps in, only empty chunks count. */
uint64_t unipool_heap_idle_at_home(unipool_heap *heap, const unipool_need *need);

/* Whether a fence would leave some chunk with nothing in it. */
bool unipool_heap_has_idle_chunk(unipool_heap *heap);

/* Around a fence: sets the orphans aside, and all streams' idle blocks if asked, and then opens
 * them to anyone. If the fence failed they are orphans. */
void unipool_heap_set_aside(unipool_heap *heap, unipool_shelf *aside, bool streams_too);
void unipool_heap_reopen(unipool_heap *heap, unipool_shelf *aside, bool fenced);

/* Takes a fenced, empty chunk in hand as one block, or gives NULL. Once the driver has it back, the
 * caller forgets it, and otherwise restores it. */
unipool_block *unipool_heap_take_chunk(unipool_heap *heap, bool exported_too);
void unipool_heap_forget_chunk(unipool_heap *heap, unipool_block *whole);
void unipool_heap_restore_chunk(unipool_heap *heap, unipool_block *whole);

void unipool_heap_forget_profile(unipool_heap *heap);

/* Where the block that `address` lies in starts, or 0. */
uintptr_t unipool_heap_start_of(unipool_heap *heap, uintptr_t address);

/* Calls `visit` for every block, chunk by chunk, under the lock. */
void unipool_heap_visit(unipool_heap *heap, void (*visit)(const unipool_block *, void *),
                        void *argument);

#endif /* UNIPOOL_CORE_MEMORY_HEAP_H_ */
