/* A marker shows that all the work which was queued before it has finished, on any stream. It holds
 * nobody up and breaks no capture, unlike the driver's own ways to wait for a context. See
 * "Markers" in docs/design.md. `devices` has a bit for each, and no function needs a scope unless
 * it says so. */
#ifndef UNIPOOL_CORE_CUDA_MARKER_H_
#define UNIPOOL_CORE_CUDA_MARKER_H_

#include "lib/core/cuda/device.h"

extern __attribute__((visibility("hidden"))) _Atomic uint64_t unipool_latest_stamp;

/* A stamp is a recent time, and every marker that is set after it was read has a greater one. So
 * work that was queued before a stamp was read has finished once a greater stamp has passed. */
static inline uint64_t unipool_stamp(void) { return unipool_latest_stamp; }
uint64_t unipool_stamp_advance(void);

/* Each of these two sets markers, and gives the latest stamp that has passed. A poll takes some
 * microseconds more, and so learns of an idle device that everything has. */
uint64_t unipool_marker_set(uint64_t devices);
uint64_t unipool_marker_poll(uint64_t devices);

/* For a caller that may wait, and has done so for `waited`. Where markers do not work, it blocks
 * until the devices have finished. */
CUresult unipool_marker_await(uint64_t devices, uint64_t waited, uint64_t *passed);

/* The driver does not promise markers, so none passes until one has been seen to stay behind a
 * stream that is held up. Needs a scope, and one caller at a time. */
void unipool_marker_test(const unipool_device *device);

#endif /* UNIPOOL_CORE_CUDA_MARKER_H_ */
