#include "lib/core/cuda/streams.h"

#include "lib/core/support/message.h"

enum { CONTEXT_SHIFT = 32 };

/* Odd, so that no handle is equal to it, and never used again. */
uint64_t unipool_stream_thread_key(void) {
  static _Atomic uint64_t threads;
  static _Thread_local uint64_t key;
  if (!key) key = ++threads * 2 + 1;
  return key;
}

CUresult unipool_stream_capturing(unipool_stream stream, unipool_capturing *capturing) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  CUresult result = unipool_cuda.is_capturing(stream, &status);
  *capturing = UNIPOOL_UNUSABLE;
  if (result) return result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT ? CUDA_SUCCESS : result;
  if (status == CU_STREAM_CAPTURE_STATUS_NONE) *capturing = UNIPOOL_NOT_CAPTURING;
  if (status == CU_STREAM_CAPTURE_STATUS_ACTIVE) *capturing = UNIPOOL_CAPTURING;
  return CUDA_SUCCESS;
}

static unipool_status find_context(unipool_device *device, unipool_stream stream,
                                   unipool_context **context) {
  bool is_default = unipool_stream_is_default(stream);
  CUcontext handle = NULL;
  int ordinal = device->ordinal;
  CUresult result = is_default ? unipool_cuda.context_current(&handle)
                               : unipool_cuda.stream_context(stream, &handle);
  /* The driver refuses this for a stream whose capture is broken, where no work can be queued. */
  if (result == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
    result = unipool_cuda.context_current(&handle);
  if (!result && handle) result = unipool_device_of(handle, &ordinal);
  /* A thread may still have a destroyed context current. */
  if (is_default && (result == CUDA_ERROR_CONTEXT_IS_DESTROYED || ordinal != device->ordinal)) {
    *context = &device->primary;
    return UNIPOOL_OK;
  }
  UNIPOOL_TRY(unipool_driver_status(result, "finding a stream's context"));
  if (ordinal != device->ordinal) UNIPOOL_TRY(unipool_device_start(&device, ordinal));
  return unipool_device_context(device, handle ? handle : device->primary.handle, context);
}

unipool_status unipool_stream_examine(unipool_stream_view *view, unipool_device *device,
                                      unipool_stream stream) {
  *view = (unipool_stream_view){.stream = stream, .key = (uintptr_t)stream};
  UNIPOOL_TRY(find_context(device, stream, &view->context));
  if (unipool_stream_is_default(stream)) {
    view->key =
        (uint64_t)view->context->serial << CONTEXT_SHIFT |
        (unipool_stream_is_legacy(stream) ? UNIPOOL_LEGACY_KEY : unipool_stream_thread_key());
  }
  if (unipool_stream_is_legacy(stream)) return UNIPOOL_OK; /* it is never captured */
  unipool_scope scope;
  CUresult result = unipool_scope_enter(&scope, view->context->handle);
  if (!result) {
    result = unipool_stream_capturing(stream, &view->capturing);
    unipool_scope_leave(&scope);
  }
  return unipool_driver_status(result, "examining the stream");
}
