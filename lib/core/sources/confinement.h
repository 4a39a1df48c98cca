/* Confinement frees memory to the driver while work may still use it. With the pool's reuse
 * policies off, what is freed on a private stream serves only that stream until it is synchronized.
 * So the driver splits and merges it for one stream cache alone. See "Release" in docs/design.md.
 * Mapped pages do the same on the host. Every function needs the slow path's lock, and a scope
 * unless it only confines or takes mapped pages. */
#ifndef UNIPOOL_CORE_SOURCES_CONFINEMENT_H_
#define UNIPOOL_CORE_SOURCES_CONFINEMENT_H_

#include "lib/core/sources/memory.h"

/* The private stream of a stream cache's free list, or NULL if it has nothing confined. */
unipool_confined *unipool_confined_find(unipool_memory *memory,
                                        const struct unipool_free_list *home, uint32_t epoch);

/* Frees an empty segment of that free list. False if the caller still has it. */
bool unipool_confine(unipool_memory *memory, const unipool_segment *segment, uint64_t freed_at,
                     const struct unipool_free_list *home, uint32_t epoch);

/* What is allocated on this stream may serve only that stream cache, or with NULL anyone. */
CUstream unipool_confined_stream(const unipool_memory *memory, const unipool_confined *confined);
void unipool_confined_note_taken(unipool_confined *confined, size_t size);

/* Releases what was freed at stamps under `before`, which must have passed. The driver's pool can
 * release only all of it or none. */
void unipool_confined_release(unipool_memory *memory, unipool_confined *confined, uint64_t before);

/* At least this much of a segment would have to come from the device. `own` may be NULL. */
uint64_t unipool_confined_growth(const unipool_memory *memory, unipool_totals totals,
                                 const unipool_segment *segment, const unipool_confined *own);

#endif /* UNIPOOL_CORE_SOURCES_CONFINEMENT_H_ */
