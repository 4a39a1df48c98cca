#include "lib/core/cuda/device.h"

#include <stdlib.h>

#include "lib/core/support/message.h"

static unipool_device devices[UNIPOOL_MAX_DEVICES];
static atomic_bool started[UNIPOOL_MAX_DEVICES];
static pthread_mutex_t start_lock = PTHREAD_MUTEX_INITIALIZER;

unipool_status unipool_device_check(int ordinal) {
  UNIPOOL_TRY(unipool_driver_start());
  if (ordinal >= 0 && ordinal < unipool_cuda.devices) return UNIPOOL_OK;
  return unipool_fail(UNIPOOL_INVALID_DEVICE, "there is no device %d: this process sees %d",
                      ordinal, unipool_cuda.devices);
}

uint64_t unipool_devices_in_use(void) {
  uint64_t bits = 0;
  for (int ordinal = 0; ordinal < UNIPOOL_MAX_DEVICES; ordinal++)
    bits |= started[ordinal] ? unipool_device_bit(ordinal) : 0;
  return bits;
}

static CUresult describe(unipool_device *device, int ordinal) {
  size_t total = 0;
  int integrated = 0;
  CUresult result = unipool_cuda.device_total(&total, ordinal);
  if (!result)
    result = unipool_cuda.device_attribute(&integrated, CU_DEVICE_ATTRIBUTE_INTEGRATED, ordinal);
  if (!result && !device->primary.handle)
    result = unipool_cuda.context_retain(&device->primary.handle, ordinal);
  pthread_mutex_init(&device->primary.markers.lock, NULL);
  device->ordinal = device->primary.device = ordinal;
  device->total = total;
  device->integrated = integrated;
  return result;
}

/* A reset leaves the context's handle and pool memory, and destroys the rest. */
static CUresult forget_what_was_reset(unipool_device *device) {
  CUcontext handle;
  device->own_stream = NULL;
  for (int index = 0; index < UNIPOOL_PRIVATE_STREAMS; index++)
    device->private_streams[index] = NULL;
  device->primary.anchor = 0;
  return unipool_cuda.context_retain(&handle, device->ordinal);
}

static CUresult add_stream(_Atomic(CUstream) *place) {
  CUstream stream = *place;
  CUresult result =
      stream ? CUDA_SUCCESS : unipool_cuda.stream_create(&stream, CU_STREAM_NON_BLOCKING);
  if (!result) *place = stream;
  return result;
}

/* Creates what lives and dies with the context. Later on, a new stream can wait for busy ones. */
static CUresult create_streams_and_anchor(unipool_device *device) {
  unipool_scope scope;
  CUresult result = unipool_scope_enter(&scope, device->primary.handle);
  if (result) return result;
  result = add_stream(&device->own_stream);
  for (int index = 0; index < UNIPOOL_PRIVATE_STREAMS && !result; index++)
    result = add_stream(&device->private_streams[index]);
  if (!result) result = unipool_context_anchor(&device->primary);
  unipool_scope_leave(&scope);
  return result;
}

static bool is_ready(int ordinal) {
  const unipool_context *primary = &devices[ordinal].primary;
  return started[ordinal] && unipool_context_unchanged(primary, primary->id);
}

unipool_status unipool_device_start(unipool_device **device, int ordinal) {
  UNIPOOL_TRY(unipool_device_check(ordinal));
  *device = &devices[ordinal];
  if (is_ready(ordinal)) return UNIPOOL_OK;
  CUresult result = CUDA_SUCCESS;
  unipool_lock(&start_lock, UNIPOOL_RANK_DEVICE_START);
  if (!is_ready(ordinal)) {
    result = started[ordinal] ? forget_what_was_reset(*device) : describe(*device, ordinal);
    if (!result) result = create_streams_and_anchor(*device);
    if (!result) started[ordinal] = true;
  }
  unipool_unlock(&start_lock, UNIPOOL_RANK_DEVICE_START);
  return unipool_driver_status(result, "starting the device");
}

unipool_status unipool_device_enter(int ordinal, unipool_scope *scope) {
  unipool_device *device;
  UNIPOOL_TRY(unipool_device_start(&device, ordinal));
  return unipool_driver_status(unipool_scope_enter(scope, device->primary.handle),
                               "making the device current");
}

bool unipool_device_has_one_context(const unipool_device *device) {
  const unipool_context *other = device->others;
  while (other && (other->part_of_primary || other->died)) other = other->next;
  return !other;
}

CUresult unipool_device_of(CUcontext handle, int *ordinal) {
  for (*ordinal = 0; *ordinal < unipool_cuda.devices; ++*ordinal) {
    if (started[*ordinal] && devices[*ordinal].primary.handle == handle) return CUDA_SUCCESS;
  }
  unipool_scope scope;
  CUresult result = unipool_scope_enter(&scope, handle);
  if (result) return result;
  result = unipool_cuda.context_device(ordinal);
  unipool_scope_leave(&scope);
  return result;
}

static unipool_context *find_other(const unipool_device *device, CUcontext handle, uint64_t id) {
  unipool_context *each = device->others;
  /* With no id to go by, only the anchor tells a new context from a dead one with its handle. */
  while (each &&
         (each->handle != handle || each->id != id || !(id || unipool_context_lives(each)))) {
    each = each->next;
  }
  return each;
}

static unipool_status add_other(unipool_device *device, CUcontext handle, unipool_context **added) {
  unipool_context *context = calloc(1, sizeof *context);
  if (!context) return unipool_fail_host_memory();
  pthread_mutex_init(&context->markers.lock, NULL);
  context->handle = handle;
  context->device = device->ordinal;
  CUcontext owner = NULL;
  unipool_scope scope;
  CUresult result = unipool_scope_enter(&scope, handle);
  if (!result) {
    result = unipool_context_anchor(context);
    if (!result)
      result =
          unipool_cuda.pointer_attribute(&owner, CU_POINTER_ATTRIBUTE_CONTEXT, context->anchor);
    unipool_scope_leave(&scope);
  }
  if (result) {
    free(context);
    return unipool_driver_status(result, "examining a context");
  }
  context->part_of_primary = owner == device->primary.handle;
  context->next = device->others;
  context->serial = context->next ? context->next->serial + 1 : 1;
  device->others = *added = context;
  return UNIPOOL_OK;
}

unipool_status unipool_device_context(unipool_device *device, CUcontext handle,
                                      unipool_context **context) {
  *context = &device->primary;
  if (handle == device->primary.handle) return UNIPOOL_OK;
  unsigned long long id = 0;
  if (unipool_cuda.context_id)
    UNIPOOL_TRY(unipool_driver_status(unipool_cuda.context_id(handle, &id), "examining a context"));
  if ((*context = find_other(device, handle, id))) return UNIPOOL_OK;
  unipool_lock(&start_lock, UNIPOOL_RANK_DEVICE_START);
  *context = find_other(device, handle, id);
  unipool_status status = *context ? UNIPOOL_OK : add_other(device, handle, context);
  unipool_unlock(&start_lock, UNIPOOL_RANK_DEVICE_START);
  return status;
}
