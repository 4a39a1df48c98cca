/* Every driver call that the core makes. */
#ifndef UNIPOOL_CORE_CUDA_CUDA_CALLS_H_
#define UNIPOOL_CORE_CUDA_CUDA_CALLS_H_

#include "lib/core/cuda/cuda_abi.h"

/* X(field, symbol, parameters). The first list is required; a later one is NULL on older drivers.
 */
#define UNIPOOL_CALLS_11020(X)                                                                 \
  X(get_version, cuDriverGetVersion, (int *))                                                  \
  X(init, cuInit, (unsigned))                                                                  \
  X(error_name, cuGetErrorName, (CUresult, const char **))                                     \
  X(device_count, cuDeviceGetCount, (int *))                                                   \
  X(device_name, cuDeviceGetName, (char *, int, CUdevice))                                     \
  X(device_total, cuDeviceTotalMem_v2, (size_t *, CUdevice))                                   \
  X(device_attribute, cuDeviceGetAttribute, (int *, CUdevice_attribute, CUdevice))             \
  X(can_access_peer, cuDeviceCanAccessPeer, (int *, CUdevice, CUdevice))                       \
  X(context_retain, cuDevicePrimaryCtxRetain, (CUcontext *, CUdevice))                         \
  X(context_current, cuCtxGetCurrent, (CUcontext *))                                           \
  X(context_device, cuCtxGetDevice, (CUdevice *))                                              \
  X(context_push, cuCtxPushCurrent_v2, (CUcontext))                                            \
  X(context_pop, cuCtxPopCurrent_v2, (CUcontext *))                                            \
  X(memory_info, cuMemGetInfo_v2, (size_t *, size_t *))                                        \
  X(default_pool, cuDeviceGetDefaultMemPool, (CUmemoryPool *, CUdevice))                       \
  X(make_pool_current, cuDeviceSetMemPool, (CUdevice, CUmemoryPool))                           \
  X(pool_create, cuMemPoolCreate, (CUmemoryPool *, const CUmemPoolProps *))                    \
  X(pool_set, cuMemPoolSetAttribute, (CUmemoryPool, CUmemPool_attribute, void *))              \
  X(pool_get, cuMemPoolGetAttribute, (CUmemoryPool, CUmemPool_attribute, void *))              \
  X(pool_set_access, cuMemPoolSetAccess, (CUmemoryPool, const CUmemAccessDesc *, size_t))      \
  X(pool_trim, cuMemPoolTrimTo, (CUmemoryPool, size_t))                                        \
  X(pool_alloc, cuMemAllocFromPoolAsync, (CUdeviceptr *, size_t, CUmemoryPool, CUstream))      \
  X(pool_free, cuMemFreeAsync, (CUdeviceptr, CUstream))                                        \
  X(pool_destroy, cuMemPoolDestroy, (CUmemoryPool))                                            \
  X(pool_export, cuMemPoolExportToShareableHandle,                                             \
    (void *, CUmemoryPool, CUmemAllocationHandleType, unsigned long long))                     \
  X(pool_import, cuMemPoolImportFromShareableHandle,                                           \
    (CUmemoryPool *, void *, CUmemAllocationHandleType, unsigned long long))                   \
  X(pointer_export, cuMemPoolExportPointer, (CUmemPoolPtrExportData *, CUdeviceptr))           \
  X(pointer_import, cuMemPoolImportPointer,                                                    \
    (CUdeviceptr *, CUmemoryPool, CUmemPoolPtrExportData *))                                   \
  X(page_granularity, cuMemGetAllocationGranularity,                                           \
    (size_t *, const CUmemAllocationProp *, CUmemAllocationGranularity_flags))                 \
  X(page_create, cuMemCreate,                                                                  \
    (CUmemGenericAllocationHandle *, size_t, const CUmemAllocationProp *, unsigned long long)) \
  X(page_release, cuMemRelease, (CUmemGenericAllocationHandle))                                \
  X(page_export, cuMemExportToShareableHandle,                                                 \
    (void *, CUmemGenericAllocationHandle, CUmemAllocationHandleType, unsigned long long))     \
  X(page_import, cuMemImportFromShareableHandle,                                               \
    (CUmemGenericAllocationHandle *, void *, CUmemAllocationHandleType))                       \
  X(address_reserve, cuMemAddressReserve,                                                      \
    (CUdeviceptr *, size_t, size_t, CUdeviceptr, unsigned long long))                          \
  X(address_free, cuMemAddressFree, (CUdeviceptr, size_t))                                     \
  X(map, cuMemMap,                                                                             \
    (CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long))           \
  X(unmap, cuMemUnmap, (CUdeviceptr, size_t))                                                  \
  X(set_access, cuMemSetAccess, (CUdeviceptr, size_t, const CUmemAccessDesc *, size_t))        \
  X(plain_alloc, cuMemAlloc_v2, (CUdeviceptr *, size_t))                                       \
  X(managed_alloc, cuMemAllocManaged, (CUdeviceptr *, size_t, unsigned))                       \
  X(plain_free, cuMemFree_v2, (CUdeviceptr))                                                   \
  X(host_alloc, cuMemHostAlloc, (void **, size_t, unsigned))                                   \
  X(host_free, cuMemFreeHost, (void *))                                                        \
  X(fill, cuMemsetD8Async, (CUdeviceptr, unsigned char, size_t, CUstream))                     \
  X(copy_to_host, cuMemcpyDtoHAsync_v2, (void *, CUdeviceptr, size_t, CUstream))               \
  X(copy_to_device, cuMemcpyHtoDAsync_v2, (CUdeviceptr, const void *, size_t, CUstream))       \
  X(pointer_attribute, cuPointerGetAttribute, (void *, CUpointer_attribute, CUdeviceptr))      \
  X(stream_create, cuStreamCreate, (CUstream *, unsigned))                                     \
  X(stream_destroy, cuStreamDestroy_v2, (CUstream))                                            \
  X(host_function, cuLaunchHostFunc, (CUstream, CUhostFn, void *))                             \
  X(stream_context, cuStreamGetCtx, (CUstream, CUcontext *))                                   \
  X(stream_query, cuStreamQuery, (CUstream))                                                   \
  X(stream_sync, cuStreamSynchronize, (CUstream))                                              \
  X(stream_wait, cuStreamWaitEvent, (CUstream, CUevent, unsigned))                             \
  X(texture_create, cuTexObjectCreate,                                                         \
    (CUtexObject *, const CUDA_RESOURCE_DESC *, const CUDA_TEXTURE_DESC *,                     \
     const CUDA_RESOURCE_VIEW_DESC *))                                                         \
  X(texture_destroy, cuTexObjectDestroy, (CUtexObject))                                        \
  X(node_type, cuGraphNodeGetType, (CUgraphNode, CUgraphNodeType *))                           \
  X(graph_nodes, cuGraphGetNodes, (CUgraph, CUgraphNode *, size_t *))                          \
  X(copy_node, cuGraphMemcpyNodeGetParams, (CUgraphNode, CUDA_MEMCPY3D *))                     \
  X(fill_node, cuGraphMemsetNodeGetParams, (CUgraphNode, CUDA_MEMSET_NODE_PARAMS *))           \
  X(is_capturing, cuStreamIsCapturing, (CUstream, CUstreamCaptureStatus *))                    \
  X(swap_capture_mode, cuThreadExchangeStreamCaptureMode, (CUstreamCaptureMode *))             \
  X(event_create, cuEventCreate, (CUevent *, unsigned))                                        \
  X(event_record, cuEventRecord, (CUevent, CUstream))                                          \
  X(event_query, cuEventQuery, (CUevent))                                                      \
  X(event_sync, cuEventSynchronize, (CUevent))                                                 \
  X(event_destroy, cuEventDestroy_v2, (CUevent))

/* Required too. Every driver exports them, but newer headers give the names to later versions. */
#define UNIPOOL_CALLS_RENAMED(X)                                                           \
  X(capture_id, cuStreamGetCaptureInfo, (CUstream, CUstreamCaptureStatus *, cuuint64_t *)) \
  X(device_uuid, cuDeviceGetUuid, (CUuuid *, CUdevice))                                    \
  X(event_elapsed, cuEventElapsedTime, (float *, CUevent, CUevent))

#define UNIPOOL_CALLS_11030(X)                                                                    \
  X(capture_graph, cuStreamGetCaptureInfo_v2,                                                     \
    (CUstream, CUstreamCaptureStatus *, cuuint64_t *, CUgraph *, const CUgraphNode **, size_t *)) \
  X(object_create, cuUserObjectCreate, (CUuserObject *, void *, CUhostFn, unsigned, unsigned))    \
  X(object_release, cuUserObjectRelease, (CUuserObject, unsigned))                                \
  X(graph_retain, cuGraphRetainUserObject, (CUgraph, CUuserObject, unsigned, unsigned))

#define UNIPOOL_CALLS_12000(X)                                  \
  X(stream_id, cuStreamGetId, (CUstream, unsigned long long *)) \
  X(context_id, cuCtxGetId, (CUcontext, unsigned long long *))

#define UNIPOOL_CALLS_12040(X)                                                               \
  X(kernel_node, cuGraphKernelNodeGetParams_v2, (CUgraphNode, CUDA_KERNEL_NODE_PARAMS_v2 *)) \
  X(parameter_info, cuFuncGetParamInfo, (CUfunction, size_t, size_t *, size_t *))

#define UNIPOOL_ALL_CALLS(X) \
  UNIPOOL_CALLS_11020(X)     \
  UNIPOOL_CALLS_RENAMED(X)   \
  UNIPOOL_CALLS_11030(X) UNIPOOL_CALLS_12000(X) UNIPOOL_CALLS_12040(X)

#endif /* UNIPOOL_CORE_CUDA_CUDA_CALLS_H_ */
