#include "lib/core/uses.h"

#include <stdlib.h>

#include "lib/core/capture.h"
#include "lib/core/fence.h"
#include "lib/core/message.h"
#include "lib/core/streams.h"

static unipool_status enter_context_of(const unipool_use *use, unipool_scope *scope) {
  int ordinal;
  CUcontext context;
  UNIPOOL_TRY(
      unipool_stream_device(use->stream, unipool_device_started(use->device), &ordinal, &context));
  return unipool_driver_status(unipool_scope_enter(scope, context),
                               "making a stream's device current");
}

/* A capturing stream cannot be waited for: the block is tied to its graph, and fenced after that.
 */
static unipool_status guard_capture(unipool_device *device, unipool_block *block,
                                    const unipool_use *use, unipool_capturing capturing,
                                    uint64_t *capture) {
  if (capturing) block->fences |= unipool_device_bit(use->device);
  if (capturing != UNIPOOL_CAPTURING) return UNIPOOL_OK;
  return unipool_capture_pin(device, block, use->stream, unipool_device_started(use->device),
                             capture);
}

/* Puts the drain stream behind each stream, or else marks the block as needing a fence. */
static unipool_status gather(unipool_device *device, unipool_block *block,
                             const unipool_use *uses) {
  for (const unipool_use *use = uses; use; use = use->next) {
    unipool_scope scope;
    UNIPOOL_TRY(enter_context_of(use, &scope));
    uint64_t capture;
    unipool_capturing capturing;
    unipool_status status = unipool_driver_status(unipool_stream_capturing(use->stream, &capturing),
                                                  "examining a stream");
    if (!status) status = guard_capture(device, block, use, capturing, &capture);
    if (!status && !block->fences && unipool_fence_stream(device, use->stream)) {
      block->fences |= unipool_device_bit(use->device);
    }
    unipool_scope_leave(&scope);
    UNIPOOL_TRY(status);
  }
  for (const unipool_use *use = uses; use && block->fences; use = use->next) {
    block->fences |= unipool_device_bit(use->device);
  }
  return UNIPOOL_OK;
}

unipool_status unipool_uses_order(unipool_device *device, unipool_block *block,
                                  unipool_stream stream, unipool_stream *after,
                                  uint64_t *spare_in) {
  unipool_use own = {block->uses, UNIPOOL_PEEK(block->stream), block->stream_device};
  bool own_is_alive = block->lifetime != UNIPOOL_MORTAL;
  if (stream != UNIPOOL_NO_STREAM && unipool_stream_key(stream) == block->stream_key) {
    unipool_view view;
    UNIPOOL_TRY(unipool_driver_status(unipool_stream_inspect(&view, stream, UNIPOOL_MORTAL),
                                      "examining the stream"));
    if (!block->uses && view.capturing) {
      UNIPOOL_TRY(guard_capture(device, block, &own, view.capturing, spare_in));
      if (*spare_in != block->born_in) *spare_in = 0;
      return UNIPOOL_OK;
    }
    own_is_alive |= view.id == block->stream_id;
    if (own_is_alive && !block->uses) {
      *after = stream;
      return UNIPOOL_OK;
    }
    if (own_is_alive) stream = UNIPOOL_NO_STREAM;
  }

  if (!own_is_alive) block->fences |= unipool_device_bit(block->stream_device);
  unipool_use freeing = {own_is_alive ? &own : block->uses, stream, 0};
  *after = device->drain;
  if (stream == UNIPOOL_NO_STREAM) return gather(device, block, freeing.next);
  CUcontext context;
  UNIPOOL_TRY(unipool_stream_device(stream, device, &freeing.device, &context));
  return gather(device, block, &freeing);
}

/* Where a stream cannot be remembered, a fence covers it. */
static void remember(unipool_block *block, unipool_stream stream, int device, bool stays_alive) {
  uintptr_t key = unipool_stream_key(stream);
  bool is_own = key == block->stream_key && device == block->stream_device;
  if (is_own && (block->lifetime != UNIPOOL_MORTAL || stream == CU_STREAM_PER_THREAD)) return;
  for (const unipool_use *use = block->uses; use; use = use->next) {
    if (unipool_stream_key(use->stream) == key && use->device == device) return;
  }
  stays_alive = key == UNIPOOL_LEGACY_KEY || (stays_alive && stream != CU_STREAM_PER_THREAD);
  unipool_use *use = stays_alive ? malloc(sizeof *use) : NULL;
  if (use) {
    *use = (unipool_use){block->uses, stream, device};
    block->uses = use;
  } else {
    block->fences |= unipool_device_bit(device);
  }
}

static unipool_status record(unipool_block *block, unipool_stream stream, int ordinal,
                             unipool_lifetime lifetime) {
  bool stays_alive = lifetime != UNIPOOL_MORTAL;
  if (ordinal == UNIPOOL_ALL_DEVICES && unipool_stream_is_default(stream)) {
    for (ordinal = 0; ordinal < unipool_cuda.devices; ordinal++) {
      if (unipool_device_started(ordinal)) remember(block, stream, ordinal, stays_alive);
    }
    return UNIPOOL_OK;
  }
  unipool_device *device;
  unipool_scope scope;
  CUcontext context;
  UNIPOOL_TRY(unipool_device_enter(&device, ordinal < 0 ? block->device : ordinal, &scope));
  unipool_status status = unipool_stream_device(stream, device, &ordinal, &context);
  unipool_scope_leave(&scope);
  UNIPOOL_TRY(status);

  /* By the time of the free, the capture may be over and its graph alive. */
  unipool_use use = {NULL, stream, ordinal};
  unipool_capturing capturing;
  uint64_t capture;
  UNIPOOL_TRY(enter_context_of(&use, &scope));
  status =
      unipool_driver_status(unipool_stream_capturing(stream, &capturing), "examining the stream");
  if (!status) {
    status = guard_capture(unipool_device_started(block->device), block, &use, capturing, &capture);
  }
  unipool_scope_leave(&scope);
  if (status) return status;
  /* A use on a second stream rules out reuse within the capture that allocated it. */
  if (unipool_stream_key(stream) != block->stream_key) block->born_in = 0;
  remember(block, stream, ordinal, stays_alive);
  return UNIPOOL_OK;
}

static unipool_status record_claimed(void *ptr, unipool_stream stream, const int *device,
                                     unipool_lifetime lifetime) {
  if (!ptr || unipool_forked) return UNIPOOL_OK;
  unipool_block *block = unipool_block_claim(ptr);
  if (!block) return unipool_block_refuse(ptr, "record a stream for");
  unipool_status status = record(block, stream, device ? *device : block->device, lifetime);
  unipool_block_publish(block);
  return status;
}

unipool_status unipool_adapter_record(void *ptr, unipool_stream stream, int device,
                                      unipool_lifetime lifetime) {
  return record_claimed(ptr, stream, &device, lifetime);
}

unipool_status unipool_record_stream(void *ptr, unipool_stream stream) {
  return record_claimed(ptr, stream, NULL, UNIPOOL_MORTAL);
}
