#include "lib/core/policy.h"

#include "lib/core/cache.h"
#include "lib/core/fence.h"
#include "lib/core/growth.h"
#include "lib/core/message.h"
#include "lib/core/monitor.h"
#include "lib/core/options.h"
#include "lib/core/source.h"
#include "lib/core/trace.h"
#include "lib/core/wait.h"

static uint64_t bytes(const unipool_device *device, unipool_option option) {
  return unipool_option_bytes(option, device->total);
}

unipool_status unipool_policy_apply(unipool_device *device) {
  uint64_t limit = bytes(device, UNIPOOL_OPTION_LIMIT);
  uint64_t reserve = bytes(device, UNIPOOL_OPTION_RESERVE);
  cuuint64_t threshold = bytes(device, UNIPOOL_OPTION_RELEASE_THRESHOLD);
  if (threshold == UNIPOOL_AUTO) threshold = device->total - unipool_growth_headroom(device);
  if (threshold < reserve) threshold = reserve;
  if (limit && threshold > limit) threshold = limit;

  device->limit = limit;
  device->threshold = threshold;
  /* A share of what the pool may hold, so that the cache stays a small part of a limit. */
  device->cache_limit = unipool_option_bytes(
      UNIPOOL_OPTION_CACHE, limit && limit < device->total ? limit : device->total);
  bool monitored = unipool_option_value(UNIPOOL_OPTION_IDLE_RELEASE) || unipool_trace_is_on();
  device->watched_frees = monitored || unipool_option_value(UNIPOOL_OPTION_POISON);
  if (monitored) UNIPOOL_TRY(unipool_monitor_start());
  if (!device->pool) return UNIPOOL_OK;

  CUresult result =
      unipool_cuda.pool_set(device->pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold);
  return unipool_driver_status(result, "setting the pool's release threshold");
}

unipool_status unipool_policy_reserve(unipool_device *device) {
  uint64_t reserve = bytes(device, UNIPOOL_OPTION_RESERVE);
  unipool_totals totals = unipool_source_totals(device);
  if (!device->pool || reserve <= totals.reserved) return UNIPOOL_OK;
  unipool_block *block;
  unipool_status status =
      reserve > device->total
          ? UNIPOOL_OUT_OF_MEMORY
          : unipool_source_take(device, &block, reserve - totals.used, device->ready, true);
  if (status == UNIPOOL_OUT_OF_MEMORY) {
    unipool_source_trim(device, 0);
    return unipool_fail(
        status,
        "UNIPOOL_RESERVE is %s, which is more than device %d has free or UNIPOOL_LIMIT allows",
        UNIPOOL_BYTES(reserve), device->ordinal);
  }
  UNIPOOL_TRY(status);
  unipool_fence_release(device, block, device->ready);
  unipool_wait_stream(device->ready, unipool_deadline(0));
  return UNIPOOL_OK;
}

static unipool_status reapply(int ordinal, unipool_option changed) {
  unipool_device *device;
  unipool_scope scope;
  UNIPOOL_TRY(unipool_device_enter(&device, ordinal, &scope));
  uint64_t old_cache_limit = device->cache_limit;
  unipool_status status = unipool_policy_apply(device);
  if (!status && changed == UNIPOOL_OPTION_RESERVE) status = unipool_policy_reserve(device);
  /* Blocks cached before idle release was on have no event that it could wait for. */
  if (device->cache_limit < old_cache_limit || changed == UNIPOOL_OPTION_IDLE_RELEASE) {
    unipool_cache_empty(device, NULL, UNIPOOL_EVERY_LANE);
    unipool_fence_if_due(device);
  }
  unipool_scope_leave(&scope);
  return status;
}

unipool_status unipool_adapter_restore_policy(int ordinal) {
  return reapply(ordinal, UNIPOOL_OPTION_RELEASE_THRESHOLD);
}

unipool_status unipool_adapter_load_options(void) {
  UNIPOOL_TRY(unipool_options_load());
  return unipool_trace_follow_option();
}

unipool_status unipool_set_option(const char *name, const char *value) {
  unipool_option option;
  char before[UNIPOOL_OPTION_CAPACITY];
  if (unipool_get_option(name, before, sizeof before)) before[0] = '\0';
  UNIPOOL_TRY(unipool_option_store(name, value, &option));
  unipool_status status =
      option == UNIPOOL_OPTION_TRACE ? unipool_trace_follow_option() : UNIPOOL_OK;
  for (int ordinal = 0; ordinal < UNIPOOL_MAX_DEVICES && !status && !unipool_forked; ordinal++) {
    if (unipool_device_started(ordinal)) status = reapply(ordinal, option);
  }
  if (!status) return UNIPOOL_OK;
  unipool_option_store(name, before, &option);
  for (int ordinal = 0; ordinal < UNIPOOL_MAX_DEVICES; ordinal++) {
    if (unipool_device_started(ordinal)) unipool_adapter_restore_policy(ordinal);
  }
  return status;
}

unipool_status unipool_adapter_limit_owner(int ordinal, unipool_owner owner, uint64_t limit) {
  unipool_device *device;
  UNIPOOL_TRY(unipool_device_start(&device, ordinal));
  device->owner_limits[owner] = limit;
  return UNIPOOL_OK;
}
