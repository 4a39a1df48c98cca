#include "lib/core/capture.h"

#include <stdlib.h>

#include "lib/core/fence.h"
#include "lib/core/message.h"
#include "lib/core/streams.h"
#include "lib/core/wait.h"

typedef struct pin {
  struct pin *next;
  unipool_block *block;
} pin;

/* One per capture and device whose blocks it uses. */
typedef struct unipool_capture {
  struct unipool_capture *next;
  unipool_device *device;
  uint64_t id;
  CUevent marker; /* recorded in the capture; NULL once that is known to have ended */
  atomic_bool dead;
  pin *pins;
  unipool_block *spares;
} unipool_capture;

/* Runs on a driver thread, where CUDA calls are forbidden. */
static void note_graph_death(void *argument) {
  unipool_capture *capture = argument;
  unipool_device *device = capture->device;
  capture->dead = true;
  device->dead_graphs++;
}

/* 0 if there is no capture: another thread may have ended it since the stream was last asked. */
static uint64_t id_of(CUstreamCaptureStatus status, cuuint64_t driver_id) {
  return status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? driver_id + 1 : 0;
}

/* On 11.2 nothing reports a graph's death, so its blocks are held for good. */
static CUresult watch_graph(unipool_capture *capture, unipool_stream stream, uint64_t id) {
  if (!unipool_cuda.object_create) return CUDA_SUCCESS;
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t driver_id = 0;
  CUgraph graph = NULL;
  CUuserObject object = NULL;
  CUresult result = unipool_cuda.capture_graph(stream, &status, &driver_id, &graph, NULL, NULL);
  bool goes_on = !result && id_of(status, driver_id) == id;
  if (goes_on) {
    result = unipool_cuda.object_create(&object, capture, note_graph_death, 1,
                                        CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  }
  if (result || !goes_on) {
    note_graph_death(capture);
    return result;
  }
  result = unipool_cuda.graph_retain(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
  if (result) unipool_cuda.object_release(object, 1);
  return result;
}

static unipool_capture *find(const unipool_device *device, uint64_t id) {
  unipool_capture *capture = device->captures;
  while (capture && capture->id != id) capture = capture->next;
  return capture;
}

static CUresult identify(unipool_stream stream, uint64_t *id) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t driver_id = 0;
  CUresult result = unipool_cuda.capture_id(stream, &status, &driver_id);
  *id = id_of(status, driver_id);
  return result;
}

static unipool_status find_or_add(unipool_device *device, unipool_stream stream, uint64_t id,
                                  unipool_capture **found) {
  *found = find(device, id);
  if (*found) return UNIPOOL_OK;
  unipool_capture *capture = calloc(1, sizeof *capture);
  if (!capture) return unipool_fail_host_memory();
  capture->device = device;
  capture->next = device->captures;
  device->captures = *found = capture;

  CUresult result = unipool_cuda.event_create(&capture->marker, 0);
  if (!result) result = unipool_cuda.event_record(capture->marker, stream);
  if (result) {
    note_graph_death(capture);
  } else {
    result = watch_graph(capture, stream, id);
  }
  /* A record that failed keeps id 0, so that it is never found, and is reaped as dead. */
  if (!result) capture->id = id;
  return unipool_driver_status(result, "following a stream capture");
}

unipool_status unipool_capture_follow(unipool_device *device, unipool_stream stream) {
  uint64_t id;
  UNIPOOL_TRY(unipool_driver_status(identify(stream, &id), "identifying a stream capture"));
  if (!id) return UNIPOOL_OK;
  unipool_capture *capture;
  pthread_mutex_lock(&device->capture_lock);
  unipool_status status = find_or_add(device, stream, id, &capture);
  pthread_mutex_unlock(&device->capture_lock);
  return status;
}

static unipool_status pin_block(unipool_device *device, unipool_block *block, unipool_stream stream,
                                unipool_device *runner, uint64_t *id) {
  UNIPOOL_TRY(unipool_driver_status(identify(stream, id), "identifying a stream capture"));
  block->fences |= unipool_device_bit(runner->ordinal);
  if (!*id || block->born_in == *id) return UNIPOOL_OK;
  if (runner != device) UNIPOOL_TRY(unipool_capture_follow(runner, stream));
  pin *added = malloc(sizeof *added);
  if (!added) return unipool_fail_host_memory();

  unipool_capture *capture;
  pthread_mutex_lock(&device->capture_lock);
  unipool_status status = find_or_add(device, stream, *id, &capture);
  if (!status) {
    *added = (pin){capture->pins, block};
    capture->pins = added;
    block->pins++;
  }
  pthread_mutex_unlock(&device->capture_lock);
  if (status) free(added);
  return status;
}

unipool_status unipool_capture_pin(unipool_device *device, unipool_block *block,
                                   unipool_stream stream, unipool_device *runner, uint64_t *id) {
  runner->near_captures++;
  unipool_status status = pin_block(device, block, stream, runner, id);
  runner->near_captures--;
  return status;
}

unipool_block *unipool_capture_reuse(unipool_device *device, unipool_stream stream, size_t size) {
  uint64_t id;
  if (identify(stream, &id)) return NULL;
  uintptr_t key = unipool_stream_key(stream);
  unipool_block *block = NULL;
  pthread_mutex_lock(&device->capture_lock);
  unipool_capture *capture = find(device, id);
  if (capture) {
    unipool_block **at = &capture->spares;
    while (*at && ((*at)->stream_key != key || (*at)->size < size || (*at)->size / 2 > size)) {
      at = &(*at)->next;
    }
    block = *at;
    if (block) {
      *at = block->next;
      block->released = false;
      device->pinned -= block->size;
    }
  }
  pthread_mutex_unlock(&device->capture_lock);
  return block;
}

bool unipool_capture_hold(unipool_device *device, unipool_block *block, uint64_t spare_in) {
  pthread_mutex_lock(&device->capture_lock);
  bool held = block->pins > 0;
  if (held) {
    block->released = true;
    device->pinned += block->size;
    unipool_capture *capture = spare_in && block->pins == 1 ? find(device, spare_in) : NULL;
    if (capture) {
      block->next = capture->spares;
      capture->spares = block;
    }
  }
  pthread_mutex_unlock(&device->capture_lock);
  return held;
}

static void dissolve(unipool_device *device, unipool_capture *capture) {
  for (pin *each = capture->pins, *next; each; each = next) {
    next = each->next;
    if (--each->block->pins == 0 && each->block->released) {
      device->pinned -= each->block->size;
      unipool_fence_release(device, each->block, UNIPOOL_NO_STREAM);
    }
    free(each);
  }
  if (capture->marker) unipool_cuda.event_destroy(capture->marker);
  free(capture);
}

void unipool_capture_reap(unipool_device *device) {
  if (!UNIPOOL_PEEK(device->dead_graphs) || !atomic_exchange(&device->dead_graphs, 0)) return;
  pthread_mutex_lock(&device->capture_lock);
  for (unipool_capture **at = &device->captures; *at;) {
    unipool_capture *capture = *at;
    if (capture->dead) {
      *at = capture->next;
      dissolve(device, capture);
    } else {
      at = &capture->next;
    }
  }
  pthread_mutex_unlock(&device->capture_lock);
}

/* Timing is the one question about a captured event that does not break the capture. */
static bool is_open(unipool_capture *capture) {
  float elapsed;
  if (!capture->marker) return false;
  CUresult result = unipool_cuda.event_elapsed(&elapsed, capture->marker, capture->marker);
  if (result == CUDA_ERROR_CAPTURED_EVENT) return true;
  unipool_cuda.event_destroy(capture->marker);
  capture->marker = NULL;
  return false;
}

bool unipool_capture_under_way(unipool_device *device) {
  unipool_capturing legacy;
  unipool_stream_capturing(NULL, &legacy);
  bool open = legacy || device->announced;
  pthread_mutex_lock(&device->capture_lock);
  for (unipool_capture *each = device->captures; each && !open; each = each->next) {
    open = is_open(each);
  }
  pthread_mutex_unlock(&device->capture_lock);
  return open;
}

void unipool_captures_forget_events(unipool_device *device) {
  pthread_mutex_lock(&device->capture_lock);
  for (unipool_capture *each = device->captures; each; each = each->next) each->marker = NULL;
  pthread_mutex_unlock(&device->capture_lock);
}

void unipool_adapter_announce_capture(int ordinal, int change) {
  unipool_device *device;
  if (unipool_device_start(&device, ordinal)) return;
  device->announced += change;
  /* A fence in flight would break the new capture, and a pin would touch the ended one's graph. */
  uint64_t deadline = unipool_deadline(UINT64_MAX);
  unsigned round = 0;
  while (device->near_captures && unipool_wait_pause(deadline, &round)) {
  }
}
