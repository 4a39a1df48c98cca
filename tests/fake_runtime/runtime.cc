// A libcudart for tests only, over the fake driver, where the real one will not start. Copies
// and fills work, and the driver checks their order. Kernels do nothing. build.py adds a stub that
// aborts for every other function that a PyTorch wheel imports.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <map>
#include <mutex>
#include <string>

// CUDA 13's header knows only later forms of these.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float *, CUevent, CUevent);
extern "C" CUresult cuStreamGetCaptureInfo_v2(CUstream, CUstreamCaptureStatus *, cuuint64_t *,
                                              CUgraph *, const CUgraphNode **, size_t *);

extern "C" CUresult fake_cuda_ipc_export(void *handle, CUdeviceptr);
extern "C" CUresult fake_cuda_ipc_open(CUdeviceptr *, const void *handle);

namespace {

thread_local cudaError_t last_error = cudaSuccess;

// The runtime and the driver number their errors alike.
cudaError_t noted(int result) {
  auto error = static_cast<cudaError_t>(result);
  if (error && error != cudaErrorNotReady) last_error = error;
  return error;
}

CUresult need_context() {
  CUcontext context = nullptr;
  if (CUresult result = cuCtxGetCurrent(&context)) return result;
  return static_cast<CUresult>(context ? cudaSuccess : cudaSetDevice(0));
}

#define TRY(expression) \
  if (int tried = (expression)) return noted(tried)

#define FORWARD(name, parameters, call) \
  cudaError_t name parameters {         \
    TRY(need_context());                \
    return noted(call);                 \
  }

CUdeviceptr address(const void *ptr) { return reinterpret_cast<CUdeviceptr>(ptr); }

std::mutex page_locked_lock;
auto &page_locked = *new std::map<CUdeviceptr, size_t, std::greater<>>;

cudaMemoryType type_of(const void *ptr) {
  std::lock_guard<std::mutex> held(page_locked_lock);
  auto below = page_locked.lower_bound(address(ptr));
  if (below != page_locked.end() && address(ptr) < below->first + below->second) {
    return cudaMemoryTypeHost;
  }
  cudaMemoryType type = cudaMemoryTypeUnregistered;  // the driver's numbers are the same
  cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address(ptr));
  return type;
}

CUresult copy(void *to, const void *from, size_t size, cudaMemcpyKind kind, CUstream stream) {
  bool guess = kind == cudaMemcpyDefault;
  if (guess ? type_of(from) != cudaMemoryTypeDevice : kind == cudaMemcpyHostToDevice) {
    return cuMemcpyHtoDAsync(address(to), from, size, stream);
  }
  if (guess ? type_of(to) != cudaMemoryTypeDevice : kind == cudaMemcpyDeviceToHost) {
    return cuMemcpyDtoHAsync(to, address(from), size, stream);
  }
  return cuMemcpyDtoDAsync(address(to), address(from), size, stream);
}

CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,bugprone-reserved-identifier)
extern "C" {

// clang-format off
FORWARD(cudaDeviceSynchronize, (), cuCtxSynchronize())
FORWARD(cudaDeviceCanAccessPeer, (int *can, int device, int peer), cuDeviceCanAccessPeer(can, device, peer))
FORWARD(cudaDeviceEnablePeerAccess, (int, unsigned), 0)
FORWARD(cudaDeviceGetAttribute, (int *value, cudaDeviceAttr which, int device),
        cuDeviceGetAttribute(value, static_cast<CUdevice_attribute>(which), device))
FORWARD(cudaDeviceGetPCIBusId, (char *text, int size, int device), cuDeviceGetPCIBusId(text, size, device))
FORWARD(cudaDeviceGetStreamPriorityRange, (int *least, int *greatest), (*least = 0, *greatest = -3, 0))

FORWARD(cudaStreamCreate, (cudaStream_t *stream), cuStreamCreate(stream, 0))
FORWARD(cudaStreamCreateWithFlags, (cudaStream_t *stream, unsigned flags), cuStreamCreate(stream, flags))
FORWARD(cudaStreamCreateWithPriority, (cudaStream_t *stream, unsigned flags, int), cuStreamCreate(stream, flags))
FORWARD(cudaStreamGetPriority, (cudaStream_t, int *priority), *priority = 0)
FORWARD(cudaStreamDestroy, (cudaStream_t stream), cuStreamDestroy(stream))
FORWARD(cudaStreamQuery, (cudaStream_t stream), cuStreamQuery(stream))
FORWARD(cudaStreamSynchronize, (cudaStream_t stream), cuStreamSynchronize(stream))
FORWARD(cudaStreamWaitEvent, (cudaStream_t stream, cudaEvent_t event, unsigned), cuStreamWaitEvent(stream, event, 0))
FORWARD(cudaLaunchHostFunc, (cudaStream_t stream, cudaHostFn_t run, void *data), cuLaunchHostFunc(stream, run, data))

FORWARD(cudaEventCreate, (cudaEvent_t *event), cuEventCreate(event, 0))
FORWARD(cudaEventCreateWithFlags, (cudaEvent_t *event, unsigned flags), cuEventCreate(event, flags))
FORWARD(cudaEventDestroy, (cudaEvent_t event), cuEventDestroy(event))
FORWARD(cudaEventRecord, (cudaEvent_t event, cudaStream_t stream), cuEventRecord(event, stream))
FORWARD(cudaEventRecordWithFlags, (cudaEvent_t event, cudaStream_t stream, unsigned), cuEventRecord(event, stream))
FORWARD(cudaEventQuery, (cudaEvent_t event), cuEventQuery(event))
FORWARD(cudaEventSynchronize, (cudaEvent_t event), cuEventSynchronize(event))
FORWARD(cudaEventElapsedTime, (float *time, cudaEvent_t from, cudaEvent_t to), cuEventElapsedTime(time, from, to))
// Work is not ordered across processes here, so an opened event has always passed.
FORWARD(cudaIpcOpenEventHandle, (cudaEvent_t *event, cudaIpcEventHandle_t), cuEventCreate(event, 0))
FORWARD(cudaIpcGetMemHandle, (cudaIpcMemHandle_t *handle, void *ptr), fake_cuda_ipc_export(handle, address(ptr)))
FORWARD(cudaIpcOpenMemHandle, (void **ptr, cudaIpcMemHandle_t handle, unsigned),
        fake_cuda_ipc_open(reinterpret_cast<CUdeviceptr *>(ptr), &handle))
FORWARD(cudaIpcCloseMemHandle, (void *ptr), cudaFree(ptr))
FORWARD(cudaIpcGetEventHandle, (cudaIpcEventHandle_t *handle, cudaEvent_t), (*handle = {}, 0))

FORWARD(cudaThreadExchangeStreamCaptureMode, (cudaStreamCaptureMode *mode),
        cuThreadExchangeStreamCaptureMode(reinterpret_cast<CUstreamCaptureMode *>(mode)))
FORWARD(cudaStreamBeginCapture, (cudaStream_t stream, cudaStreamCaptureMode mode),
        cuStreamBeginCapture(stream, static_cast<CUstreamCaptureMode>(mode)))
FORWARD(cudaStreamEndCapture, (cudaStream_t stream, cudaGraph_t *graph), cuStreamEndCapture(stream, graph))
FORWARD(cudaStreamIsCapturing, (cudaStream_t stream, cudaStreamCaptureStatus *status),
        cuStreamIsCapturing(stream, reinterpret_cast<CUstreamCaptureStatus *>(status)))
FORWARD(cudaStreamGetCaptureInfo,
        (cudaStream_t stream, cudaStreamCaptureStatus *status, unsigned long long *id, cudaGraph_t *graph,
         const cudaGraphNode_t **,
#if CUDART_VERSION >= 13000
         const cudaGraphEdgeData **,
#endif
         size_t *),
        cuStreamGetCaptureInfo_v2(stream, reinterpret_cast<CUstreamCaptureStatus *>(status),
                                  reinterpret_cast<cuuint64_t *>(id), graph, nullptr, nullptr))
FORWARD(cudaGraphGetNodes, (cudaGraph_t, cudaGraphNode_t *, size_t *count), (*count = 1, 0))
FORWARD(cudaGraphInstantiate, (cudaGraphExec_t *exec, cudaGraph_t graph, unsigned long long flags),
        cuGraphInstantiateWithFlags(exec, graph, flags))
FORWARD(cudaGraphInstantiateWithFlags, (cudaGraphExec_t *exec, cudaGraph_t graph, unsigned long long flags),
        cuGraphInstantiateWithFlags(exec, graph, flags))
FORWARD(cudaGraphLaunch, (cudaGraphExec_t exec, cudaStream_t stream), cuGraphLaunch(exec, stream))
FORWARD(cudaGraphDestroy, (cudaGraph_t graph), cuGraphDestroy(graph))
FORWARD(cudaGraphExecDestroy, (cudaGraphExec_t exec), cuGraphExecDestroy(exec))
FORWARD(cudaUserObjectCreate, (cudaUserObject_t *object, void *data, cudaHostFn_t destroy, unsigned count, unsigned flags),
        cuUserObjectCreate(object, data, destroy, count, flags))
FORWARD(cudaUserObjectRelease, (cudaUserObject_t object, unsigned count), cuUserObjectRelease(object, count))
FORWARD(cudaGraphRetainUserObject, (cudaGraph_t graph, cudaUserObject_t object, unsigned count, unsigned flags),
        cuGraphRetainUserObject(graph, object, count, flags))

FORWARD(cudaMemGetInfo, (size_t *available, size_t *total), cuMemGetInfo(available, total))
FORWARD(cudaMalloc, (void **ptr, size_t size), cuMemAlloc(reinterpret_cast<CUdeviceptr *>(ptr), size))
FORWARD(cudaMemsetAsync, (void *ptr, int value, size_t size, cudaStream_t stream),
        cuMemsetD8Async(address(ptr), value, size, stream))
FORWARD(cudaMemcpyAsync, (void *to, const void *from, size_t size, cudaMemcpyKind kind, cudaStream_t stream),
        copy(to, from, size, kind, stream))
FORWARD(cudaMemcpyPeerAsync, (void *to, int, const void *from, int, size_t size, cudaStream_t stream),
        copy(to, from, size, cudaMemcpyDeviceToDevice, stream))

FORWARD(cudaLaunchKernel, (const void *, dim3, dim3, void **, size_t, cudaStream_t), 0)
FORWARD(cudaLaunchKernelExC, (const cudaLaunchConfig_t *, const void *, void **), 0)
FORWARD(__cudaLaunchKernel, (), 0)
// clang-format on

// The code that nvcc writes around a kernel.
int __cudaPushCallConfiguration() { return 0; }
int __cudaPopCallConfiguration() { return 0; }
int __cudaGetKernel() { return 0; }
void *__cudaRegisterFatBinary() { return nullptr; }
void __cudaRegisterFatBinaryEnd() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}
void __cudaUnregisterFatBinary() {}

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

const char *cudaGetErrorString(cudaError_t error) {
  thread_local std::string text;
  text = error == cudaErrorMemoryAllocation ? "out of memory" : "error " + std::to_string(error);
  return text.c_str();
}

cudaError_t cudaDriverGetVersion(int *version) { return noted(cuDriverGetVersion(version)); }

cudaError_t cudaRuntimeGetVersion(int *version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

// PyTorch insists on finding many driver calls that it never makes here.
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult *result) {
  void *driver = dlopen("libcuda.so.1", RTLD_LAZY);
  *function = dlsym(driver, (std::string(name) + "_v2").c_str());
  if (!*function) *function = dlsym(driver, name);
  if (!*function) *function = reinterpret_cast<void *>(unsupported);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
  TRY(cuInit(0));
  return noted(cuDeviceGetCount(count));
}

cudaError_t cudaGetDevice(int *device) {
  if (cuCtxGetDevice(device)) *device = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  CUcontext context = nullptr;
  TRY(cuInit(0));
  TRY(cuDevicePrimaryCtxRetain(&context, device));
  return noted(cuCtxSetCurrent(context));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
  cudaDeviceProp &fake = *properties = {};
  fake.major = 9;
  fake.warpSize = 32;
  fake.multiProcessorCount = 100;
  fake.maxThreadsPerBlock = fake.maxThreadsPerMultiProcessor = 1024;
  fake.sharedMemPerBlock = fake.regsPerBlock = fake.regsPerMultiprocessor = 1 << 16;
  for (int &size : fake.maxThreadsDim) size = 1024;
  for (int &size : fake.maxGridSize) size = 1 << 30;
  TRY(cuInit(0));
  TRY(cuDeviceGetName(fake.name, sizeof fake.name, device));
  return noted(cuDeviceTotalMem(&fake.totalGlobalMem, device));
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, cudaMemcpyKind kind) {
  TRY(cudaMemcpyAsync(to, from, size, kind, nullptr));
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaFree(void *ptr) {
  TRY(need_context());
  if (!ptr) return cudaSuccess;
  TRY(cuCtxSynchronize());
  return noted(cuMemFree(address(ptr)));
}

cudaError_t cudaHostAlloc(void **ptr, size_t size, unsigned flags) {
  TRY(need_context());
  TRY(cuMemHostAlloc(ptr, size, flags));
  std::lock_guard<std::mutex> held(page_locked_lock);
  page_locked[address(*ptr)] = size;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void *ptr) {
  TRY(cudaDeviceSynchronize());
  std::lock_guard<std::mutex> held(page_locked_lock);
  page_locked.erase(address(ptr));
  return noted(cuMemFreeHost(ptr));
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *ptr) {
  *attributes = {};
  attributes->type = type_of(ptr);
  attributes->devicePointer = const_cast<void *>(ptr);
  return cudaGetDevice(&attributes->device);
}

// The profiler prints this when CUPTI's stubs fail.
int cuptiGetResultString(int, const char **text) {
  *text = "there is no CUPTI";
  return 0;
}

// PyTorch's own out-of-memory message asks NVML who else is on the device.
int nvmlDeviceGetHandleByPciBusId_v2() { return 0; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return 0; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return 0; }
int nvmlSystemGetCudaDriverVersion_v2() { return 0; }

int nvmlDeviceGetComputeRunningProcesses(void *, unsigned *count, void *) {
  *count = 0;
  return 0;
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name,bugprone-reserved-identifier)
