/* Routed stream-ordered allocations, and every routed free. */
#include "lib/core/policy/pool.h"
#include "lib/core/support/message.h"
#include "lib/core/support/options.h"
#include "lib/features/interop/borrow.h"
#include "lib/intercept/calls.h"

/* A general library's memory begins this far into its block. So it is never at the start of a
 * segment, where a free that is not routed would free the segment's other blocks too. */
enum { GUARD = UNIPOOL_ALIGNMENT };

/* With no context the driver must give its error, on which the runtime makes one and tries again.
 */
static int device_of_stream(CUstream stream) {
  int device = 0;
  CUcontext context;
  if (unipool_stream_is_default(stream)) return unipool_cuda.context_device(&device) ? -1 : device;
  if (unipool_cuda.devices == 1) return 0;
  return unipool_cuda.stream_context(stream, &context) || unipool_device_of(context, &device)
             ? -1
             : device;
}

static CUmemoryPool current_pool(int device) {
  CUmemoryPool pool = NULL;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  if (unipool_cuda.swap_capture_mode(&mode)) return NULL;
  CUresult result = unipool_original.current_pool(&pool, device);
  unipool_cuda.swap_capture_mode(&mode);
  return result ? NULL : pool;
}

/* A program that chose an exportable pool may export what it gets, which must then be a whole
 * allocation of the driver's. */
static bool may_export(const unipool_caller *caller, CUmemoryPool pool, int device) {
  return !unipool_caller_is_framework(caller) &&
         unipool_option_value(UNIPOOL_OPTION_POOL) == UNIPOOL_POOL_EXPORTABLE &&
         pool != unipool_default_pool(device);
}

/* A framework's own report knows nothing of the limit, or of who else holds memory. */
static void warn_out_of_memory(unipool_caller *caller) {
  if (unipool_caller_is_framework(caller) && !atomic_exchange(&caller->warned_out_of_memory, true))
    unipool_warn("%s: %s", caller->name, unipool_last_error());
}

static CUdeviceptr hand_out(const unipool_caller *caller, void *block, size_t guard) {
  if (caller->kind == UNIPOOL_ROUTE_LENDING_FRAMEWORK)
    unipool_adapter_lend(block, UNIPOOL_NO_STREAM, caller->owner);
  return (uintptr_t)block + guard;
}

__attribute__((noinline)) static CUresult alloc_slowly(unipool_caller *caller, CUdeviceptr *ptr,
                                                       size_t size, CUmemoryPool pool,
                                                       const unipool_request *request) {
  CUstream stream = request->stream;
  unipool_capturing capturing;
  if (unipool_stream_capturing(stream, &capturing) || capturing != UNIPOOL_NOT_CAPTURING) {
    /* A graph's node takes its properties from the pool, and cannot be exportable. */
    CUmemoryPool for_node = unipool_default_pool(request->device);
    return unipool_original.alloc_from_pool(ptr, size, for_node, stream);
  }
  void *block;
  unipool_status status = unipool_adapter_alloc(&block, request);
  if (status == UNIPOOL_OUT_OF_MEMORY) {
    warn_out_of_memory(caller);
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  if (status == UNIPOOL_ASLEEP) {
    unipool_warn("%s: %s", caller->name, unipool_last_error());
    return CUDA_ERROR_NOT_PERMITTED;
  }
  /* The driver reports any other failure in its own terms. */
  if (status) return unipool_original.alloc_from_pool(ptr, size, pool, stream);
  *ptr = hand_out(caller, block, request->size - size);
  return CUDA_SUCCESS;
}

static CUresult alloc_on(int device, unipool_caller *caller, CUdeviceptr *ptr, size_t size,
                         CUmemoryPool pool, CUstream stream) {
  if (may_export(caller, pool, device))
    return unipool_retried_alloc_from_pool(ptr, size, pool, stream);
  size_t guard = unipool_caller_is_framework(caller) || size > SIZE_MAX - GUARD ? 0 : GUARD;
  unipool_request request = {.size = size + guard,
                             .device = device,
                             .stream = stream,
                             .lifetime = UNIPOOL_STREAM_MAY_DIE,
                             .owner = unipool_caller_owner(caller)};
  /* This never serves a stream that is being captured. */
  void *block = unipool_adapter_try_alloc(&request);
  if (!block) return alloc_slowly(caller, ptr, size, pool, &request);
  *ptr = hand_out(caller, block, guard);
  return CUDA_SUCCESS;
}

CUresult unipool_routed_alloc_async(unipool_caller *caller, CUdeviceptr *ptr, size_t size,
                                    CUstream stream) {
  int device = ptr && size && !unipool_driver_start() ? device_of_stream(stream) : -1;
  CUmemoryPool pool = device < 0 ? NULL : current_pool(device);
  if (pool && (pool == unipool_default_pool(device) || unipool_device_sharing(pool) == device))
    return alloc_on(device, caller, ptr, size, pool, stream);
  return unipool_retried_alloc_async(ptr, size, stream);
}

CUresult unipool_routed_alloc_from_pool(unipool_caller *caller, CUdeviceptr *ptr, size_t size,
                                        CUmemoryPool pool, CUstream stream) {
  int device = ptr && size && !unipool_driver_start() ? unipool_device_sharing(pool) : -1;
  /* To the caller a default stream is the current device's, and to the core it is the block's. */
  if (device < 0 || (unipool_stream_is_default(stream) && device_of_stream(stream) != device))
    return unipool_retried_alloc_from_pool(ptr, size, pool, stream);
  return alloc_on(device, caller, ptr, size, pool, stream);
}

/* Memory from one routed library may be freed by any other. */
static bool find_block(CUdeviceptr ptr, unipool_block_info *block) {
  return (ptr > GUARD && unipool_adapter_find((void *)(ptr - GUARD), block) &&
          block->size > GUARD) ||
         unipool_adapter_find((void *)ptr, block);
}

/* A block that is freed twice may be at the start of its segment, and must not reach the driver. */
static bool was_freed(CUdeviceptr ptr) {
  bool found = false;
  for (uint64_t left = unipool_devices_in_use(); left && !found; left &= left - 1) {
    unipool_pool_state *pool = unipool_pool_started(__builtin_ctzll(left));
    if (!pool || unipool_heap_start_of(&pool->heap, ptr) != ptr) continue;
    /* A release of the segment may be under way, and the driver may have reused the address. */
    unipool_slow_path_lock(pool);
    found = unipool_heap_start_of(&pool->heap, ptr) == ptr;
    unipool_slow_path_unlock(pool);
  }
  return found;
}

/* For an address that is no live block's. Either free takes plain memory. */
static bool is_the_drivers(CUdeviceptr ptr) {
  return !ptr || unipool_forked || unipool_adapter_forget_plain((void *)ptr) || !was_freed(ptr);
}

static CUresult result_of_free(unipool_status status) {
  return status ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

/* The driver does not wait here either, for memory from a pool. */
CUresult unipool_routed_free(CUdeviceptr ptr) {
  unipool_block_info block;
  if (find_block(ptr, &block))
    return result_of_free(unipool_adapter_free(block.ptr, UNIPOOL_NO_STREAM, NULL));
  return is_the_drivers(ptr) ? unipool_original.free(ptr) : CUDA_ERROR_INVALID_VALUE;
}

CUresult unipool_routed_free_async(const unipool_caller *caller, CUdeviceptr ptr, CUstream stream) {
  bool is_default = unipool_stream_is_default(stream);
  if (unipool_caller_is_framework(caller) && !is_default &&
      !unipool_adapter_free((void *)ptr, stream, NULL)) {
    return CUDA_SUCCESS;
  }
  unipool_block_info block;
  if (!find_block(ptr, &block)) {
    return is_the_drivers(ptr) ? unipool_original.free_async(ptr, stream)
                               : CUDA_ERROR_INVALID_VALUE;
  }
  int current = is_default && unipool_cuda.devices > 1 ? device_of_stream(stream) : -1;
  if (current >= 0 && current != block.device &&
      unipool_adapter_record(block.ptr, stream, current, UNIPOOL_STREAM_MAY_DIE)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  return result_of_free(unipool_adapter_free(block.ptr, stream, NULL));
}
