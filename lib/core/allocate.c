/* The allocation path. */
#include "lib/core/cache.h"
#include "lib/core/capture.h"
#include "lib/core/fence.h"
#include "lib/core/gauge.h"
#include "lib/core/message.h"
#include "lib/core/owners.h"
#include "lib/core/recovery.h"
#include "lib/core/stats.h"
#include "lib/core/trace.h"

/* Larger than any address space, and small enough to round up. */
#define LARGEST_REQUEST ((size_t)1 << 60)

/* Enters with the lane locked, and leaves with it unlocked. */
static inline void *hand_out(unipool_device *device, unipool_lane *lane, unipool_block *block,
                             const unipool_request *request, unipool_lifetime lifetime) {
  bool unsettled = unipool_gauge_add(lane, request->owner, request->size);
  unipool_lane_unlock(lane);
  if (unsettled) unipool_gauge_settle(device, lane, request->owner);
  UNIPOOL_POKE(block->requested, request->size);
  UNIPOOL_POKE(block->owner, (uint8_t)request->owner);
  UNIPOOL_POKE(block->stream, request->stream);
  block->lifetime = (uint8_t)lifetime;
  if (unipool_trace_is_on()) unipool_trace_block("allocate", block, request->stream);
  return unipool_block_publish(block);
}

static inline void *try_alloc(const unipool_request *request) {
  unipool_device *device = unipool_device_started(request->device);
  unipool_stream stream = request->stream;
  if (!device || UNIPOOL_PEEK(unipool_forked) || request->size - 1 >= LARGEST_REQUEST ||
      stream == UNIPOOL_NO_STREAM || !unipool_stream_is_plain(device, stream, request->lifetime) ||
      !unipool_gauge_allows(device, request->owner, request->size)) {
    return NULL;
  }
  uintptr_t key = unipool_stream_key(stream);
  unipool_lifetime lifetime = key == UNIPOOL_LEGACY_KEY        ? UNIPOOL_KEPT
                              : stream == CU_STREAM_PER_THREAD ? UNIPOOL_MORTAL
                                                               : request->lifetime;
  unsigned long long id = 0;
  if (lifetime != UNIPOOL_KEPT && stream != CU_STREAM_PER_THREAD &&
      (!unipool_cuda.stream_id || unipool_cuda.stream_id(stream, &id))) {
    return NULL;
  }
  unipool_lane *lane = unipool_lane_find(device, key);
  if (!lane) return NULL;

  unipool_lane_lock(lane);
  bool same = lane->key == key && (lifetime == UNIPOOL_KEPT ? lane->kept : lane->id == id);
  unipool_block *block = same ? unipool_cache_take(lane, request->size) : NULL;
  if (block) return hand_out(device, lane, block, request, lifetime);
  unipool_lane_unlock(lane);
  return NULL;
}

static unipool_status obtain(unipool_device *device, unipool_block **obtained, size_t size,
                             const unipool_view *view, const unipool_binding *own) {
  size_t rounded;
  int bin = unipool_cache_bin(size, &rounded);
  bool cacheable = own->caches && unipool_cache_admits(device, rounded);
  /* Exact sizes let users' own checkers see an overrun when the cache is off. */
  UNIPOOL_TRY(unipool_recovery_obtain(device, obtained, cacheable ? rounded : size, own));
  unipool_block *block = *obtained;
  block->bin = cacheable && block->kind != UNIPOOL_FROM_HOST ? (uint8_t)bin : UNIPOOL_BINS;
  block->lane = own->lane;
  block->epoch = own->epoch;
  block->stream_key = view->key;
  block->stream_id = view->id;
  block->stream_device = own->stream_device;
  return UNIPOOL_OK;
}

/* The block belongs to no stream's lane, so it is counted in the first. */
static unipool_status obtain_for_every_stream(unipool_device *device, unipool_block **block,
                                              size_t size, const unipool_view *view) {
  unipool_binding unbound = {device->lanes, 0, UNIPOOL_NO_STREAM, (uint8_t)device->ordinal, false};
  UNIPOOL_TRY(obtain(device, block, size, view, &unbound));
  (*block)->fences = unipool_device_bit(device->ordinal);
  return UNIPOOL_OK;
}

static unipool_status obtain_for_graph(unipool_device *device, unipool_block **block, size_t size,
                                       const unipool_view *view) {
  *block = unipool_capture_reuse(device, view->stream, size);
  if (*block) return UNIPOOL_OK;
  /* Made known first, so that recovery below does not fence across this very capture. */
  UNIPOOL_TRY(unipool_capture_follow(device, view->stream));
  UNIPOOL_TRY(obtain_for_every_stream(device, block, size, view));
  uint64_t capture;
  unipool_status status = unipool_capture_pin(device, *block, view->stream, device, &capture);
  if (status) {
    unipool_fence_release(device, *block, device->ready);
  } else {
    (*block)->born_in = capture;
  }
  return status;
}

static unipool_status allocate_in_scope(unipool_device *device, void **ptr,
                                        const unipool_request *request) {
  if (request->size > LARGEST_REQUEST ||
      !unipool_gauge_allows(device, request->owner, request->size)) {
    return UNIPOOL_OUT_OF_MEMORY;
  }
  unipool_view view = {.lifetime = UNIPOOL_MORTAL, .capturing = UNIPOOL_BARRED};
  if (request->stream != UNIPOOL_NO_STREAM) {
    UNIPOOL_TRY(unipool_driver_status(
        unipool_stream_inspect(&view, request->stream, request->lifetime), "examining the stream"));
  }
  unipool_capture_reap(device);

  unipool_block *block = NULL;
  if (view.capturing == UNIPOOL_CAPTURING) {
    UNIPOOL_TRY(obtain_for_graph(device, &block, request->size, &view));
  } else if (view.capturing == UNIPOOL_BARRED) {
    UNIPOOL_TRY(obtain_for_every_stream(device, &block, request->size, &view));
  } else {
    unipool_binding own;
    UNIPOOL_TRY(unipool_lane_bind(device, &view, &own));
    unipool_lane_lock(own.lane);
    if (own.lane->epoch == own.epoch) block = unipool_cache_take(own.lane, request->size);
    if (block) {
      *ptr = hand_out(device, own.lane, block, request, view.lifetime);
      return UNIPOOL_OK;
    }
    unipool_lane_unlock(own.lane);
    unipool_fence_if_due(device);
    UNIPOOL_TRY(obtain(device, &block, request->size, &view, &own));
  }
  /* An outsider may have just freed this memory, and must not seem to hold it still. */
  if (unipool_trace_is_on()) unipool_trace_sample(device);
  unipool_lane_lock(block->lane);
  UNIPOOL_BUMP(block->lane->misses, 1);
  *ptr = hand_out(device, block->lane, block, request, view.lifetime);
  return UNIPOOL_OK;
}

__attribute__((noinline)) static unipool_status allocate(void **ptr,
                                                         const unipool_request *request) {
  if (!request->size) return unipool_device_check(request->device);
  unipool_device *device;
  unipool_scope scope;
  UNIPOOL_TRY(unipool_device_enter(&device, request->device, &scope));
  unipool_status status = allocate_in_scope(device, ptr, request);
  if (status == UNIPOOL_OUT_OF_MEMORY) {
    device->failures++;
    unipool_stats_explain_shortage(device, request);
    if (unipool_trace_is_on()) unipool_trace_failure(request);
  }
  unipool_scope_leave(&scope);
  return status;
}

static inline unipool_status alloc(void **ptr, const unipool_request *request) {
  if (!ptr) return unipool_fail(UNIPOOL_INVALID_ARGUMENT, "the place for the pointer is NULL");
  *ptr = try_alloc(request);
  return *ptr ? UNIPOOL_OK : allocate(ptr, request);
}

void *unipool_adapter_try_alloc(const unipool_request *request) { return try_alloc(request); }

unipool_status unipool_adapter_alloc(void **ptr, const unipool_request *request) {
  return alloc(ptr, request);
}

unipool_status unipool_alloc(void **ptr, size_t size, int device, unipool_stream stream) {
  return alloc(ptr, &(unipool_request){size, device, stream, UNIPOOL_MORTAL, 0});
}

unipool_status unipool_alloc_as(void **ptr, size_t size, int device, unipool_stream stream,
                                unipool_owner owner) {
  if (ptr) *ptr = NULL;
  UNIPOOL_TRY(unipool_owner_check(owner));
  return alloc(ptr, &(unipool_request){size, device, stream, UNIPOOL_MORTAL, owner});
}
