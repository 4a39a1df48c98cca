/* Where memory comes from: the pool, or plain, managed or host memory in its place. Every function
 * that reaches the driver needs a scope in the device's context. */
#ifndef UNIPOOL_CORE_SOURCE_H_
#define UNIPOOL_CORE_SOURCE_H_

#include "lib/core/device.h"

typedef struct unipool_totals {
  uint64_t reserved;
  uint64_t used;
} unipool_totals;

/* Finds or creates the device's pool, and opens it to peers. */
unipool_status unipool_source_open(unipool_device *device);

/* The driver's figures, or our own where it has none. */
unipool_totals unipool_source_totals(const unipool_device *device);
unipool_totals unipool_source_peaks(const unipool_device *device);
unipool_status unipool_source_reset_peaks(unipool_device *device);

/* Gets a new block for `stream`, within the limit. Unless `may_overshoot`, a
 * request also fails if it grows the reservation past the limit, which frees in flight can cause.
 */
unipool_status unipool_source_take(unipool_device *device, unipool_block **block, size_t size,
                                   unipool_stream stream, bool may_overshoot);

/* The same from pinned host memory, within the `spill` option. */
bool unipool_source_spill(unipool_device *device, unipool_block **block, size_t size);

/* Frees a pool block on `stream`, or another kind at once. On failure the caller still has it. */
CUresult unipool_source_give(unipool_device *device, unipool_block *block, unipool_stream stream);

unipool_status unipool_source_trim(unipool_device *device, uint64_t keep);

#endif /* UNIPOOL_CORE_SOURCE_H_ */
