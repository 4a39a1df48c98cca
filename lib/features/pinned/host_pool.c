#include "lib/features/pinned/host_pool.h"

#include <string.h>

#include "lib/core/api/start.h"
#include "lib/core/cuda/marker.h"
#include "lib/core/policy/monitor.h"
#include "lib/core/policy/stats.h"
#include "lib/core/sources/choice.h"
#include "lib/core/support/message.h"
#include "lib/core/support/options.h"
#include "lib/features/pinned/ram.h"

/* Older headers lack these. */
enum { NEAREST_NODE = 134, HAS_POOLS_ON_NODES = 142, ON_A_NODE = 3 };

static void round_to_pages(unipool_segment *segment) {
  if (segment->kind != UNIPOOL_SINGLE)
    segment->size = unipool_round_up(segment->size, UNIPOOL_HOST_PAGE);
}

static CUresult pin(unipool_memory *memory, unipool_segment *segment, CUstream stream) {
  (void)stream;
  round_to_pages(segment);
  void *on_host = NULL;
  CUresult result = unipool_cuda.host_alloc(&on_host, segment->size,
                                            CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
  if (result) return result;
  segment->source = &unipool_pinned_source;
  if (segment->kind == UNIPOOL_WHOLE) segment->kind = UNIPOOL_SPLIT;
  segment->address = (uintptr_t)on_host;
  memory->plain += segment->size;
  unipool_memory_note_peaks(memory);
  return CUDA_SUCCESS;
}

static CUresult unpin(unipool_memory *memory, const unipool_segment *segment, CUstream stream) {
  (void)stream;
  CUresult result = unipool_cuda.host_free((void *)segment->address);
  if (!result) memory->plain -= segment->size;
  return result;
}

const unipool_source unipool_pinned_source = {pin, unpin, .free_waits = true};

/* The driver's pool lies on one node, and others may have room. */
static CUresult allocate_on_any_node(unipool_memory *memory, unipool_segment *segment,
                                     CUstream stream) {
  round_to_pages(segment);
  segment->source = &unipool_pool_source;
  CUresult result = unipool_memory_allocate(memory, segment, stream);
  if (result != CUDA_ERROR_OUT_OF_MEMORY) return result;
  unipool_memory_trim(memory, 0);
  return pin(memory, segment, stream);
}

static const unipool_source node_source = {allocate_on_any_node};

/* Every device gets access, as with cuMemHostAlloc. It needs no context. */
static CUresult admit_every_device(CUmemoryPool pool) {
  CUmemAccessDesc access[UNIPOOL_MAX_DEVICES];
  for (int ordinal = 0; ordinal < unipool_cuda.devices; ordinal++) {
    access[ordinal] = (CUmemAccessDesc){{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = ordinal},
                                        CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  }
  return unipool_cuda.pool_set_access(pool, access, (size_t)unipool_cuda.devices);
}

/* NULL where the driver has no pools on the host. */
static CUmemoryPool create_pool(int ordinal) {
  int supported = 0;
  CUmemPoolProps props;
  memset(&props, 0, sizeof props);
  props.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  props.location.type = (CUmemLocationType)ON_A_NODE;
  if (unipool_cuda.device_attribute(&supported, (CUdevice_attribute)HAS_POOLS_ON_NODES, ordinal) ||
      !supported ||
      unipool_cuda.device_attribute(&props.location.id, (CUdevice_attribute)NEAREST_NODE, ordinal))
    return NULL;
  if (props.location.id < 0) props.location.id = 0; /* the machine has no nodes */
  CUmemoryPool pool = NULL;
  if (unipool_cuda.pool_create(&pool, &props)) return NULL;
  if (!admit_every_device(pool)) return pool;
  unipool_cuda.pool_destroy(pool);
  return NULL;
}

static unipool_status apply_options(unipool_pool_state *pool) {
  uint64_t total = pool->memory.total;
  uint64_t limit = unipool_option_bytes(UNIPOOL_OPTION_HOST_LIMIT, total);
  cuuint64_t threshold = unipool_min(total / UNIPOOL_HOST_MOST_IDLE_PART, limit ? limit : total);
  unipool_settings *settings = &pool->settings;
  settings->limit = limit;
  settings->threshold = threshold;
  settings->cache_limit = threshold;
  settings->watched = unipool_trace_is_on();
  CUresult result = unipool_memory_set_threshold(&pool->memory, threshold);
  return unipool_driver_status(result, "setting the host pool's release threshold");
}

static void explain(unipool_pool_state *pool, size_t size) {
  unipool_stats stats = unipool_stats_gather(pool);
  unipool_message_set(
      "CUDA out of memory. Tried to allocate %s of pinned host memory. This process may use %s of "
      "RAM. The pinned pool holds",
      UNIPOOL_BYTES(size), UNIPOOL_BYTES(stats.device_total));
  unipool_stats_mention_parts(pool, &stats);
  if (stats.limit) unipool_message_append(" UNIPOOL_HOST_LIMIT is %s.", UNIPOOL_BYTES(stats.limit));
}

static unipool_status open_pool(unipool_pool_state *pool) {
  unipool_memory *memory = &pool->memory;
  memory->device = pool->device;
  memory->on_the_host = true;
  memory->total = unipool_ram_total("");
  if (!memory->pool && unipool_has_addresses_for_pools(memory->total))
    memory->pool = create_pool(pool->device->ordinal);
  memory->source = memory->pool ? &node_source : &unipool_pinned_source;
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

bool unipool_adapter_host_survives_reset(void) {
  unipool_pool_state *pool = unipool_host_pool;
  return (pool || !unipool_start_host(&pool, 0)) && pool->memory.pool;
}

static unipool_status start(unipool_pool_state **pool) { return unipool_start_host(pool, 0); }

__attribute__((constructor)) static void register_feature(void) {
  unipool_features.pinned.start = start;
  unipool_features.pinned.apply_options = apply_options;
  unipool_features.pinned.explain = explain;
}
