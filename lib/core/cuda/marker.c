#include "lib/core/cuda/marker.h"

#include <stdlib.h>
#include <string.h>

#include "lib/core/support/clock.h"

/* A context has a million texture numbers. */
enum { HIGHEST_NUMBER = 1 << 21 };

/* A number comes back from an idle device two markers later. */
enum { MARKERS_IN_A_POLL = 3 };

_Atomic uint64_t unipool_latest_stamp;

/* What tests have shown of the driver, and so of every context. */
static atomic_bool seen_to_wait;
static atomic_bool seen_to_pass;

uint64_t unipool_stamp_advance(void) {
  uint64_t now = unipool_now();
  uint64_t latest = unipool_latest_stamp;
  while (
      !atomic_compare_exchange_weak(&unipool_latest_stamp, &latest, unipool_max(latest + 1, now))) {
  }
  return unipool_max(latest + 1, now);
}

static CUresult make_texture(const unipool_context *context, CUtexObject *number) {
  CUDA_RESOURCE_DESC resource;
  CUDA_TEXTURE_DESC texture;
  memset(&resource, 0, sizeof resource);
  memset(&texture, 0, sizeof texture);
  resource.resType = CU_RESOURCE_TYPE_LINEAR;
  resource.res.linear.devPtr = context->anchor;
  resource.res.linear.format = CU_AD_FORMAT_UNSIGNED_INT8;
  resource.res.linear.numChannels = 1;
  resource.res.linear.sizeInBytes = UNIPOOL_ALIGNMENT;
  return unipool_cuda.texture_create(number, &resource, &texture, NULL);
}

static bool has_place_for(unipool_markers *markers, CUtexObject number) {
  if (number < markers->capacity) return true;
  size_t capacity = 2 * number + 64;
  uint64_t *larger =
      number < HIGHEST_NUMBER ? realloc(markers->stamps, capacity * sizeof *larger) : NULL;
  if (!larger) return false;
  memset(larger + markers->capacity, 0, (capacity - markers->capacity) * sizeof *larger);
  markers->stamps = larger;
  markers->capacity = capacity;
  return true;
}

/* Markers are set less often while none passes, so that the program does not run out of texture
 * numbers. */
static bool is_too_soon(const unipool_markers *markers) {
  return markers->outstanding > UNIPOOL_MOST_MARKERS &&
         unipool_now() < markers->latest + markers->outstanding * UNIPOOL_SHORTEST_SLEEP;
}

/* The driver reuses a destroyed texture's number only once all work queued at its destruction has
 * finished. So a reused number shows that its last marker has passed. */
static CUresult set_marker(unipool_context *context) {
  unipool_markers *markers = &context->markers;
  CUtexObject number = 0;
  if (is_too_soon(markers)) return CUDA_SUCCESS;
  CUresult result = make_texture(context, &number);
  if (result) return result;
  markers->latest = unipool_stamp_advance();
  markers->outstanding++;
  if (has_place_for(markers, number)) {
    if (markers->stamps[number] > markers->passed) {
      markers->passed = markers->stamps[number];
      markers->outstanding = 0;
      seen_to_pass = true;
    }
    markers->stamps[number] = markers->latest;
  }
  return unipool_cuda.texture_destroy(number);
}

static CUresult mark(unipool_context *context) {
  if (!seen_to_wait) return CUDA_SUCCESS;
  unipool_lock(&context->markers.lock, UNIPOOL_RANK_MARKERS);
  CUresult result = set_marker(context);
  unipool_unlock(&context->markers.lock, UNIPOOL_RANK_MARKERS);
  return result;
}

static CUresult poll(unipool_context *context) {
  uint64_t stamp = unipool_stamp();
  uint64_t deadline = unipool_now() + UNIPOOL_POLL;
  CUresult result = CUDA_SUCCESS;
  for (int count = 0; seen_to_wait && !result && context->markers.passed <= stamp; count++) {
    if (count >= MARKERS_IN_A_POLL && unipool_now() > deadline) break;
    result = mark(context);
  }
  return result;
}

/* Freeing plain memory synchronizes its context, but skips streams that are being captured. */
static CUresult sync_by_plain_free(void) {
  CUdeviceptr token = 0;
  if (!unipool_cuda.plain_alloc(&token, UNIPOOL_ALIGNMENT)) return unipool_cuda.plain_free(token);
  void *on_host = NULL; /* the device is full */
  CUresult result = unipool_cuda.host_alloc(&on_host, UNIPOOL_ALIGNMENT, CU_MEMHOSTALLOC_DEVICEMAP);
  return result ? result : unipool_cuda.host_free(on_host);
}

static CUresult synchronize(unipool_context *context) {
  uint64_t stamp = unipool_stamp_advance();
  CUresult result = sync_by_plain_free();
  if (!result) unipool_peak_raise(&context->markers.passed, stamp);
  return result;
}

static bool has_died(unipool_context *context) {
  if (context->serial && !context->died && !unipool_context_lives(context)) context->died = true;
  return context->died;
}

static CUresult in_context(unipool_context *context, CUresult (*act)(unipool_context *),
                           uint64_t *passed) {
  if (context->part_of_primary || has_died(context)) return CUDA_SUCCESS;
  unipool_scope scope;
  CUresult result = unipool_scope_enter(&scope, context->handle);
  if (!result) {
    result = act(context);
    unipool_scope_leave(&scope);
  }
  /* Another thread may have destroyed it meanwhile, which ends its work too. */
  if (result && has_died(context)) return CUDA_SUCCESS;
  *passed = unipool_min(*passed, context->markers.passed);
  return result;
}

static CUresult in_each_context(uint64_t devices, CUresult (*act)(unipool_context *),
                                uint64_t *passed) {
  CUresult result = CUDA_SUCCESS;
  *passed = UINT64_MAX;
  for (; devices && !result; devices &= devices - 1) {
    unipool_device *device;
    /* After a reset, the new context may have work and needs a new anchor. */
    result = unipool_device_start(&device, __builtin_ctzll(devices))
                 ? CUDA_ERROR_UNKNOWN
                 : in_context(&device->primary, act, passed);
    for (unipool_context *other = result ? NULL : device->others; other && !result;
         other = other->next)
      result = in_context(other, act, passed);
  }
  if (result) *passed = 0;
  return result;
}

uint64_t unipool_marker_set(uint64_t devices) {
  uint64_t passed;
  in_each_context(devices, mark, &passed);
  return passed;
}

uint64_t unipool_marker_poll(uint64_t devices) {
  uint64_t passed;
  in_each_context(devices, poll, &passed);
  return passed;
}

CUresult unipool_marker_await(uint64_t devices, uint64_t waited, uint64_t *passed) {
  bool usable = seen_to_wait && (seen_to_pass || waited < UNIPOOL_SECOND);
  if (usable && !in_each_context(devices, waited ? mark : poll, passed)) return CUDA_SUCCESS;
  return in_each_context(devices, synchronize, passed);
}

static atomic_bool holding;

/* Blocks a stream. It times out, in case a driver makes texture calls wait for it. */
static void hold(void *unused) {
  (void)unused;
  for (uint64_t start = unipool_now(); holding && unipool_pause(start, start + UNIPOOL_SECOND);) {
  }
}

static bool cycle_texture(const unipool_context *context, CUtexObject *number) {
  return !make_texture(context, number) && !unipool_cuda.texture_destroy(*number);
}

static bool numbers_are_not_reused(const unipool_context *context) {
  CUtexObject numbers[3 * MARKERS_IN_A_POLL];
  for (size_t index = 0; index < sizeof numbers / sizeof *numbers; index++) {
    if (!cycle_texture(context, &numbers[index])) return false;
    for (size_t earlier = 0; earlier < index; earlier++) {
      if (numbers[earlier] == numbers[index]) return false;
    }
  }
  return true;
}

void unipool_marker_test(const unipool_device *device) {
  CUstream stream = NULL;
  /* The first texture sets things up. */
  if (seen_to_wait || !cycle_texture(&device->primary, &(CUtexObject){0}) ||
      unipool_cuda.stream_create(&stream, CU_STREAM_NON_BLOCKING))
    return;
  holding = true;
  seen_to_wait =
      !unipool_cuda.host_function(stream, hold, NULL) && numbers_are_not_reused(&device->primary);
  holding = false;
  /* Until then the device looks busy. The program's own host functions can come first. */
  for (uint64_t start = unipool_now(); unipool_cuda.stream_query(stream) == CUDA_ERROR_NOT_READY &&
                                       unipool_pause(start, start + UNIPOOL_TICK);) {
  }
  unipool_cuda.stream_destroy(stream);
  unipool_marker_poll(unipool_device_bit(device->ordinal));
}
