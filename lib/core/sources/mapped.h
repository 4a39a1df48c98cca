/* Places segments in mapped pages. It does on the host what the driver's pool does: memory that is
 * freed on a private stream serves only that stream until it is released. See "Mapped pages" in
 * docs/design.md. `stream` is a private stream's index, or UNIPOOL_ANY_STREAM. The functions need
 * the slow path's lock, and only unipool_mapped_allocate calls the driver. */
#ifndef UNIPOOL_CORE_SOURCES_MAPPED_H_
#define UNIPOOL_CORE_SOURCES_MAPPED_H_

#include "lib/core/sources/pages.h"
#include "lib/core/sources/source.h"

enum { UNIPOOL_ANY_STREAM = -1 };

/* Finds the segment a place in the views that there are. Its `handle` is then the view. */
bool unipool_mapped_place(unipool_pages *pages, unipool_segment *segment, int stream);

/* The same, but otherwise maps a new view, with new pages if it must. */
CUresult unipool_mapped_allocate(unipool_pages *pages, unipool_segment *segment, int stream);

/* What that would take from the device. */
uint64_t unipool_mapped_growth(const unipool_pages *pages, size_t size, int stream);

void unipool_mapped_free(unipool_pages *pages, const unipool_segment *segment, int stream,
                         uint64_t freed_at);

/* Releases what was freed on the stream at stamps under `before`, which must have passed. */
void unipool_mapped_release(unipool_pages *pages, int stream, uint64_t before);

/* The idle bytes of the pages that segments lie in. */
uint64_t unipool_mapped_stranded(const unipool_pages *pages);

#endif /* UNIPOOL_CORE_SOURCES_MAPPED_H_ */
