/* Finds or creates a device's pool, as the `pool` option says. */
#ifndef UNIPOOL_CORE_SOURCES_CHOICE_H_
#define UNIPOOL_CORE_SOURCES_CHOICE_H_

#include "lib/core/sources/memory.h"

/* Needs a scope. */
unipool_status unipool_memory_open(unipool_memory *memory, const unipool_device *device);

/* Tests confinement on a temporary pool, and sets `confines`. Needs a scope, and free memory. */
void unipool_memory_test_confinement(unipool_memory *memory);

/* Whether the device supports pools, and the process has addresses for them. */
CUresult unipool_device_has_pools(int ordinal, uint64_t total, int *has_pools);

#endif /* UNIPOOL_CORE_SOURCES_CHOICE_H_ */
