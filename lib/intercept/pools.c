/* Routed calls on a pool. */
#include "lib/core/policy/pool.h"
#include "lib/core/support/options.h"
#include "lib/intercept/calls.h"

unipool_originals unipool_original;

static _Atomic(CUmemoryPool) default_pools[UNIPOOL_MAX_DEVICES];

CUmemoryPool unipool_default_pool(int device) {
  CUmemoryPool pool = default_pools[device];
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  if (pool || unipool_cuda.swap_capture_mode(&mode)) return pool;
  if (!unipool_cuda.default_pool(&pool, device)) default_pools[device] = pool;
  unipool_cuda.swap_capture_mode(&mode);
  return default_pools[device];
}

/* The driver is asked only about devices that the process uses already. */
int unipool_device_sharing(CUmemoryPool pool) {
  if (!pool) return -1;
  int device;
  for (device = 0; device < unipool_cuda.devices; device++) {
    const unipool_pool_state *state = unipool_pool_started(device);
    if (state ? pool == state->memory.pool || pool == unipool_default_pool(device)
              : pool == default_pools[device]) {
      return device;
    }
  }
  return !unipool_cuda.context_device(&device) && pool == unipool_default_pool(device) ? device
                                                                                       : -1;
}

static int device_of_pool(CUmemoryPool pool) {
  return unipool_driver_start() ? -1 : unipool_device_sharing(pool);
}

/* Figures are the shared pool's. Settings are those of the pool that the caller names. */
static CUmemoryPool pool_for(CUmemPool_attribute which, CUmemoryPool named, int device) {
  const unipool_pool_state *state = unipool_pool_started(device);
  bool is_figure = which > CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
  return is_figure && state && state->memory.pool ? state->memory.pool : named;
}

/* To the driver, freed blocks in the cache are still in use. */
static uint64_t in_use(const unipool_pool_state *state, uint64_t by_the_driver) {
  const unipool_memory *memory = &state->memory;
  uint64_t live = unipool_counters_live(&state->counters, UNIPOOL_ALL_OWNERS);
  return unipool_excess(live, memory->plain + memory->spilled) +
         unipool_excess(by_the_driver + memory->pages.in_segments, memory->in_segments);
}

CUresult unipool_routed_pool_get(const unipool_caller *caller, CUmemoryPool pool,
                                 CUmemPool_attribute which, void *value) {
  int device = device_of_pool(pool);
  CUresult result = unipool_original.pool_get(pool_for(which, pool, device), which, value);
  if (result || device < 0) return result;
  cuuint64_t *bytes = value;
  /* A framework asks in order to allocate that much at its start. */
  if (which == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD && unipool_caller_is_framework(caller)) *bytes = 0;
  const unipool_pool_state *state = unipool_pool_started(device);
  if (state && which == CU_MEMPOOL_ATTR_USED_MEM_CURRENT) *bytes = in_use(state, *bytes);
  if (state && which == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) *bytes += state->memory.pages.bytes;
  return CUDA_SUCCESS;
}

CUresult unipool_routed_pool_set(unipool_caller *caller, CUmemoryPool pool,
                                 CUmemPool_attribute which, void *value) {
  int device = device_of_pool(pool);
  if (device < 0 || !value || which != CU_MEMPOOL_ATTR_RELEASE_THRESHOLD ||
      !unipool_caller_is_framework(caller)) {
    return unipool_original.pool_set(pool_for(which, pool, device), which, value);
  }
  if (caller->kind == UNIPOOL_ROUTE_CAPPED_FRAMEWORK) {
    caller->caps[device] += *(cuuint64_t *)value;
    unipool_adapter_limit_owner(device, unipool_caller_owner(caller), caller->caps[device]);
  }
  return CUDA_SUCCESS;
}

/* Access may be given long before the pool's device is used. */
static int any_device_of_pool(CUmemoryPool pool) {
  int device = device_of_pool(pool);
  for (int other = 0; device < 0 && other < unipool_cuda.devices; other++) {
    if (pool == unipool_default_pool(other)) device = other;
  }
  return device;
}

/* The core must know of a peer too, so that freed memory changes streams only after the peer's
 * work. */
CUresult unipool_routed_pool_set_access(CUmemoryPool pool, const CUmemAccessDesc *access,
                                        size_t count) {
  CUresult result = unipool_original.pool_set_access(pool, access, count);
  int device = result ? -1 : any_device_of_pool(pool);
  for (size_t index = 0; device >= 0 && index < count && !result; index++) {
    const CUmemLocation *peer = &access[index].location;
    if (access[index].flags && peer->type == CU_MEM_LOCATION_TYPE_DEVICE && peer->id != device &&
        unipool_adapter_open_to_peer(device, peer->id)) {
      result = CUDA_ERROR_UNKNOWN;
    }
  }
  return result;
}

CUresult unipool_routed_pool_trim(CUmemoryPool pool, size_t keep) {
  int device = device_of_pool(pool);
  const unipool_pool_state *state = unipool_pool_started(device);
  if (state && unipool_max(state->memory.in_segments, state->memory.pages.bytes) > keep)
    unipool_trim(device);
  if (!state || !state->memory.pool) return unipool_original.pool_trim(pool, keep);
  CUresult result = unipool_original.pool_trim(state->memory.pool, keep);
  return result || pool == state->memory.pool ? result : unipool_original.pool_trim(pool, keep);
}

uint64_t unipool_adapter_limit_on_device(uint64_t total) {
  return unipool_option_bytes(UNIPOOL_OPTION_LIMIT, total);
}
