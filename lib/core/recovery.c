#include "lib/core/recovery.h"

#include "lib/core/cache.h"
#include "lib/core/capture.h"
#include "lib/core/fence.h"
#include "lib/core/growth.h"
#include "lib/core/message.h"
#include "lib/core/source.h"
#include "lib/core/wait.h"

/* Other threads may refill the cache, or take what was freed, between one round and its retry. */
enum { ROUNDS = 4 };

static void (*_Atomic reclaim_outside)(void);

void unipool_adapter_on_shortage(void (*reclaim)(void)) { reclaim_outside = reclaim; }

/* A block for every stream is allocated on our own, and is ready once that has caught up. */
static unipool_status take(unipool_device *device, unipool_block **block, size_t size,
                           unipool_stream stream, bool may_overshoot) {
  bool everywhere = stream == UNIPOOL_NO_STREAM;
  UNIPOOL_TRY(
      unipool_source_take(device, block, size, everywhere ? device->ready : stream, may_overshoot));
  CUresult result =
      everywhere ? unipool_wait_stream(device->ready, unipool_deadline(UINT64_MAX)) : CUDA_SUCCESS;
  if (result) unipool_fence_release(device, *block, device->ready);
  return unipool_driver_status(result == CUDA_ERROR_NOT_READY ? CUDA_ERROR_OUT_OF_MEMORY : result,
                               "waiting for an allocation");
}

static bool could_ever_fit(const unipool_device *device, size_t size) {
  uint64_t limit = device->limit;
  return (!limit || size <= limit) && (device->managed || size <= device->total);
}

unipool_status unipool_recovery_obtain(unipool_device *device, unipool_block **block, size_t size,
                                       const unipool_binding *own) {
  /* The driver would reserve the whole card before refusing. */
  if (could_ever_fit(device, size)) {
    unipool_growth_forestall(device, own, size);
    unipool_status status = take(device, block, size, own->stream, false);
    if (status != UNIPOOL_OUT_OF_MEMORY) return status;

    device->retries++;
    uint64_t deadline = unipool_deadline(UINT64_MAX);
    for (int round = 0; round < ROUNDS; round++) {
      unipool_cache_empty(device, own, UNIPOOL_EVERY_LANE);
      bool waited = !unipool_fence_and_wait(device, deadline);
      void (*reclaim)(void) = reclaim_outside;
      if (waited && reclaim) reclaim();
      unipool_source_trim(device, 0);
      status = take(device, block, size, own->stream, true);
      if (status != UNIPOOL_OUT_OF_MEMORY) return status;
      unipool_capture_reap(device);
      if (!waited || !(unipool_cache_bytes(device) || device->orphaned)) break;
    }
    unipool_source_trim(device, 0);
  }
  return unipool_source_spill(device, block, size) ? UNIPOOL_OK : UNIPOOL_OUT_OF_MEMORY;
}

static unipool_status trim(int ordinal) {
  unipool_device *device;
  unipool_scope scope;
  UNIPOOL_TRY(unipool_device_enter(&device, ordinal, &scope));
  unipool_capture_reap(device);
  unipool_cache_empty(device, NULL, UNIPOOL_EVERY_LANE);
  unipool_totals totals = unipool_source_totals(device);
  /* Before 11.3 there are no counters to show that waiting would gain nothing. */
  bool gains = device->orphaned || totals.reserved - totals.used >= UNIPOOL_GRANULE ||
               unipool_cuda.version < 11030;
  CUresult result =
      gains ? unipool_fence_and_wait(device, unipool_deadline(UINT64_MAX)) : CUDA_SUCCESS;
  unipool_status status = unipool_source_trim(device, 0);
  if (result && result != CUDA_ERROR_NOT_READY) {
    status = unipool_driver_status(result, "waiting for the device");
  }
  unipool_scope_leave(&scope);
  return status;
}

unipool_status unipool_trim(int device) {
  if (device != UNIPOOL_ALL_DEVICES) return trim(device);
  for (int ordinal = 0; ordinal < UNIPOOL_MAX_DEVICES && !unipool_forked; ordinal++) {
    if (unipool_device_started(ordinal)) UNIPOOL_TRY(trim(ordinal));
  }
  return UNIPOOL_OK;
}
