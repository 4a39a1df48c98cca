/* The public counters. */
#include <string.h>

#include "lib/core/api/start.h"
#include "lib/core/policy/features.h"
#include "lib/core/policy/release.h"
#include "lib/core/policy/stats.h"
#include "lib/core/support/message.h"

/* A caller built against another release gets the fields that both know, and zeros after them. */
static unipool_status copy_out(void *to, const void *from, size_t known) {
  const size_t header = sizeof(size_t);
  size_t size = to ? *(const size_t *)to : 0;
  if (size <= header || size > 4096) {
    return unipool_fail(UNIPOOL_INVALID_ARGUMENT, "set struct_size to the size of the struct");
  }
  memset((char *)to + header, 0, size - header);
  memcpy((char *)to + header, (const char *)from + header, (size < known ? size : known) - header);
  return UNIPOOL_OK;
}

unipool_status unipool_get_stats(unipool_stats *out, int ordinal) {
  unipool_pool_state *pool;
  unipool_scope scope;
  UNIPOOL_TRY(unipool_start_and_enter(&pool, ordinal, &scope));
  size_t free_bytes = 0;
  size_t total = 0;
  bool on_the_host = pool->memory.on_the_host;
  CUresult result = on_the_host ? CUDA_SUCCESS : unipool_cuda.memory_info(&free_bytes, &total);
  unipool_collect(pool, false);
  unipool_stats stats = unipool_stats_gather(pool);
  unipool_scope_leave(&scope);
  UNIPOOL_TRY(unipool_driver_status(result, "reading the device's free memory"));
  stats.device_free = on_the_host ? unipool_excess(stats.device_total, stats.reserved) : free_bytes;
  stats.available = unipool_stats_available(pool, &stats);
  return copy_out(out, &stats, sizeof stats);
}

unipool_status unipool_get_owner_stats(unipool_owner_stats *out, int ordinal, unipool_owner owner) {
  unipool_pool_state *pool;
  UNIPOOL_TRY(unipool_owner_check(owner));
  UNIPOOL_TRY(unipool_start_numbered(&pool, ordinal));
  unipool_owner_stats stats = {.name = unipool_owner_name(owner),
                               .allocated = unipool_counters_live(&pool->counters, owner),
                               .allocated_peak = pool->counters.peaks[owner],
                               .limit = pool->counters.limits[owner],
                               .spilled = unipool_stats_spilled(pool, owner)};
  return copy_out(out, &stats, sizeof stats);
}

unipool_status unipool_reset_peaks(int ordinal) {
  unipool_pool_state *pool;
  unipool_scope scope;
  UNIPOOL_TRY(unipool_start_and_enter(&pool, ordinal, &scope));
  unipool_counters_reset_peaks(&pool->counters);
  if (unipool_profile_is_on()) unipool_features.profiler.reset_peak(pool);
  unipool_status status = unipool_memory_reset_peaks(&pool->memory);
  unipool_scope_leave(&scope);
  return status;
}

uint64_t unipool_adapter_idle_bytes(int ordinal) {
  const unipool_pool_state *pool = unipool_pool_numbered(ordinal);
  unipool_scope scope;
  if (!pool || unipool_forked) return 0;
  if (unipool_scope_enter(&scope, pool->device->primary.handle))
    return unipool_pool_idle(pool) + pool->order.pending.bytes;
  unipool_totals totals = unipool_memory_totals(&pool->memory);
  unipool_scope_leave(&scope);
  return unipool_stats_idle(pool, totals, unipool_stats_asleep(pool));
}
