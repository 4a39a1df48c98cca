#include "lib/core/policy/pool.h"

#include <stdlib.h>
#include <string.h>
#include "lib/core/policy/features.h"
#include "lib/core/support/message.h"
#include "lib/core/support/options.h"

_Atomic(unipool_pool_state *) unipool_pools[UNIPOOL_MAX_DEVICES];
_Atomic(unipool_pool_state *) unipool_host_pool;
unipool_feature_table unipool_features;

unipool_pool_state *unipool_pool_new(unipool_device *device, int number) {
  unipool_pool_state *pool = aligned_alloc(_Alignof(unipool_pool_state), sizeof *pool);
  if (!pool) return NULL;
  memset(pool, 0, sizeof *pool);
  pool->device = device;
  pool->counters.caches = &pool->caches;
  pool->order.devices = unipool_device_bit(device->ordinal);
  pthread_mutex_init(&pool->slow_path.lock, NULL);
  unipool_heap_init(&pool->heap, number);
  unipool_caches_init(&pool->caches, &pool->heap);
  unipool_captures_init(&pool->order.captures, &pool->heap);
  return pool;
}

unipool_status unipool_pool_enter(const unipool_pool_state *pool, unipool_scope *scope) {
  return unipool_device_enter(pool->device->ordinal, scope);
}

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
  CUresult result = unipool_memory_set_threshold(&pool->memory, threshold);
  return unipool_driver_status(result, "setting the pool's release threshold");
}

unipool_status unipool_settings_reserve(unipool_pool_state *pool) {
  uint64_t reserve = unipool_option_bytes(UNIPOOL_OPTION_RESERVE, pool->device->total);
  uint64_t limit = pool->settings.limit;
  if (!unipool_memory_is_pooled(&pool->memory)) return UNIPOOL_OK;
  CUresult result = CUDA_SUCCESS;
  unipool_slow_path_lock(pool);
  unipool_totals totals = unipool_memory_totals(&pool->memory);
  if (reserve > totals.reserved) {
    bool possible = reserve <= pool->device->total && (!limit || reserve <= limit);
    result = possible ? unipool_memory_reserve(&pool->memory, reserve - totals.used)
                      : CUDA_ERROR_OUT_OF_MEMORY;
    if (result) unipool_memory_trim(&pool->memory, 0);
  }
  unipool_slow_path_unlock(pool);
  if (result != CUDA_ERROR_OUT_OF_MEMORY) return unipool_driver_status(result, "reserving memory");
  return unipool_fail(
      UNIPOOL_OUT_OF_MEMORY,
      "UNIPOOL_RESERVE is %s, which is more than device %d has free or UNIPOOL_LIMIT allows",
      UNIPOOL_BYTES(reserve), pool->device->ordinal);
}
