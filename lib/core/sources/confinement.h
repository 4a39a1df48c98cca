/* Confinement frees memory to the driver while work may still use it. With the pool's reuse
 * policies off, what is freed on a private stream serves only that stream until it is synchronized.
 * So the driver splits and merges it for one stream cache alone. See "Release" in docs/design.md.
 * Every function needs a scope and the slow path's lock. */
#ifndef UNIPOOL_CORE_SOURCES_CONFINEMENT_H_
#define UNIPOOL_CORE_SOURCES_CONFINEMENT_H_

#include "lib/core/sources/memory.h"

/* The private stream of a stream cache's free list, or NULL if it has nothing confined. */
unipool_confined *unipool_confined_find(unipool_memory *memory,
                                        const struct unipool_free_list *home, uint32_t epoch);

/* Frees an empty segment of that free list. False if the caller still has it. */
bool unipool_confine(unipool_memory *memory, const unipool_segment *segment, uint64_t freed_at,
                     const struct unipool_free_list *home, uint32_t epoch);

/* As unipool_memory_allocate, but only the stream cache's own stream may use the segment. */
CUresult unipool_confined_take(unipool_memory *memory, unipool_confined *confined,
                               unipool_segment *segment);
void unipool_confined_undo(unipool_memory *memory, unipool_confined *confined,
                           const unipool_segment *segment);

/* Releases the stream's memory. A stamp greater than its `freed_at` must have passed. */
void unipool_confined_release(unipool_memory *memory, unipool_confined *confined);

/* At least this much is confined to other stream caches. */
uint64_t unipool_confined_bytes(const unipool_memory *memory, const unipool_confined *except);

#endif /* UNIPOOL_CORE_SOURCES_CONFINEMENT_H_ */
