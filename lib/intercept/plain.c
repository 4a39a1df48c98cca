/* Routed cuMemAlloc. IPC handles and RDMA need its memory as it is, so it is only counted. */
#include <stdio.h>
#include <stdlib.h>

#include "lib/core/cuda/driver.h"
#include "lib/intercept/calls.h"

typedef struct plain_call {
  CUcontext context;
  bool made;
  CUresult result;
  CUdeviceptr address;
} plain_call;

/* Plain memory belongs to a context, and out-of-memory recovery calls this with the primary one
 * current. */
static unipool_status take(void **ptr, size_t size, void *argument) {
  plain_call *call = argument;
  CUcontext current;
  bool pushed = !unipool_cuda.context_current(&current) && current != call->context &&
                !unipool_cuda.context_push(call->context);
  call->made = true;
  call->result = unipool_original.alloc(&call->address, size);
  if (pushed) unipool_cuda.context_pop(&current);
  *ptr = (void *)call->address;
  if (call->result == CUDA_ERROR_OUT_OF_MEMORY) return UNIPOOL_OUT_OF_MEMORY;
  return call->result ? UNIPOOL_DRIVER_ERROR : UNIPOOL_OK;
}

/* A framework's cap is on its allocator alone. XLA keeps its constants outside that. */
static unipool_owner owner_of_plain(unipool_caller *caller) {
  if (caller->kind != UNIPOOL_ROUTE_CAPPED_FRAMEWORK) return unipool_caller_owner(caller);
  char name[sizeof caller->name + sizeof ".plain"];
  unipool_owner owner;
  snprintf(name, sizeof name, "%s.plain", caller->name);
  return unipool_get_owner(&owner, name) ? unipool_caller_owner(caller) : owner;
}

CUresult unipool_routed_alloc(unipool_caller *caller, CUdeviceptr *ptr, size_t size) {
  plain_call call = {0};
  unipool_request request = {.size = size, .stream = UNIPOOL_NO_STREAM};
  if (!ptr || !size || unipool_driver_start() || unipool_cuda.context_current(&call.context) ||
      unipool_cuda.context_device(&request.device)) {
    return unipool_original.alloc(ptr, size);
  }
  request.owner = owner_of_plain(caller);
  void *counted;
  unipool_status status = unipool_adapter_take_plain(&counted, &request, take, &call);
  if (status == UNIPOOL_OUT_OF_MEMORY) return CUDA_ERROR_OUT_OF_MEMORY;
  /* Where the core cannot start or cannot count, the caller gets the driver's answer. */
  if (!call.made) return unipool_original.alloc(ptr, size);
  if (call.result) return call.result;
  *ptr = call.address;
  return CUDA_SUCCESS;
}

typedef struct addresses {
  void **all;
  size_t count;
} addresses;

static void collect_plain(const unipool_extent *extent, void *argument) {
  addresses *found = argument;
  void **grown = extent->plain && extent->live
                     ? (void **)realloc((void *)found->all, (found->count + 1) * sizeof *grown)
                     : NULL;
  if (!grown) return;
  grown[found->count++] = extent->segment;
  found->all = grown;
}

/* A context takes its plain memory with it, which would otherwise count against the limit for good.
 */
static CUresult forget_what_died(CUresult result) {
  addresses found = {0};
  if (!result) unipool_adapter_visit(collect_plain, &found);
  for (size_t index = 0; index < found.count; index++) {
    unsigned long long id;
    CUresult known = unipool_cuda.pointer_attribute(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID,
                                                    (uintptr_t)found.all[index]);
    if (known == CUDA_ERROR_INVALID_VALUE || known == CUDA_ERROR_CONTEXT_IS_DESTROYED)
      unipool_adapter_forget_plain(found.all[index]);
  }
  free((void *)found.all);
  return result;
}

CUresult unipool_routed_destroy_context(CUcontext context) {
  return forget_what_died(unipool_original.destroy_context(context));
}

CUresult unipool_routed_reset_device(CUdevice device) {
  return forget_what_died(unipool_original.reset_device(device));
}
