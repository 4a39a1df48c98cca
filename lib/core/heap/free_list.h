/* A shelf: idle blocks that the same takers may have, sorted for best fit. */
#ifndef UNIPOOL_CORE_HEAP_FREE_LIST_H_
#define UNIPOOL_CORE_HEAP_FREE_LIST_H_

#include "lib/core/heap/blocks.h"

typedef enum unipool_shelf_kind {
  UNIPOOL_FOR_ANYONE,   /* no work can touch it: new from the driver, or released */
  UNIPOOL_FOR_A_STREAM, /* work may be queued that only this stream is ordered after */
  UNIPOOL_FOR_A_GRAPH,  /* its graph uses it at every launch */
  UNIPOOL_FOR_NOBODY,   /* orphans, whose last users cannot be named */
  UNIPOOL_SHELF_KINDS
} unipool_shelf_kind;

/* Guarded by the heap's lock, except that `kind` never changes. */
typedef struct unipool_shelf {
  unipool_shelf_kind kind;
  uint32_t epoch;                /* changes when the shelf passes to another stream or graph */
  struct unipool_shelf *next;    /* among those that a release empties */
  uint64_t slab;                 /* how much it takes at a time for small blocks; 0 for no extra */
  _Atomic uint64_t whole_chunks; /* bytes in blocks that are all of their chunk */
  unipool_block *roots[UNIPOOL_TIERS];
} unipool_shelf;

void unipool_shelf_add(unipool_shelf *shelf, unipool_block *block);
void unipool_shelf_remove(unipool_block *block);

/* The smallest block that comes after this size and address, or NULL. Address 0 gives the best fit.
 */
unipool_block *unipool_shelf_after(const unipool_shelf *shelf, unipool_tier tier, size_t size,
                                   uintptr_t address);

static inline unipool_block *unipool_shelf_next(const unipool_block *block) {
  return unipool_shelf_after(block->shelf, block->chunk->tier, block->size,
                             unipool_block_address(block));
}

#endif /* UNIPOOL_CORE_HEAP_FREE_LIST_H_ */
