/* Chooses a device's source of memory, as the `pool` option says. */
#ifndef UNIPOOL_CORE_SOURCES_CHOICE_H_
#define UNIPOOL_CORE_SOURCES_CHOICE_H_

#include "lib/core/sources/memory.h"

/* Needs a scope. */
unipool_status unipool_memory_open(unipool_memory *memory, const unipool_device *device);

/* Takes all later segments from mapped pages. CUDA_ERROR_NOT_SUPPORTED if the device has none.
 * Needs a scope, and the slow path's lock once the pool has started. */
CUresult unipool_memory_use_pages(unipool_memory *memory, const char *why);

/* Makes room for the regions up to that number. It fails, and needs, the same. */
CUresult unipool_memory_add_regions(unipool_memory *memory, int last);

const char *unipool_memory_source_name(const unipool_memory *memory);

/* Tests confinement on a temporary pool, and sets `confines`. Needs a scope, and free memory. */
void unipool_memory_test_confinement(unipool_memory *memory);

/* Whether the device supports pools, and the process has addresses for them. */
CUresult unipool_device_has_pools(int ordinal, uint64_t total, int *has_pools);

#endif /* UNIPOOL_CORE_SOURCES_CHOICE_H_ */
