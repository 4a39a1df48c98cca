/* Programs use pinned memory as a device's: they ask for its device pointer, and copy from that.
 * The driver refuses both for memory of a pool on the host, though kernels can reach it. */
#include "lib/intercept/calls.h"

static bool is_refused(CUresult result, CUdeviceptr ptr) {
  return result == CUDA_ERROR_INVALID_VALUE && unipool_adapter_host_holds((void *)ptr);
}

CUresult unipool_routed_device_pointer(CUdeviceptr *on_device, void *on_host, unsigned flags) {
  CUresult result = unipool_original.device_pointer(on_device, on_host, flags);
  if (!on_device || flags || !is_refused(result, (uintptr_t)on_host)) return result;
  *on_device = (uintptr_t)on_host;
  return CUDA_SUCCESS;
}

/* A copy that names no direction takes any memory. */

CUresult unipool_routed_copy_within(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream on) {
  CUresult result = unipool_original.copy_within(to, from, size, on);
  bool again = is_refused(result, to) || is_refused(result, from);
  return again ? unipool_original.copy(to, from, size, on) : result;
}

CUresult unipool_routed_copy_up(CUdeviceptr to, const void *from, size_t size, CUstream on) {
  CUresult result = unipool_original.copy_up(to, from, size, on);
  return is_refused(result, to) ? unipool_original.copy(to, (uintptr_t)from, size, on) : result;
}

CUresult unipool_routed_copy_down(void *to, CUdeviceptr from, size_t size, CUstream on) {
  CUresult result = unipool_original.copy_down(to, from, size, on);
  return is_refused(result, from) ? unipool_original.copy((uintptr_t)to, from, size, on) : result;
}
