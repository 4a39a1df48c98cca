#include "lib/core/device.h"

#include <stdlib.h>
#include <string.h>

#include "lib/core/capture.h"
#include "lib/core/message.h"
#include "lib/core/options.h"
#include "lib/core/policy.h"
#include "lib/core/source.h"
#include "lib/core/streams.h"

_Atomic(unipool_device *) unipool_devices[UNIPOOL_MAX_DEVICES];

static pthread_mutex_t start_lock = PTHREAD_MUTEX_INITIALIZER;

/* A start that fails keeps its state here, so that the next try does not make a second pool. */
static unipool_device *starting[UNIPOOL_MAX_DEVICES];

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

unipool_status unipool_device_check(int ordinal) {
  UNIPOOL_TRY(unipool_driver_start());
  if (ordinal >= 0 && ordinal < unipool_cuda.devices) return UNIPOOL_OK;
  return unipool_fail(UNIPOOL_INVALID_DEVICE, "there is no device %d: this process sees %d",
                      ordinal, unipool_cuda.devices);
}

static CUresult create_stream(_Atomic(CUstream) *field) {
  CUstream stream = *field;
  CUresult result =
      stream ? CUDA_SUCCESS : unipool_cuda.stream_create(&stream, CU_STREAM_NON_BLOCKING);
  if (!result) *field = stream;
  return result;
}

/* Creates what lives and dies with the context. */
static CUresult furnish_context(unipool_device *device) {
  unsigned long long id = 0;
  CUresult result = create_stream(&device->drain);
  if (!result) result = create_stream(&device->ready);
  if (!result && unipool_cuda.context_id) result = unipool_cuda.context_id(device->context, &id);
  if (!result) device->context_id = id;
  return result;
}

static unipool_device *new_device(int ordinal) {
  unipool_device *device = aligned_alloc(_Alignof(unipool_device), sizeof *device);
  if (!device) return NULL;
  memset(device, 0, sizeof *device);
  device->ordinal = ordinal;
  pthread_mutex_init(&device->limit_lock, NULL);
  pthread_mutex_init(&device->binding_lock, NULL);
  pthread_mutex_init(&device->capture_lock, NULL);
  unipool_lanes_init(device);
  return device;
}

static unipool_status start(int ordinal) {
  UNIPOOL_TRY(unipool_adapter_load_options());
  if (!starting[ordinal]) starting[ordinal] = new_device(ordinal);
  unipool_device *device = starting[ordinal];
  if (!device) return unipool_fail_host_memory();

  size_t total = 0;
  unipool_scope scope;
  CUresult result = unipool_cuda.device_total(&total, ordinal);
  if (!result && !device->context) result = unipool_cuda.context_retain(&device->context, ordinal);
  if (!result) result = unipool_scope_enter(&scope, device->context);
  if (result) return unipool_driver_status(result, "starting the device");
  device->total = total;

  unipool_status status = unipool_driver_status(furnish_context(device), "creating streams");
  if (!status) status = unipool_source_open(device);
  if (!status) status = unipool_policy_apply(device);
  if (!status) status = unipool_policy_reserve(device);
  unipool_scope_leave(&scope);
  if (!status) unipool_devices[ordinal] = device;
  return status;
}

unipool_status unipool_device_start(unipool_device **device, int ordinal) {
  UNIPOOL_TRY(unipool_device_check(ordinal));
  *device = unipool_device_started(ordinal);
  if (*device) return UNIPOOL_OK;
  pthread_mutex_lock(&start_lock);
  unipool_status status = unipool_devices[ordinal] ? UNIPOOL_OK : start(ordinal);
  pthread_mutex_unlock(&start_lock);
  *device = unipool_devices[ordinal];
  return status;
}

static bool was_reset(const unipool_device *device) {
  unsigned long long id = 0;
  if (!unipool_cuda.context_id) return false;
  CUresult result = unipool_cuda.context_id(device->context, &id);
  return result ? result == CUDA_ERROR_CONTEXT_IS_DESTROYED : id != device->context_id;
}

/* cudaDeviceReset destroys streams and events, and leaves pool memory and the context's handle. */
static unipool_status recover_from_reset(unipool_device *device) {
  CUresult result = CUDA_SUCCESS;
  pthread_mutex_lock(&start_lock);
  if (was_reset(device)) {
    CUcontext context;
    unipool_scope scope;
    device->drain = NULL;
    device->ready = NULL;
    unipool_lanes_forget_streams(device);
    unipool_captures_forget_events(device);
    result = unipool_cuda.context_retain(&context, device->ordinal);
    if (!result) result = unipool_scope_enter(&scope, device->context);
    if (!result) {
      result = furnish_context(device);
      unipool_scope_leave(&scope);
    }
  }
  pthread_mutex_unlock(&start_lock);
  return unipool_driver_status(result, "restarting the device after a reset");
}

unipool_status unipool_device_enter(unipool_device **device, int ordinal, unipool_scope *scope) {
  UNIPOOL_TRY(unipool_device_start(device, ordinal));
  if (was_reset(*device)) UNIPOOL_TRY(recover_from_reset(*device));
  return unipool_driver_status(unipool_scope_enter(scope, (*device)->context),
                               "making the device current");
}
