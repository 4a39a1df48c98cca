// The rest of what Numba and NVIDIA's Python bindings ask of the driver before they will allocate.
#include <dlfcn.h>

#include <cstring>
#include <string>

#include "tests/fake_driver/model.h"

using namespace fake;

static CUresult lacking() { return kNotSupported; }

extern "C" {

// Gives the newest form of the call. It finds every name, since cuda.core will not start otherwise.
CUresult cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags,
                             int *missing) {
  void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  bool per_thread = flags == 2 && version >= 7000;
  *function = per_thread ? dlsym(self, (std::string(name) + "_ptsz").c_str()) : nullptr;
  if (!*function) *function = dlsym(self, (std::string(name) + "_v2").c_str());
  if (!*function) *function = dlsym(self, name);
  dlclose(self);
  if (!*function) *function = reinterpret_cast<void *>(lacking);
  if (missing) *missing = 0;
  return CUDA_SUCCESS;
}

CUresult cuMemAllocAsync_ptsz(CUdeviceptr *ptr, size_t size, CUstream stream) {
  return cuMemAllocAsync(ptr, size, stream ? stream : CU_STREAM_PER_THREAD);
}

CUresult cuMemFreeAsync_ptsz(CUdeviceptr ptr, CUstream stream) {
  return cuMemFreeAsync(ptr, stream ? stream : CU_STREAM_PER_THREAD);
}

CUresult cuIpcOpenMemHandle() { return kNotSupported; }
}
