/* Tells streams apart, and finds each one's lane. See "Streams" in docs/design.md. */
#ifndef UNIPOOL_CORE_STREAMS_H_
#define UNIPOOL_CORE_STREAMS_H_

#include "lib/core/device.h"

enum { UNIPOOL_LEGACY_KEY = 1 };

typedef enum unipool_capturing {
  UNIPOOL_NOT_CAPTURING,
  UNIPOOL_CAPTURING,
  UNIPOOL_BARRED /* a broken capture, or the legacy stream while a blocking stream captures */
} unipool_capturing;

/* What is known of a stream during one call. */
typedef struct unipool_view {
  unipool_stream stream;
  uintptr_t key;
  uint64_t id; /* 0 if unknown or unneeded */
  unipool_lifetime lifetime;
  unipool_capturing capturing;
} unipool_view;

uintptr_t unipool_stream_thread_key(void);

/* The handle, except that each thread's own default stream gets a key that is never used again. */
static inline uintptr_t unipool_stream_key(unipool_stream stream) {
  if (stream == CU_STREAM_PER_THREAD) return unipool_stream_thread_key();
  return stream ? (uintptr_t)stream : UNIPOOL_LEGACY_KEY;
}

static inline bool unipool_stream_is_default(unipool_stream stream) {
  return (uintptr_t)stream <= (uintptr_t)CU_STREAM_PER_THREAD;
}

/* Whether the cache may serve the stream without a scope. It errs towards false. */
static inline bool unipool_stream_is_plain(const unipool_device *device, unipool_stream stream,
                                           unipool_lifetime lifetime) {
  if ((uintptr_t)stream <= UNIPOOL_LEGACY_KEY) return true;
  if (stream == CU_STREAM_PER_THREAD) {
    CUcontext current;
    if (unipool_cuda.context_current(&current) || current != device->context) return false;
  } else if (lifetime == UNIPOOL_KEPT && !UNIPOOL_PEEK(device->announced)) {
    return true;
  }
  CUstreamCaptureStatus status;
  return !unipool_cuda.is_capturing(stream, &status) && status == CU_STREAM_CAPTURE_STATUS_NONE;
}

/* These need the stream's context to be current if it is a default stream. */
CUresult unipool_stream_capturing(unipool_stream stream, unipool_capturing *capturing);
CUresult unipool_stream_inspect(unipool_view *view, unipool_stream stream,
                                unipool_lifetime lifetime);

/* The device that runs `stream`, which is started if need be. `near` is the likely answer, and the
 * one for a default stream. */
unipool_status unipool_stream_device(unipool_stream stream, const unipool_device *near,
                                     int *ordinal, CUcontext *context);

unipool_lane *unipool_lane_search(unipool_device *device, uintptr_t key, _Atomic uint8_t *hint);

/* Takes no lock, so the caller checks the lane's key once it has locked it. */
static inline unipool_lane *unipool_lane_find(unipool_device *device, uintptr_t key) {
  _Atomic uint8_t *hint = &device->lane_hints[unipool_hash(key, UNIPOOL_HINT_BITS)];
  uint8_t index = UNIPOOL_PEEK(*hint);
  if (UNIPOOL_PEEK(device->lane_keys[index]) == key) return &device->lanes[index];
  return unipool_lane_search(device, key, hint);
}

/* A lane, as it was while it belonged to the stream that the caller has in hand. */
typedef struct unipool_binding {
  unipool_lane *lane;
  uint64_t epoch;
  unipool_stream stream;
  uint8_t stream_device;
  bool caches;
} unipool_binding;

/* Gives the stream a lane, taking one from a dead or quiet stream if need be. */
unipool_status unipool_lane_bind(unipool_device *device, const unipool_view *view,
                                 unipool_binding *binding);

void unipool_lanes_init(unipool_device *device);
void unipool_lanes_forget_streams(unipool_device *device);

#endif /* UNIPOOL_CORE_STREAMS_H_ */
