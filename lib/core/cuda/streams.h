/* Tells streams apart, by asking the driver. See "Streams" in docs/design.md. */
#ifndef UNIPOOL_CORE_CUDA_STREAMS_H_
#define UNIPOOL_CORE_CUDA_STREAMS_H_

#include "lib/core/cuda/device.h"

enum { UNIPOOL_LEGACY_KEY = 1 };

typedef enum unipool_capturing {
  UNIPOOL_NOT_CAPTURING,
  UNIPOOL_CAPTURING,
  UNIPOOL_UNUSABLE /* a broken capture, or the legacy stream while a blocking stream captures */
} unipool_capturing;

/* What is known of a stream during one call. */
typedef struct unipool_stream_view {
  unipool_stream stream;
  unipool_context *context;
  uint64_t key; /* under 2^52; tells apart the default streams of threads and contexts */
  unipool_capturing capturing;
} unipool_stream_view;

static inline bool unipool_stream_is_default(unipool_stream stream) {
  return (uintptr_t)stream <= (uintptr_t)CU_STREAM_PER_THREAD;
}

static inline bool unipool_stream_is_legacy(unipool_stream stream) {
  return (uintptr_t)stream <= (uintptr_t)CU_STREAM_LEGACY;
}

uint64_t unipool_stream_thread_key(void);

/* The stream's key, or 0 if it is being captured, is another context's default, or is in doubt. */
static inline uint64_t unipool_stream_fast_key(const unipool_device *device,
                                               unipool_stream stream) {
  uint64_t key = (uintptr_t)stream;
  if (unipool_stream_is_default(stream)) {
    CUcontext current;
    if (unipool_cuda.context_current(&current)) return 0;
    if (unipool_stream_is_legacy(stream))
      return !current || current == device->primary.handle ? UNIPOOL_LEGACY_KEY : 0;
    if (current != device->primary.handle) return 0;
    key = unipool_stream_thread_key();
  }
  CUstreamCaptureStatus status;
  return !unipool_cuda.is_capturing(stream, &status) && status == CU_STREAM_CAPTURE_STATUS_NONE
             ? key
             : 0;
}

/* Call it outside any scope. A default stream is the current context's if that is on `device`, and
 * otherwise the one of its primary context. The stream's own device is started if need be. */
unipool_status unipool_stream_examine(unipool_stream_view *view, unipool_device *device,
                                      unipool_stream stream);

/* A default stream's context must be current. */
CUresult unipool_stream_capturing(unipool_stream stream, unipool_capturing *capturing);

#endif /* UNIPOOL_CORE_CUDA_STREAMS_H_ */
