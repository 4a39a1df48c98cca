/* A device's contexts and our own streams on it, set up on first use and never torn down. */
#ifndef UNIPOOL_CORE_CUDA_DEVICE_H_
#define UNIPOOL_CORE_CUDA_DEVICE_H_

#include "lib/core/adapter.h"
#include "lib/core/cuda/context.h"
#include "lib/core/support/tuning.h"

typedef struct unipool_device {
  unipool_context primary;
  _Atomic(unipool_context *) others;
  int ordinal;
  bool integrated;
  uint64_t total;
  /* These carry our calls to the driver's pool, which could break a capture on a user's stream.
   * They run no work. Anyone may reuse what is freed on `own_stream`. */
  _Atomic(CUstream) own_stream;
  _Atomic(CUstream) private_streams[UNIPOOL_PRIVATE_STREAMS];
} unipool_device;

static inline uint64_t unipool_device_bit(int ordinal) { return UINT64_C(1) << ordinal; }

/* Starts the driver and checks the ordinal. */
unipool_status unipool_device_check(int ordinal);

/* Also rebuilds what a cudaDeviceReset has destroyed. */
unipool_status unipool_device_start(unipool_device **device, int ordinal);

/* Starts the device, and enters a scope in its primary context. */
unipool_status unipool_device_enter(int ordinal, unipool_scope *scope);

/* A bit for each. */
uint64_t unipool_devices_in_use(void);

/* Whether all work on the device that we know of is its primary context's. */
bool unipool_device_has_one_context(const unipool_device *device);

/* The device of a context that is alive. */
CUresult unipool_device_of(CUcontext handle, int *ordinal);

/* The record of one of the device's contexts, which is alive. It is added if new. */
unipool_status unipool_device_context(unipool_device *device, CUcontext handle,
                                      unipool_context **context);

#endif /* UNIPOOL_CORE_CUDA_DEVICE_H_ */
