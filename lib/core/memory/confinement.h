/* Gives the driver memory that work may still be using. With the pool's reuse policies off, what is
 * freed on a private stream serves only allocations on that stream, until it is synchronized. So
 * the driver splits and merges it for one lane alone. See "Release" in docs/design.md.
 *
 * Every function needs a scope and the supply lock. */
#ifndef UNIPOOL_CORE_MEMORY_CONFINEMENT_H_
#define UNIPOOL_CORE_MEMORY_CONFINEMENT_H_

#include "lib/core/memory/backing.h"
#include "lib/core/memory/heap.h"

/* The private stream of a lane's shelf, or NULL if it has nothing confined. */
unipool_confined *unipool_confined_find(unipool_backing *backing, const struct unipool_shelf *home,
                                        uint32_t epoch);

/* The one whose memory a request may have. Small blocks get none: their chunks serve every lane,
 * and a program may wait for a large block's readers only before its next large one. */
static inline unipool_confined *unipool_confined_for(unipool_backing *backing,
                                                     const unipool_need *need) {
  return unipool_need_is_a_lanes(need) && need->size > UNIPOOL_LARGEST_SMALL
             ? unipool_confined_find(backing, need->home, need->epoch)
             : NULL;
}

/* Frees an empty chunk of that shelf. False if the caller still has it. */
bool unipool_confine(unipool_backing *backing, const unipool_block *whole,
                     const struct unipool_shelf *home, uint32_t epoch);

/* As unipool_backing_take, but only the lane's own stream may use the chunk. */
CUresult unipool_confined_take(unipool_backing *backing, unipool_confined *confined,
                               unipool_chunk *chunk);
void unipool_confined_undo(unipool_backing *backing, unipool_confined *confined,
                           const unipool_chunk *chunk);

/* Opens the memory to everyone. A stamp greater than its `freed_at` must have passed. */
void unipool_confined_release(unipool_backing *backing, unipool_confined *confined);

/* At least this much is confined to other lanes. */
uint64_t unipool_confined_bytes(const unipool_backing *backing, const unipool_confined *except);

#endif /* UNIPOOL_CORE_MEMORY_CONFINEMENT_H_ */
