/* Questions about the driver that need no pool. */
#include "lib/core/base/message.h"
#include "lib/core/memory/choice.h"

unipool_status unipool_adapter_describe_driver(int *version, int *devices) {
  UNIPOOL_TRY(unipool_driver_start());
  *version = unipool_cuda.version;
  *devices = unipool_cuda.devices;
  return UNIPOOL_OK;
}

bool unipool_adapter_driver_too_old(void) {
  return unipool_cuda.version && unipool_cuda.version < 11020;
}

unipool_status unipool_adapter_describe_device(int device, char *name, int capacity,
                                               uint64_t *total, int *has_pools) {
  UNIPOOL_TRY(unipool_device_check(device));
  size_t bytes = 0;
  CUresult result = unipool_cuda.device_name(name, capacity, device);
  if (!result) result = unipool_cuda.device_total(&bytes, device);
  if (!result) result = unipool_device_has_pools(device, bytes, has_pools);
  *total = bytes;
  return unipool_driver_status(result, "describing a device");
}

/* As in the CUDA runtime, a thread with no context is on device 0. */
unipool_status unipool_adapter_current_device(int *device) {
  UNIPOOL_TRY(unipool_driver_start());
  CUcontext context = NULL;
  *device = 0;
  CUresult result = unipool_cuda.context_current(&context);
  if (!result && context) result = unipool_cuda.context_device(device);
  return unipool_driver_status(result, "finding the current device");
}

unipool_status unipool_adapter_pool_of(unipool_pool *pool, void *ptr) {
  UNIPOOL_TRY(unipool_driver_start());
  if (unipool_cuda.version < 11030) {
    return unipool_fail(UNIPOOL_UNSUPPORTED,
                        "a driver before CUDA 11.3 cannot name a pointer's pool");
  }
  *pool = NULL;
  return unipool_driver_status(
      unipool_cuda.pointer_attribute(pool, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, (uintptr_t)ptr),
      "finding a pointer's pool");
}
