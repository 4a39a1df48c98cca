// The rest of what TensorFlow asks of the driver and the runtime before it will allocate.
#include <cstdio>

#include "tests/fake_driver/model.h"

using namespace fake;

extern "C" {

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult result, const char **text) {
  return cuGetErrorName(result, text);
}

CUresult cuDeviceGetPCIBusId(char *text, int capacity, CUdevice device) {
  snprintf(text, capacity, "0000:%02x:00.0", device);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned *flags, int *active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice) { return CUDA_SUCCESS; }

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
  *least = *greatest = 0;
  return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int) {
  return cuStreamCreate(stream, flags);
}

CUresult cuCtxGetLimit(size_t *value, int) {
  *value = 1024;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) { return cuCtxPushCurrent_v2(context); }
CUresult cuCtxPopCurrent(CUcontext *context) { return cuCtxPopCurrent_v2(context); }

int nvmlInit_v2() { return 0; }
int nvmlShutdown() { return 0; }

int cudaSetDevice(int device) {
  CUcontext context = nullptr;
  FAKE_TRY(cuDevicePrimaryCtxRetain(&context, device));
  return cuCtxSetCurrent(context);
}

int cudaGetDevice(int *device) {
  if (cuCtxGetDevice(device)) *device = 0;
  return 0;
}

int cudaGetDeviceCount(int *count) { return cuDeviceGetCount(count); }
int cudaRuntimeGetVersion(int *version) { return cuDriverGetVersion(version); }
int cudaDriverGetVersion(int *version) { return cuDriverGetVersion(version); }
int cudaFree(void *) { return 0; }
int cudaGetLastError() { return 0; }
int cudaPeekAtLastError() { return 0; }

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  return cuCtxGetStreamPriorityRange(least, greatest);
}
}
