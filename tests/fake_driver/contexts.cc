// Primary, green and other contexts, and each thread's stack of them.
#include <array>

#include "tests/fake_driver/model.h"

namespace fake {
namespace {

struct Contexts {
  unsigned long long contexts_made = 0;
  std::array<CUctx_st, 8> primary;
  std::deque<CUctx_st> others;
  std::vector<CUcontext> dead_handles;
};

Contexts &all_contexts() {
  static auto *instance = new Contexts;
  return *instance;
}

thread_local std::array<CUcontext, 16> context_stack;
thread_local size_t context_depth = 0;

CUcontext top_of_stack() { return context_depth ? context_stack.at(context_depth - 1) : nullptr; }

// As with streams, a new context may get the handle of a destroyed one.
CUcontext new_context(int device, bool green) {
  if (all_contexts().dead_handles.empty())
    all_contexts().dead_handles.push_back(&all_contexts().others.emplace_back());
  CUcontext context = all_contexts().dead_handles.back();
  all_contexts().dead_handles.pop_back();
  context->id = ++all_contexts().contexts_made;
  context->device = device;
  context->whole = green ? context_of(device) : context;
  return context;
}

CUresult deactivate(CUcontext context) {
  FAKE_TRY(synchronize_context(context));
  destroy_streams_and_events(context);
  free_plain_memory_of(context);
  forget_textures(context);
  context->id = 0;
  return CUDA_SUCCESS;
}

CUresult destroy(CUcontext context) {
  if (!context->id) violation("a context was destroyed twice");
  FAKE_TRY(deactivate(context));
  all_contexts().dead_handles.push_back(context);
  return CUDA_SUCCESS;
}

CUresult retain_primary(int device) {
  FAKE_TRY(check_device(device));
  CUcontext context = context_of(device);
  context->device = device;
  if (!context->id) context->id = ++all_contexts().contexts_made;
  return CUDA_SUCCESS;
}

}  // namespace

CUcontext context_of(int device) { return &all_contexts().primary.at(device); }

CUresult current_context(CUcontext &context) {
  context = top_of_stack();
  if (!context) return kInvalidContext;
  return context->id ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

CUresult current_device(int &device) {
  CUcontext context = nullptr;
  CUresult result = current_context(context);
  if (context) device = context->device;
  return result;
}

void wait_for_plain_frees() {
  CUcontext context = top_of_stack();
  if (!context || !context->whole->frees_waiting) return;
  wait_until([&] { return !context->whole->frees_waiting; });
}

}  // namespace fake

using namespace fake;

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  FAKE_CALL(0);
  FAKE_TRY(retain_primary(device));
  *context = context_of(device);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxReset_v2(CUdevice device) {
  FAKE_CALL(0);
  return deactivate(context_of(device));
}

CUresult cuCtxCreate_v2(CUcontext *context, unsigned, CUdevice device) {
  FAKE_CALL(0);
  FAKE_TRY(check_device(device));
  *context = context_stack.at(context_depth++) = new_context(device, false);
  return CUDA_SUCCESS;
}

CUresult cuCtxDestroy_v2(CUcontext context) {
  FAKE_CALL(0);
  FAKE_TRY(destroy(context));
  if (top_of_stack() == context) context_depth--;
  return CUDA_SUCCESS;
}

// A green context's share of the device is not modelled.
CUresult cuDeviceGetDevResource(CUdevice device, void *, int) {
  FAKE_CALL(12040);
  return check_device(device);
}

CUresult cuDevSmResourceSplitByCount(void *, unsigned *, const void *, void *, unsigned, unsigned) {
  FAKE_CALL(12040);
  return CUDA_SUCCESS;
}

CUresult cuDevResourceGenerateDesc(CUdevResourceDesc *description, void *, unsigned) {
  FAKE_CALL(12040);
  *description = nullptr;
  return CUDA_SUCCESS;
}

CUresult cuGreenCtxCreate(CUgreenCtx *green, CUdevResourceDesc, CUdevice device, unsigned) {
  FAKE_CALL(12040);
  FAKE_TRY(retain_primary(device));
  *green = reinterpret_cast<CUgreenCtx>(new_context(device, true));
  return CUDA_SUCCESS;
}

CUresult cuGreenCtxDestroy(CUgreenCtx green) {
  FAKE_CALL(12040);
  return destroy(reinterpret_cast<CUcontext>(green));
}

CUresult cuCtxFromGreenCtx(CUcontext *context, CUgreenCtx green) {
  FAKE_CALL(12040);
  *context = reinterpret_cast<CUcontext>(green);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long *id) {
  FAKE_CALL(12000);
  if (!context) FAKE_TRY(current_context(context));
  *id = context->id;
  return *id ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  FAKE_CALL(0);
  *context = top_of_stack();
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  FAKE_CALL(0);
  if (context_depth) context_depth--;
  if (context) context_stack.at(context_depth++) = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
  FAKE_CALL(0);
  context_stack.at(context_depth++) = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext *context) {
  FAKE_CALL_ALWAYS(0);
  if (!context_depth) violation("a context was popped that was never pushed");
  CUcontext popped = context_stack.at(--context_depth);
  if (context) *context = popped;
  return call.injected();
}

CUresult cuCtxGetDevice(CUdevice *device) {
  FAKE_CALL(0);
  return current_device(*device);
}

CUresult cuCtxSynchronize() {
  FAKE_CALL(0);
  CUcontext context = nullptr;
  FAKE_TRY(current_context(context));
  return synchronize_context(context);
}
