/* A marker passes once all work queued before it, on any stream, has finished. Unlike a device
 * synchronization, it blocks nobody and breaks no capture. See "Markers" in docs/design.md.
 * `devices` is a bit mask. No function needs a scope unless it says so. */
#ifndef UNIPOOL_CORE_CUDA_MARKER_H_
#define UNIPOOL_CORE_CUDA_MARKER_H_

#include "lib/core/cuda/device.h"

extern __attribute__((visibility("hidden"))) _Atomic uint64_t unipool_latest_stamp;

/* A stamp is a time, as of the latest marker or monitor tick. Every later marker has a greater one.
 * So work queued before a stamp was read has finished once a greater stamp has passed. */
static inline uint64_t unipool_stamp(void) { return unipool_latest_stamp; }
uint64_t unipool_stamp_advance(void);

/* Both set markers, and return the latest stamp that has passed. A poll repeats for some
 * microseconds, so on an idle device it sees everything pass. */
uint64_t unipool_marker_set(uint64_t devices);
uint64_t unipool_marker_poll(uint64_t devices);

/* One step of a wait that has lasted `waited`. Where markers do not work, it synchronizes the
 * devices. */
CUresult unipool_marker_await(uint64_t devices, uint64_t waited, uint64_t *passed);

/* The driver does not promise markers, so they are off until this shows that a blocked stream holds
 * one back. Needs a scope, and one caller at a time. */
void unipool_marker_test(const unipool_device *device);

#endif /* UNIPOOL_CORE_CUDA_MARKER_H_ */
