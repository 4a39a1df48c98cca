// The driver calls that tests and benchmarks make. They link against the stand-in or a real driver.
#ifndef UNIPOOL_TESTS_FAKE_DRIVER_CUDA_H_
#define UNIPOOL_TESTS_FAKE_DRIVER_CUDA_H_

extern "C" {
#include "lib/core/cuda_calls.h"

typedef struct CUgraphExec_st *CUgraphExec;

#define UNIPOOL_DECLARE(field, symbol, parameters) CUresult symbol parameters;
UNIPOOL_ALL_CALLS(UNIPOOL_DECLARE)
#undef UNIPOOL_DECLARE

CUresult cuCtxSetCurrent(CUcontext);
CUresult cuDevicePrimaryCtxReset_v2(CUdevice);
CUresult cuDeviceGetMemPool(CUmemoryPool *, CUdevice);
CUresult cuStreamDestroy_v2(CUstream);
CUresult cuStreamSynchronize(CUstream);
CUresult cuLaunchHostFunc(CUstream, CUhostFn, void *);
CUresult cuMemAllocAsync(CUdeviceptr *, size_t, CUstream);
CUresult cuMemsetD32Async(CUdeviceptr, unsigned, size_t, CUstream);
CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, size_t, CUstream);
CUresult cuMemcpyDtoHAsync_v2(void *, CUdeviceptr, size_t, CUstream);
CUresult cuMemPoolExportToShareableHandle(void *, CUmemoryPool, CUmemAllocationHandleType,
                                          unsigned long long);
CUresult cuStreamBeginCapture_v2(CUstream, int mode);
CUresult cuStreamEndCapture(CUstream, CUgraph *);
CUresult cuGraphInstantiateWithFlags(CUgraphExec *, CUgraph, unsigned long long);
CUresult cuGraphLaunch(CUgraphExec, CUstream);
CUresult cuGraphExecDestroy(CUgraphExec);
CUresult cuGraphDestroy(CUgraph);
}

#endif  // UNIPOOL_TESTS_FAKE_DRIVER_CUDA_H_
