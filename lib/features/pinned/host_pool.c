#include "lib/features/pinned/host_pool.h"

#include "lib/core/api/start.h"
#include "lib/core/cuda/marker.h"
#include "lib/core/policy/monitor.h"
#include "lib/core/policy/oom_message.h"
#include "lib/core/policy/stats.h"
#include "lib/core/support/message.h"
#include "lib/core/support/options.h"
#include "lib/features/pinned/ram.h"

static CUresult pin(unipool_memory *memory, unipool_segment *segment, CUstream stream) {
  (void)stream;
  /* Granules are the device pool's concern, and pinning one takes milliseconds. */
  if (segment->kind == UNIPOOL_SMALL)
    segment->size = unipool_min(segment->size, UNIPOOL_LARGEST_SLAB);
  if (segment->kind != UNIPOOL_SINGLE)
    segment->size = unipool_round_up(segment->size, UNIPOOL_HOST_PAGE);
  /* A smaller block in it would make the next request of this size pin another. */
  if (segment->kind == UNIPOOL_SPLIT && unipool_host_rounds(unipool_host_pool))
    segment->kind = UNIPOOL_WHOLE;
  void *on_host = NULL;
  CUresult result = unipool_cuda.host_alloc(&on_host, segment->size,
                                            CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
  if (result) return result;
  segment->address = (uintptr_t)on_host;
  memory->in_segments += segment->size;
  unipool_peak_raise(&memory->in_segments_peak, memory->in_segments);
  return CUDA_SUCCESS;
}

static CUresult unpin(unipool_memory *memory, const unipool_segment *segment, CUstream stream) {
  (void)stream;
  CUresult result = unipool_cuda.host_free((void *)segment->address);
  if (!result) memory->in_segments -= segment->size;
  return result;
}

static const unipool_source pinned_source = {pin, unpin, .free_waits = true};

static unipool_status apply_options(unipool_pool_state *pool) {
  uint64_t total = pool->memory.total;
  uint64_t limit = unipool_option_bytes(UNIPOOL_OPTION_HOST_LIMIT, total);
  unipool_settings *settings = &pool->settings;
  settings->limit = limit;
  settings->threshold = settings->cache_limit = limit ? limit : total;
  settings->watched = unipool_trace_is_on();
  return UNIPOOL_OK;
}

static void explain(unipool_pool_state *pool, size_t size) {
  unipool_stats stats = unipool_stats_gather(pool);
  unipool_message_set(
      "CUDA out of memory. Tried to allocate %s of pinned host memory. This process may use %s of "
      "RAM. The pinned pool holds",
      UNIPOOL_BYTES(size), UNIPOOL_BYTES(stats.device_total));
  unipool_oom_mention_parts(pool, &stats);
  if (stats.limit) {
    unipool_message_append(" UNIPOOL_HOST_LIMIT is %s.", UNIPOOL_BYTES(stats.limit));
  } else {
    unipool_message_append(" Without UNIPOOL_HOST_LIMIT, large blocks take a power of two.");
  }
}

static unipool_status open_pool(unipool_pool_state *pool) {
  unipool_memory *memory = &pool->memory;
  memory->device = pool->device;
  memory->on_the_host = true;
  memory->total = unipool_ram_total("");
  memory->source = &pinned_source;
  return apply_options(pool);
}

/* It creates a context only in a process that has none. */
static unipool_status start_nearest_device(unipool_device **device, int otherwise) {
  UNIPOOL_TRY(unipool_driver_start());
  CUcontext current = NULL;
  uint64_t in_use = unipool_devices_in_use();
  int ordinal = in_use ? __builtin_ctzll(in_use) : otherwise;
  if (!unipool_cuda.context_current(&current) && current) unipool_cuda.context_device(&ordinal);
  return unipool_device_start(device, ordinal);
}

static unipool_status start_host(unipool_device *device) {
  static unipool_pool_state *pool;
  if (!pool && !(pool = unipool_pool_new(device, UNIPOOL_HOST))) return unipool_fail_host_memory();
  unipool_scope scope;
  UNIPOOL_TRY(unipool_pool_enter(pool, &scope));
  unipool_status status = open_pool(pool);
  unipool_marker_test(device);
  unipool_scope_leave(&scope);
  if (!status) status = unipool_monitor_start();
  if (!status) unipool_host_pool = pool;
  return status;
}

unipool_status unipool_start_host(unipool_pool_state **pool, int otherwise) {
  unipool_device *device;
  if (!unipool_host_pool) UNIPOOL_TRY(unipool_adapter_load_options());
  UNIPOOL_TRY(start_nearest_device(&device, otherwise));
  if (!unipool_host_pool) {
    unipool_lock(&unipool_start_lock, UNIPOOL_RANK_POOL_START);
    unipool_status status = unipool_host_pool ? UNIPOOL_OK : start_host(device);
    unipool_unlock(&unipool_start_lock, UNIPOOL_RANK_POOL_START);
    UNIPOOL_TRY(status);
  }
  *pool = unipool_host_pool;
  return UNIPOOL_OK;
}

bool unipool_adapter_host_in_use(void) { return unipool_host_pool && !unipool_forked; }

uint64_t unipool_adapter_host_growths(void) {
  const unipool_pool_state *pool = unipool_host_pool;
  return pool ? unipool_caches_totals(&pool->caches).misses : 0;
}

static unipool_status start(unipool_pool_state **pool) { return unipool_start_host(pool, 0); }

__attribute__((constructor)) static void register_feature(void) {
  unipool_features.pinned.start = start;
  unipool_features.pinned.apply_options = apply_options;
  unipool_features.pinned.explain = explain;
}
