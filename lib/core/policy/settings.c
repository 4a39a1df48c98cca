#include "lib/core/policy/settings.h"

#include "lib/core/base/message.h"
#include "lib/core/base/options.h"
#include "lib/core/base/trace.h"

unipool_status unipool_settings_apply(unipool_pool_state *pool) {
  uint64_t total = pool->device->total;
  uint64_t limit = unipool_option_bytes(UNIPOOL_OPTION_LIMIT, total);
  cuuint64_t threshold = unipool_option_bytes(UNIPOOL_OPTION_RELEASE_THRESHOLD, total);
  if (threshold == UNIPOOL_AUTO)
    threshold = pool->device->integrated ? total / UNIPOOL_INTEGRATED_PART : total;
  threshold = unipool_max(threshold, unipool_option_bytes(UNIPOOL_OPTION_RESERVE, total));
  if (limit) threshold = unipool_min(threshold, limit);

  /* A share is of what the pool may hold, so that the cache stays a small part of a limit. */
  uint64_t most = limit ? unipool_min(limit, total) : total;
  uint64_t cache = unipool_option_bytes(UNIPOOL_OPTION_CACHE, most);
  if (cache == UNIPOOL_AUTO) cache = unipool_max(most * UNIPOOL_CACHE_PERCENT / 100, 1);
  unipool_settings *settings = &pool->settings;
  settings->limit = limit;
  settings->threshold = threshold;
  settings->cache_limit = cache;
  settings->watched = unipool_trace_is_on() || unipool_option_value(UNIPOOL_OPTION_POISON);
  CUresult result = unipool_backing_set_threshold(&pool->backing, threshold);
  return unipool_driver_status(result, "setting the pool's release threshold");
}

unipool_status unipool_settings_reserve(unipool_pool_state *pool) {
  uint64_t reserve = unipool_option_bytes(UNIPOOL_OPTION_RESERVE, pool->device->total);
  uint64_t limit = pool->settings.limit;
  if (!pool->backing.pool) return UNIPOOL_OK;
  CUresult result = CUDA_SUCCESS;
  unipool_lock(&pool->supply.lock, UNIPOOL_RANK_SUPPLY);
  unipool_totals totals = unipool_backing_totals(&pool->backing);
  if (reserve > totals.reserved) {
    bool possible = reserve <= pool->device->total && (!limit || reserve <= limit);
    result = possible ? unipool_backing_reserve(&pool->backing, reserve - totals.used)
                      : CUDA_ERROR_OUT_OF_MEMORY;
    if (result) unipool_backing_trim(&pool->backing, 0);
  }
  unipool_unlock(&pool->supply.lock, UNIPOOL_RANK_SUPPLY);
  if (result != CUDA_ERROR_OUT_OF_MEMORY) return unipool_driver_status(result, "reserving memory");
  return unipool_fail(
      UNIPOOL_OUT_OF_MEMORY,
      "UNIPOOL_RESERVE is %s, which is more than device %d has free or UNIPOOL_LIMIT allows",
      UNIPOOL_BYTES(reserve), pool->device->ordinal);
}
