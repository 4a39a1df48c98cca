/* A pool's segments, split into blocks and merged again on the host. It never calls the driver. */
#ifndef UNIPOOL_CORE_HEAP_HEAP_H_
#define UNIPOOL_CORE_HEAP_HEAP_H_

#include "lib/core/heap/free_list.h"
#include "lib/core/support/tuning.h"

typedef struct unipool_heap {
  pthread_mutex_t lock;
  int8_t device;
  unipool_segment *segments;
  unipool_block *spare_records;
  unipool_free_list released;
  unipool_free_list deferred; /* its `next` leads to every stream's free list */
  /* These may be read without the lock. */
  _Atomic uint64_t idle[UNIPOOL_LIST_KINDS];
  _Atomic uint64_t releasable; /* in empty segments, except those that are kept */
  _Atomic uint64_t in_small_segments;
  _Atomic uint64_t segment_count;
  _Atomic uint64_t region_segments;               /* a count */
  unipool_free_list released_in[UNIPOOL_REGIONS]; /* for the same region only */
} unipool_heap;

/* A request, rounded, and the free list that it may take from and will return to, if any. */
typedef struct unipool_lookup {
  size_t size;
  unipool_free_list *home;
  uint32_t epoch;
  const unipool_source *source; /* if set, the block gets a segment of its own from there */
  bool optional;                /* on failure, skip recovery */
  int region;
} unipool_lookup;

static inline unipool_free_list *unipool_heap_released(unipool_heap *heap, int region) {
  return region ? &heap->released_in[region] : &heap->released;
}

static inline bool unipool_lookup_is_on_a_stream(const unipool_lookup *lookup) {
  return lookup->home && lookup->home->kind == UNIPOOL_FOR_A_STREAM;
}

/* Where blocks of this size share a segment. */
static inline unipool_segment_kind unipool_segment_kind_for(size_t size) {
  return size <= UNIPOOL_LARGEST_SMALL    ? UNIPOOL_SMALL
         : size <= UNIPOOL_LARGEST_MEDIUM ? UNIPOOL_MEDIUM
                                          : UNIPOOL_GROUP;
}

/* Such a segment stays out of the driver's pool even when it is empty. */
static inline bool unipool_segment_is_kept(const unipool_segment *segment) {
  return UNIPOOL_PEEK(segment->exported) || UNIPOOL_PEEK(segment->in_a_capture) || segment->region;
}

/* What the free of a live block would make releasable. It takes no lock. */
static inline uint64_t unipool_heap_releasable_by(const unipool_block *block) {
  const unipool_segment *segment = block->segment;
  bool is_last = UNIPOOL_PEEK(segment->vacant) + block->size == segment->size;
  return is_last && !unipool_segment_is_kept(segment) ? segment->size : 0;
}

void unipool_heap_init(unipool_heap *heap, int device);

/* Makes a stream's free list known, once. */
void unipool_heap_add_list(unipool_heap *heap, unipool_free_list *list);

/* Turns the list's blocks into deferred frees, live ones at their free. Returns its new epoch. */
uint32_t unipool_heap_defer_list(unipool_heap *heap, unipool_free_list *list);

typedef enum unipool_reach {
  UNIPOOL_OWN_LIST,
  UNIPOOL_RELEASED_TOO,
  UNIPOOL_ANY_KIND /* a last resort, since it lets a small block strand a large segment */
} unipool_reach;

/* The best fit, detached and not yet in the table, or NULL. */
unipool_block *unipool_heap_take(unipool_heap *heap, const unipool_lookup *lookup,
                                 unipool_reach reach);

/* Adds a new segment and takes from it. NULL, with nothing added, if the host is out of memory. No
 * other stream gets the rest of a segment that is `confined`. */
unipool_block *unipool_heap_grow(unipool_heap *heap, const unipool_segment *described,
                                 const unipool_lookup *lookup, bool confined);

/* Puts a freed block on its home list, or on the deferred list if it needs a marker or its home has
 * a new epoch. A graph's block stays with the graph while that lives. */
void unipool_heap_put(unipool_heap *heap, unipool_block *block);

/* The same for one that was stamped at its free. */
void unipool_heap_put_stamped(unipool_heap *heap, unipool_block *block);

/* These mark segments as kept, and let the heap split them. */
void unipool_heap_note_capture(unipool_heap *heap);
void unipool_heap_note_export(unipool_heap *heap, unipool_segment *segment);

/* Whether some segment has nothing in it, and has not been exported. */
bool unipool_heap_has_empty_segment(unipool_heap *heap);

/* What a release takes from the streams' free lists. Each includes those before it. */
typedef enum unipool_release_depth {
  UNIPOOL_DEFERRED,
  UNIPOOL_EMPTY_SEGMENTS,
  UNIPOOL_GAPS,
  UNIPOOL_GRAPH_INPUTS
} unipool_release_depth;

/* Releases what was freed at stamps under `before`, which must have passed, except from
 * `spared`. */
void unipool_heap_release(unipool_heap *heap, uint64_t before, unipool_release_depth depth,
                          const unipool_free_list *spared);

/* Detaches the empty segments with stamps under `before`, each as one block, and returns them
 * chained, with the list's epoch. The caller forgets each that the driver frees, and restores the
 * rest. */
unipool_block *unipool_heap_take_segments(unipool_heap *heap, unipool_free_list *list,
                                          bool (*wanted)(const unipool_segment *), uint64_t before,
                                          uint32_t *epoch);
void unipool_heap_forget_segment(unipool_heap *heap, unipool_block *whole);
void unipool_heap_restore_segment(unipool_heap *heap, unipool_block *whole, unipool_free_list *list,
                                  uint32_t epoch);

/* Where the block that `address` lies in starts, or 0. */
uintptr_t unipool_heap_start_of(unipool_heap *heap, uintptr_t address);

/* Calls `visit` for every block, segment by segment, under the lock. */
void unipool_heap_visit(unipool_heap *heap, void (*visit)(const unipool_block *, void *),
                        void *argument);

#endif /* UNIPOOL_CORE_HEAP_HEAP_H_ */
