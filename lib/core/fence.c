#include "lib/core/fence.h"

#include "lib/core/capture.h"
#include "lib/core/options.h"
#include "lib/core/source.h"
#include "lib/core/streams.h"
#include "lib/core/wait.h"

enum { ORPHANS_PER_FENCE = 1024, POISON = 0xFF /* NaN in every floating-point type */ };

void unipool_fence_poison(const unipool_block *block, unipool_stream stream) {
  if (!unipool_option_value(UNIPOOL_OPTION_POISON) || block->kind == UNIPOOL_FROM_HOST) return;
  unipool_cuda.fill(unipool_block_address(block), POISON, block->size, stream);
}

static void push(unipool_device *device, unipool_block *block) {
  block->next = device->orphans;
  while (!atomic_compare_exchange_weak(&device->orphans, &block->next, block)) {
  }
}

void unipool_fence_release(unipool_device *device, unipool_block *block, unipool_stream stream) {
  bool in_order = stream != UNIPOOL_NO_STREAM && block->kind == UNIPOOL_FROM_POOL;
  if (in_order && !unipool_source_give(device, block, stream)) return;
  block->fences |= unipool_device_bit(device->ordinal) | unipool_device_bit(block->stream_device);
  /* The drain stream may have been waiting for any device, which the block no longer records. */
  for (int ordinal = 0; stream == device->drain && ordinal < unipool_cuda.devices; ordinal++) {
    if (unipool_device_started(ordinal)) block->fences |= unipool_device_bit(ordinal);
  }
  device->orphaned += block->size;
  device->orphan_count++;
  push(device, block);
}

static CUresult drain_after(const unipool_device *device, unipool_stream stream,
                            CUcontext context) {
  CUevent event;
  CUresult result = unipool_cuda.event_create(&event, CU_EVENT_DISABLE_TIMING);
  if (result) return result;
  result = context ? unipool_cuda.context_record(context, event)
                   : unipool_cuda.event_record(event, stream);
  /* If another thread has just begun a capture there, waiting would pull the drain stream into it.
   */
  unipool_capturing capturing = UNIPOOL_NOT_CAPTURING;
  if (!result && !context) result = unipool_stream_capturing(stream, &capturing);
  if (capturing) result = CUDA_ERROR_CAPTURED_EVENT;
  if (!result) result = unipool_cuda.stream_wait(device->drain, event, 0);
  unipool_cuda.event_destroy(event);
  return result;
}

CUresult unipool_fence_stream(const unipool_device *device, unipool_stream stream) {
  return drain_after(device, stream, NULL);
}

/* Puts the drain stream behind all work on `busy`, or with a deadline waits for that work. */
static CUresult fence(const unipool_device *device, unipool_device *busy, uint64_t deadline) {
  unipool_scope scope;
  CUresult result = unipool_scope_enter(&scope, busy->context);
  if (result) return result;
  busy->near_captures++;
  if (unipool_capture_under_way(busy)) {
    result = CUDA_ERROR_NOT_READY;
  } else {
    result = deadline ? unipool_wait_context(busy->context, deadline)
                      : drain_after(device, NULL, busy->context);
  }
  busy->near_captures--;
  unipool_scope_leave(&scope);
  return result;
}

static CUresult return_orphans(unipool_device *device, uint64_t deadline) {
  unipool_block *orphans = atomic_exchange(&device->orphans, NULL);
  uint64_t fences = unipool_device_bit(device->ordinal);
  /* With the cache off a checker may be watching, and compute-sanitizer does not follow the order
   * that a context's event gives. */
  bool needs_host = !unipool_cuda.context_record || !device->cache_limit;
  for (unipool_block *block = orphans; block; block = block->next) {
    fences |= block->fences;
    needs_host |= block->kind != UNIPOOL_FROM_POOL;
  }
  if (needs_host && !deadline) deadline = unipool_deadline(UNIPOOL_SECOND);

  CUresult result = CUDA_SUCCESS;
  for (; fences && !result; fences &= fences - 1) {
    result = fence(device, unipool_device_started(__builtin_ctzll(fences)), deadline);
  }
  unipool_stream after = deadline ? device->ready : device->drain;
  for (unipool_block *block = orphans, *next; block; block = next) {
    next = block->next;
    size_t size = block->size;
    if (!result && block->kind == UNIPOOL_FROM_POOL) unipool_fence_poison(block, after);
    if (result || unipool_source_give(device, block, after)) {
      push(device, block);
    } else {
      device->orphaned -= size;
      device->orphan_count--;
    }
  }
  if (!result && orphans && deadline) result = unipool_wait_stream(after, deadline);
  return result;
}

void unipool_fence_if_due(unipool_device *device) {
  if (!UNIPOOL_PEEK(device->orphans)) return;
  bool due = device->orphaned > device->cache_limit / 8 || device->spilled ||
             device->orphan_count >= ORPHANS_PER_FENCE;
  /* Asking first spares each call during a capture a walk over the orphans. */
  if (due && !unipool_capture_under_way(device)) return_orphans(device, 0);
}

CUresult unipool_fence_and_wait(unipool_device *device, uint64_t deadline) {
  return return_orphans(device, deadline);
}
