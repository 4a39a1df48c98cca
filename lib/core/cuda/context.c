#include "lib/core/cuda/context.h"

#include "lib/core/support/tuning.h"

static CUresult allocation_id(CUdeviceptr address, unsigned long long *id) {
  return unipool_cuda.pointer_attribute(id, CU_POINTER_ATTRIBUTE_BUFFER_ID, address);
}

CUresult unipool_context_anchor(unipool_context *context) {
  CUdeviceptr anchor = context->anchor;
  CUresult result = anchor ? CUDA_SUCCESS : unipool_cuda.plain_alloc(&anchor, UNIPOOL_ALIGNMENT);
  if (result) return result;
  context->anchor = anchor;
  unsigned long long id = 0;
  result = allocation_id(anchor, &id);
  context->anchor_id = id;
  id = 0;
  if (!result && unipool_cuda.context_id) result = unipool_cuda.context_id(context->handle, &id);
  if (!result) context->id = id;
  return result;
}

/* Other errors count as alive, since a context taken for dead is not waited for. */
bool unipool_context_lives(const unipool_context *context) {
  unsigned long long id = 0;
  CUresult result = allocation_id(context->anchor, &id);
  return result ? result != CUDA_ERROR_INVALID_VALUE && result != CUDA_ERROR_CONTEXT_IS_DESTROYED
                : id == context->anchor_id;
}

bool unipool_context_unchanged(const unipool_context *context, uint64_t id) {
  unsigned long long now = 0;
  if (!unipool_cuda.context_id) return true;
  CUresult result = unipool_cuda.context_id(context->handle, &now);
  return result ? result != CUDA_ERROR_CONTEXT_IS_DESTROYED : now == id;
}

CUresult unipool_scope_enter(unipool_scope *scope, CUcontext context) {
  CUcontext current = NULL;
  CUresult result = unipool_cuda.context_current(&current);
  if (result) return result;
  *scope = (unipool_scope){current != context, CU_STREAM_CAPTURE_MODE_RELAXED};
  if (scope->pushed) result = unipool_cuda.context_push(context);
  if (result) return result;
  result = unipool_cuda.swap_capture_mode(&scope->capture_mode);
  if (result && scope->pushed) unipool_cuda.context_pop(&current);
  return result;
}

void unipool_scope_leave(unipool_scope *scope) {
  CUcontext popped;
  unipool_cuda.swap_capture_mode(&scope->capture_mode);
  if (scope->pushed) unipool_cuda.context_pop(&popped);
}
