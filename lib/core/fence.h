/* An orphan is a freed block whose last users cannot be named, such as a stream that may be gone.
 * It returns to the pool behind a fence: all work queued on the device. See "Fences" in
 * docs/design.md. Every function needs a scope in the device's context. */
#ifndef UNIPOOL_CORE_FENCE_H_
#define UNIPOOL_CORE_FENCE_H_

#include "lib/core/device.h"

/* Gives a free block to the driver on `stream`, which comes after all its uses. With
 * UNIPOOL_NO_STREAM, or if the driver cannot take it so, it becomes an orphan. */
void unipool_fence_release(unipool_device *device, unipool_block *block, unipool_stream stream);

/* Returns the orphans to the pool if enough have gathered. */
void unipool_fence_if_due(unipool_device *device);

/* Waits for the device and returns the orphans. CUDA_ERROR_NOT_READY at the deadline, and at once
 * while a capture is known to be under way. */
CUresult unipool_fence_and_wait(unipool_device *device, uint64_t deadline);

/* Makes the drain stream wait for the work now on `stream`, whose context is current. */
CUresult unipool_fence_stream(const unipool_device *device, unipool_stream stream);

/* Overwrites a freed block if the `poison` option is on. */
void unipool_fence_poison(const unipool_block *block, unipool_stream stream);

#endif /* UNIPOOL_CORE_FENCE_H_ */
