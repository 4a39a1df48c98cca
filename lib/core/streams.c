#include "lib/core/streams.h"

#include "lib/core/cache.h"
#include "lib/core/message.h"

uintptr_t unipool_stream_thread_key(void) {
  static _Atomic uintptr_t threads;
  static _Thread_local uintptr_t key;
  if (!key) key = ++threads * 2 + 1; /* odd, so no handle is equal to it */
  return key;
}

CUresult unipool_stream_capturing(unipool_stream stream, unipool_capturing *capturing) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  CUresult result = unipool_cuda.is_capturing(stream, &status);
  *capturing = UNIPOOL_BARRED;
  if (result) return result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT ? CUDA_SUCCESS : result;
  if (status == CU_STREAM_CAPTURE_STATUS_NONE) *capturing = UNIPOOL_NOT_CAPTURING;
  if (status == CU_STREAM_CAPTURE_STATUS_ACTIVE) *capturing = UNIPOOL_CAPTURING;
  return CUDA_SUCCESS;
}

CUresult unipool_stream_inspect(unipool_view *view, unipool_stream stream,
                                unipool_lifetime lifetime) {
  *view = (unipool_view){.stream = stream, .key = unipool_stream_key(stream), .lifetime = lifetime};
  if (view->key == UNIPOOL_LEGACY_KEY) view->lifetime = UNIPOOL_KEPT;
  if (stream == CU_STREAM_PER_THREAD) view->lifetime = UNIPOOL_MORTAL;
  CUresult result = unipool_stream_capturing(stream, &view->capturing);
  /* Asking a capturing stream for its id would break the capture. */
  if (result || view->capturing || unipool_stream_is_default(stream) || !unipool_cuda.stream_id) {
    return result;
  }
  unsigned long long id = 0;
  result = unipool_cuda.stream_id(stream, &id);
  view->id = id;
  return result;
}

unipool_status unipool_stream_device(unipool_stream stream, const unipool_device *near,
                                     int *ordinal, CUcontext *context) {
  *ordinal = near->ordinal;
  *context = near->context;
  if (unipool_stream_is_default(stream)) return UNIPOOL_OK;
  CUresult result = unipool_cuda.stream_context(stream, context);
  if (!result && *context == near->context) return UNIPOOL_OK;
  unipool_scope scope;
  if (!result) result = unipool_scope_enter(&scope, *context);
  if (!result) {
    result = unipool_cuda.context_device(ordinal);
    unipool_scope_leave(&scope);
  }
  UNIPOOL_TRY(unipool_driver_status(result, "finding a stream's device"));
  unipool_device *device;
  return unipool_device_start(&device, *ordinal);
}

unipool_lane *unipool_lane_search(unipool_device *device, uintptr_t key, _Atomic uint8_t *hint) {
  for (int index = 0, count = device->lanes_in_use; index < count; index++) {
    if (UNIPOOL_PEEK(device->lane_keys[index]) != key) continue;
    UNIPOOL_POKE(*hint, (uint8_t)index);
    return &device->lanes[index];
  }
  return NULL;
}

static unipool_binding binding_of(unipool_lane *lane, unipool_stream stream) {
  return (unipool_binding){lane, lane->epoch, stream, lane->stream_device, lane->caches};
}

static bool confirm(unipool_lane *lane, const unipool_view *view, unipool_binding *binding) {
  if (!lane) return false;
  bool kept = view->lifetime == UNIPOOL_KEPT;
  unipool_lane_lock(lane);
  /* With no id to go by, a lane must start afresh to become a kept one. */
  bool same = lane->key == view->key && lane->id == view->id && (lane->kept || !kept || view->id);
  if (same) {
    lane->kept |= kept;
    *binding = binding_of(lane, view->stream);
  }
  unipool_lane_unlock(lane);
  return same;
}

/* An unused lane, or else the next one that has been quiet since the last pass over it. */
static unipool_lane *choose_lane(unipool_device *device) {
  if (device->lanes_in_use < UNIPOOL_LANES) return &device->lanes[device->lanes_in_use++];
  for (int passed = 0;; passed++) {
    device->next_victim = device->next_victim % (UNIPOOL_LANES - 1) + 1;
    unipool_lane *lane = &device->lanes[device->next_victim];
    unipool_lane_lock(lane);
    bool quiet = !lane->active;
    lane->active = false;
    unipool_lane_unlock(lane);
    if (quiet || passed == UNIPOOL_LANES) return lane;
  }
}

unipool_status unipool_lane_bind(unipool_device *device, const unipool_view *view,
                                 unipool_binding *binding) {
  if (confirm(unipool_lane_find(device, view->key), view, binding)) return UNIPOOL_OK;
  int stream_device;
  CUcontext context;
  UNIPOOL_TRY(unipool_stream_device(view->stream, device, &stream_device, &context));

  unipool_eviction evicted = {0};
  pthread_mutex_lock(&device->binding_lock);
  unipool_lane *lane = unipool_lane_find(device, view->key);
  if (!confirm(lane, view, binding)) {
    bool handle_reused = lane != NULL;
    if (!lane) lane = choose_lane(device);
    unipool_lane_lock(lane);
    if (handle_reused) lane->kept = false;
    evicted = unipool_cache_evict(device, lane, NULL);
    lane->key = view->key;
    lane->id = view->id;
    lane->epoch++;
    lane->stream = view->stream;
    lane->stream_device = (uint8_t)stream_device;
    lane->kept = view->lifetime == UNIPOOL_KEPT;
    lane->covered = false;
    lane->active = true;
    lane->caches = context == device->context &&
                   (lane->kept || view->id || view->stream == CU_STREAM_PER_THREAD);
    UNIPOOL_POKE(device->lane_keys[lane - device->lanes], view->key);
    *binding = binding_of(lane, view->stream);
    unipool_lane_unlock(lane);
  }
  pthread_mutex_unlock(&device->binding_lock);
  unipool_cache_give_back(device, evicted);
  return UNIPOOL_OK;
}

void unipool_lanes_init(unipool_device *device) {
  unipool_lane *legacy = &device->lanes[0];
  legacy->key = UNIPOOL_LEGACY_KEY;
  device->lane_keys[0] = UNIPOOL_LEGACY_KEY;
  legacy->kept = legacy->caches = true;
  legacy->epoch = 1;
  legacy->stream_device = (uint8_t)device->ordinal;
  device->lanes_in_use = 1;
}

void unipool_lanes_forget_streams(unipool_device *device) {
  for (int index = 0; index < device->lanes_in_use; index++) {
    unipool_lane *lane = &device->lanes[index];
    unipool_lane_lock(lane);
    lane->kept = index == 0;
    lane->covered = false;
    lane->last_free = NULL;
    unipool_lane_unlock(lane);
  }
}
