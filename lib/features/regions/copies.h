/* Moves the contents of a region's pages to pinned memory and back. The caller holds the region's
 * lock, and has marked the pages as asleep. */
#ifndef UNIPOOL_FEATURES_REGIONS_COPIES_H_
#define UNIPOOL_FEATURES_REGIONS_COPIES_H_

#include "lib/features/regions/regions.h"

/* Both need the pool's scope, and wait for their copies. */
unipool_status unipool_copies_save(unipool_region *region, unipool_pages *pages);
unipool_status unipool_copies_load(unipool_pages *pages);

void unipool_copies_free(unipool_region *region);

#endif /* UNIPOOL_FEATURES_REGIONS_COPIES_H_ */
