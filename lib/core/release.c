/* The free path. */
#include "lib/core/cache.h"
#include "lib/core/capture.h"
#include "lib/core/fence.h"
#include "lib/core/gauge.h"
#include "lib/core/growth.h"
#include "lib/core/message.h"
#include "lib/core/trace.h"
#include "lib/core/uses.h"

static inline unipool_stream resolve(const unipool_block *block, unipool_stream stream) {
  bool own_is_alive = block->lifetime != UNIPOOL_MORTAL;
  return stream == UNIPOOL_NO_STREAM && own_is_alive ? UNIPOOL_PEEK(block->stream) : stream;
}

/* The stream's id is not asked for here. If the handle has passed to a new stream, the next
 * allocation on it finds that out, and fences everything in the lane. */
static inline bool try_cache(unipool_block *block, unipool_stream stream) {
  unipool_device *device = unipool_device_started(block->device);
  if (block->uses || block->fences || block->bin == UNIPOOL_BINS ||
      UNIPOOL_PEEK(device->watched_frees) || unipool_stream_key(stream) != block->stream_key ||
      !unipool_stream_is_plain(device, stream, (unipool_lifetime)block->lifetime)) {
    return false;
  }
  unipool_lane *lane = block->lane;
  unipool_lane_lock(lane);
  bool cached = unipool_cache_put(lane, block);
  if (cached) {
    unipool_gauge_remove(block);
    unipool_block_mark_free(block);
  }
  unipool_lane_unlock(lane);
  return cached;
}

static unipool_status release_in_scope(unipool_device *device, unipool_block *block,
                                       unipool_stream stream) {
  unipool_stream after = UNIPOOL_NO_STREAM;
  uint64_t spare_in = 0;
  UNIPOOL_TRY(unipool_uses_order(device, block, stream, &after, &spare_in));

  if (unipool_trace_is_on()) unipool_trace_block("free", block, stream);
  unipool_block_forget_uses(block);
  unipool_lane_lock(block->lane);
  unipool_gauge_remove(block);
  unipool_lane_unlock(block->lane);
  unipool_block_mark_free(block);

  if (block->fences) {
    if (!unipool_capture_hold(device, block, spare_in)) {
      unipool_fence_release(device, block, UNIPOOL_NO_STREAM);
    }
  } else {
    unipool_fence_poison(block, after);
    if (after == device->drain) {
      unipool_fence_release(device, block, after);
    } else {
      unipool_cache_offer(device, block, after);
    }
    unipool_growth_note_free(device, after);
  }
  unipool_capture_reap(device);
  unipool_fence_if_due(device);
  return UNIPOOL_OK;
}

__attribute__((noinline)) static unipool_status release(unipool_block *block,
                                                        unipool_stream stream) {
  unipool_device *device;
  unipool_scope scope;
  unipool_status status = unipool_device_enter(&device, block->device, &scope);
  if (!status) {
    status = release_in_scope(device, block, stream);
    unipool_scope_leave(&scope);
  }
  if (status) unipool_block_publish(block);
  /* The driver has shut down, and the memory goes with the process. */
  return status == UNIPOOL_UNAVAILABLE ? UNIPOOL_OK : status;
}

static inline unipool_status free_block(void *ptr, unipool_stream stream,
                                        unipool_block_info *freed) {
  /* In a forked child the memory is the parent's, and a lock may have been held at the fork. */
  if (!ptr || UNIPOOL_PEEK(unipool_forked)) return UNIPOOL_OK;
  unipool_block *block = unipool_block_claim(ptr);
  if (!block) return unipool_block_refuse(ptr, "free");
  if (freed) *freed = unipool_block_describe(block);
  stream = resolve(block, stream);
  return try_cache(block, stream) ? UNIPOOL_OK : release(block, stream);
}

unipool_status unipool_free(void *ptr, unipool_stream stream) {
  return free_block(ptr, stream, NULL);
}

unipool_status unipool_adapter_free(void *ptr, unipool_stream stream, unipool_block_info *freed) {
  return free_block(ptr, stream, freed);
}

bool unipool_adapter_try_free(void *ptr, unipool_stream stream) {
  unipool_block *block = UNIPOOL_PEEK(unipool_forked) ? NULL : unipool_block_claim(ptr);
  if (!block) return false;
  if (try_cache(block, resolve(block, stream))) return true;
  unipool_block_publish(block);
  return false;
}
