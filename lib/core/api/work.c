/* Trims, waits, and adapters' notices of captures and ending streams. None breaks a capture. */
#include "lib/core/api/start.h"
#include "lib/core/cuda/wait.h"
#include "lib/core/policy/pool.h"
#include "lib/core/policy/recovery.h"
#include "lib/core/support/message.h"

unipool_status unipool_adapter_await_device(int ordinal) {
  UNIPOOL_TRY(unipool_device_check(ordinal));
  unipool_wait_result waited;
  /* Ignores interruptions, as the driver's own synchronization does. */
  do {
    waited = unipool_wait(unipool_device_bit(ordinal), UINT64_MAX);
  } while (waited.interrupted);
  return unipool_driver_status(waited.result, "waiting for the device");
}

void unipool_adapter_note_capture(int ordinal) {
  unipool_pool_state *pool = unipool_forked ? NULL : unipool_pool_started(ordinal);
  if (pool) unipool_heap_note_capture(&pool->heap);
}

static bool has_finished(unipool_device *device, unipool_stream stream, unsigned long long *id) {
  unipool_stream_view view;
  unipool_scope scope;
  if (unipool_stream_examine(&view, device, stream) || view.capturing ||
      unipool_scope_enter(&scope, view.context->handle))
    return false;
  bool finished = !unipool_cuda.stream_id(stream, id) && !unipool_cuda.stream_query(stream);
  unipool_scope_leave(&scope);
  return finished;
}

void unipool_adapter_leave_stream(unipool_stream stream, unipool_owner owner) {
  if (unipool_forked || unipool_stream_is_default(stream)) return;
  uint64_t key = unipool_cache_key((uintptr_t)stream, owner);
  for (uint64_t left = unipool_devices_in_use(); left; left &= left - 1) {
    unipool_pool_state *pool = unipool_pool_started(__builtin_ctzll(left));
    unipool_stream_cache *cache = pool ? unipool_caches_find(&pool->caches, key) : NULL;
    if (!cache || !unipool_cuda.stream_id) continue;
    unsigned long long id = 0;
    bool finished = has_finished(pool->device, stream, &id);
    unipool_cache_end_stream(cache, key, id, finished);
  }
}

static unipool_status trim(int ordinal, bool *interrupted) {
  unipool_pool_state *pool;
  unipool_scope scope;
  UNIPOOL_TRY(unipool_start_and_enter(&pool, ordinal, &scope));
  unipool_status status = unipool_recovery_trim(pool, interrupted);
  unipool_scope_leave(&scope);
  return status;
}

/* One Ctrl-C ends the whole trim, and not only the wait for one pool. */
static unipool_status trim_all(bool devices, bool host) {
  bool interrupted = false;
  if (unipool_forked) return UNIPOOL_OK;
  for (int ordinal = 0; devices && ordinal < UNIPOOL_MAX_DEVICES && !interrupted; ordinal++) {
    if (unipool_pool_started(ordinal)) UNIPOOL_TRY(trim(ordinal, &interrupted));
  }
  return host && unipool_host_pool && !interrupted ? trim(UNIPOOL_HOST, &interrupted) : UNIPOOL_OK;
}

unipool_status unipool_adapter_trim_devices(void) { return trim_all(true, false); }

unipool_status unipool_trim(int device) {
  bool interrupted;
  if (device != UNIPOOL_ALL_DEVICES && device != UNIPOOL_HOST) return trim(device, &interrupted);
  return trim_all(device == UNIPOOL_ALL_DEVICES, true);
}
