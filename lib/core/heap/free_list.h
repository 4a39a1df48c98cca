/* A free list: idle blocks that the same requests may take, sorted for best fit. */
#ifndef UNIPOOL_CORE_HEAP_FREE_LIST_H_
#define UNIPOOL_CORE_HEAP_FREE_LIST_H_

#include "lib/core/heap/blocks.h"

typedef enum unipool_list_kind {
  UNIPOOL_FOR_ANYONE,   /* no work can touch it: new from the driver, or released */
  UNIPOOL_FOR_A_STREAM, /* work may be queued that only this stream is ordered after */
  UNIPOOL_FOR_A_GRAPH,  /* its graph uses it at every launch */
  UNIPOOL_FOR_NOBODY,   /* deferred frees: their users are unknown, so a marker must pass */
  UNIPOOL_LIST_KINDS
} unipool_list_kind;

/* Guarded by the heap's lock, except that `kind` never changes. */
typedef struct unipool_free_list {
  unipool_list_kind kind;
  uint32_t epoch;                 /* changes when the free list passes to another stream or graph */
  struct unipool_free_list *next; /* among those that a release empties */
  uint64_t slab;                  /* how much it takes at a time for small blocks; 0 for no extra */
  _Atomic uint64_t whole_segments; /* bytes in blocks that are all of their segment */
  unipool_block *roots[UNIPOOL_SEGMENT_KINDS];
} unipool_free_list;

void unipool_list_add(unipool_free_list *list, unipool_block *block);
void unipool_list_remove(unipool_block *block);

/* The first block after this size and address, or NULL. Address 0 gives the best fit. */
unipool_block *unipool_list_after(const unipool_free_list *list, unipool_segment_kind kind,
                                  size_t size, uintptr_t address);

static inline unipool_block *unipool_list_next(const unipool_block *block) {
  return unipool_list_after(block->list, block->segment->kind, block->size,
                            unipool_block_address(block));
}

#endif /* UNIPOOL_CORE_HEAP_FREE_LIST_H_ */
