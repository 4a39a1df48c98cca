/* Gives the driver memory that work may still be using. With the pool's reuse policies off, what is
 * freed on a private stream serves only allocations on that stream, until it is synchronized. So
 * the driver splits and merges it for one lane alone. See "Release" in docs/design.md.
 *
 * Every function needs a scope and the supply lock. */
#ifndef UNIPOOL_CORE_SOURCES_CONFINEMENT_H_
#define UNIPOOL_CORE_SOURCES_CONFINEMENT_H_

#include "lib/core/sources/memory.h"

/* The private stream of a lane's shelf, or NULL if it has nothing confined. */
unipool_confined *unipool_confined_find(unipool_backing *backing, const struct unipool_shelf *home,
                                        uint32_t epoch);

/* Frees an empty chunk of that shelf. False if the caller still has it. */
bool unipool_confine(unipool_backing *backing, const unipool_chunk *chunk, uint64_t freed_at,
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

#endif /* UNIPOOL_CORE_SOURCES_CONFINEMENT_H_ */
