#include "lib/core/source.h"

#include <string.h>

#include "lib/core/gauge.h"
#include "lib/core/growth.h"
#include "lib/core/message.h"
#include "lib/core/options.h"

static uint64_t round_to_granules(uint64_t bytes) {
  return (bytes + UNIPOOL_GRANULE - 1) / UNIPOOL_GRANULE * UNIPOOL_GRANULE;
}

static CUresult create_pool(unipool_device *device, unipool_pool_choice choice) {
  CUmemPoolProps props;
  memset(&props, 0, sizeof props);
  props.allocType =
      device->managed ? CU_MEM_ALLOCATION_TYPE_MANAGED : CU_MEM_ALLOCATION_TYPE_PINNED;
  props.location = (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device->ordinal};
  if (choice == UNIPOOL_POOL_EXPORTABLE)
    props.handleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  size_t cap = round_to_granules(unipool_option_bytes(UNIPOOL_OPTION_LIMIT, device->total));
  if (!device->managed && unipool_cuda.version >= 12020) {
    memcpy(UNIPOOL_POOL_MAX_SIZE(props), &cap, sizeof cap);
  } else if (cap && !device->managed) {
    unipool_warn(
        "a driver before CUDA 12.2 cannot cap a pool; the limit binds only unipool's callers");
  }
  CUresult result = device->pool ? CUDA_SUCCESS : unipool_cuda.pool_create(&device->pool, &props);
  if (!result && !device->managed)
    result = unipool_cuda.make_pool_current(device->ordinal, device->pool);
  return result;
}

static CUresult allow_reuse(CUmemoryPool pool) {
  static const CUmemPool_attribute flags[] = {CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES,
                                              CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC,
                                              CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES};
  int on = 1;
  CUresult result = CUDA_SUCCESS;
  for (size_t i = 0; i < sizeof flags / sizeof *flags && !result; i++) {
    result = unipool_cuda.pool_set(pool, flags[i], &on);
  }
  return result;
}

static CUresult grant_access(const unipool_device *holder, const unipool_device *peer) {
  int possible = 0;
  if (!holder->pool || holder->managed) return CUDA_SUCCESS;
  CUresult result = unipool_cuda.can_access_peer(&possible, peer->ordinal, holder->ordinal);
  if (result || !possible) return result;
  CUmemAccessDesc access = {{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = peer->ordinal},
                            CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  return unipool_cuda.pool_set_access(holder->pool, &access, 1);
}

static CUresult open_to_peers(const unipool_device *device) {
  CUresult result = CUDA_SUCCESS;
  for (int ordinal = 0; ordinal < unipool_cuda.devices && !result; ordinal++) {
    const unipool_device *peer = unipool_device_started(ordinal);
    if (!peer) continue;
    result = grant_access(device, peer);
    if (!result) result = grant_access(peer, device);
  }
  return result;
}

unipool_status unipool_source_open(unipool_device *device) {
  int has_pools = 0;
  UNIPOOL_TRY(unipool_driver_status(
      unipool_cuda.device_attribute(&has_pools, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED,
                                    device->ordinal),
      "asking whether the device has pools"));
  unipool_options_fix_pool();
  unipool_pool_choice choice = (unipool_pool_choice)unipool_option_value(UNIPOOL_OPTION_POOL);
  device->managed = choice == UNIPOOL_POOL_MANAGED;

  CUresult result = CUDA_SUCCESS;
  if (device->managed && (!has_pools || unipool_cuda.version < 13000)) {
    device->kind = UNIPOOL_FROM_MANAGED;
  } else if (!has_pools) {
    device->kind = UNIPOOL_FROM_PLAIN;
  } else if (choice == UNIPOOL_POOL_DEFAULT) {
    result = unipool_cuda.default_pool(&device->pool, device->ordinal);
  } else {
    result = create_pool(device, choice);
  }
  if (!result && device->pool) result = allow_reuse(device->pool);
  if (!result) result = open_to_peers(device);
  UNIPOOL_TRY(unipool_driver_status(result, "setting up the pool"));

  if (device->kind == UNIPOOL_FROM_PLAIN) {
    unipool_warn(
        "device %d has no memory pools, so unipool caches plain allocations on it; "
        "TensorFlow, JAX and RMM cannot share them",
        device->ordinal);
  } else if (choice != UNIPOOL_POOL_DEFAULT) {
    unipool_warn(
        "device %d does not use its default pool (UNIPOOL_POOL), so TensorFlow and JAX "
        "stay outside",
        device->ordinal);
  }
  return UNIPOOL_OK;
}

static uint64_t counter(const unipool_device *device, CUmemPool_attribute which, uint64_t ours) {
  cuuint64_t value = 0;
  bool counted = device->pool && unipool_cuda.version >= 11030;
  return counted && !unipool_cuda.pool_get(device->pool, which, &value) ? value : ours;
}

static uint64_t held_on_card(const unipool_device *device) {
  uint64_t spilled = device->spilled;
  uint64_t held = device->held;
  return held > spilled ? held - spilled : 0;
}

unipool_totals unipool_source_totals(const unipool_device *device) {
  uint64_t used = counter(device, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, held_on_card(device));
  uint64_t reserved = counter(device, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, used);
  return (unipool_totals){reserved > used ? reserved : used, used};
}

unipool_totals unipool_source_peaks(const unipool_device *device) {
  return (unipool_totals){counter(device, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, device->held_peak),
                          counter(device, CU_MEMPOOL_ATTR_USED_MEM_HIGH, device->held_peak)};
}

unipool_status unipool_source_reset_peaks(unipool_device *device) {
  device->held_peak = held_on_card(device);
  if (!device->pool || unipool_cuda.version < 11030) return UNIPOOL_OK;
  cuuint64_t zero = 0;
  CUresult result = unipool_cuda.pool_set(device->pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, &zero);
  if (!result) result = unipool_cuda.pool_set(device->pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH, &zero);
  return unipool_driver_status(result, "resetting the pool's peaks");
}

static void admit(unipool_device *device, unipool_block *block, uintptr_t address,
                  unipool_kind kind) {
  block->kind = (uint8_t)kind;
  block->device = block->stream_device = (uint8_t)device->ordinal;
  device->held += block->size;
  unipool_peak_raise(&device->held_peak, held_on_card(device));
  unipool_block_list(block, address);
}

/* Returns whether the pool has grown past the limit. */
static bool note_growth(unipool_device *device, uint64_t limit) {
  uint64_t reserved = counter(device, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, 0);
  if (reserved == UNIPOOL_PEEK(device->last_reserved)) return false;
  if (reserved < atomic_exchange(&device->last_reserved, reserved)) return false;
  unipool_growth_note(device);
  return limit && reserved > round_to_granules(limit) + UNIPOOL_GRANULE;
}

static CUresult take(unipool_device *device, unipool_block *block, unipool_stream stream,
                     uint64_t limit, bool may_overshoot) {
  if (limit && unipool_source_totals(device).used + block->size > limit) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  CUdeviceptr address = 0;
  CUresult result = device->kind == UNIPOOL_FROM_POOL
                        ? unipool_cuda.pool_alloc(&address, block->size, device->pool, stream)
                    : device->kind == UNIPOOL_FROM_PLAIN
                        ? unipool_cuda.plain_alloc(&address, block->size)
                        : unipool_cuda.managed_alloc(&address, block->size, CU_MEM_ATTACH_GLOBAL);
  if (result) return result;
  if (note_growth(device, limit) && !may_overshoot && !unipool_cuda.pool_free(address, stream)) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  admit(device, block, address, device->kind);
  return CUDA_SUCCESS;
}

unipool_status unipool_source_take(unipool_device *device, unipool_block **taken, size_t size,
                                   unipool_stream stream, bool may_overshoot) {
  unipool_block *block = *taken = unipool_block_new(size);
  if (!block) return unipool_fail_host_memory();
  uint64_t limit = device->limit;
  if (limit) pthread_mutex_lock(&device->limit_lock);
  device->in_transit++;
  CUresult result = take(device, block, stream, limit, may_overshoot);
  device->in_transit--;
  if (limit) pthread_mutex_unlock(&device->limit_lock);
  if (result) unipool_block_recycle(block);
  return unipool_driver_status(result, "allocating");
}

bool unipool_source_spill(unipool_device *device, unipool_block **taken, size_t size) {
  uint64_t allowed = unipool_option_bytes(UNIPOOL_OPTION_SPILL, device->total);
  unipool_block *block = *taken = size <= allowed ? unipool_block_new(size) : NULL;
  if (!block) return false;
  void *address = NULL;
  if (atomic_fetch_add(&device->spilled, size) + size > allowed ||
      unipool_cuda.host_alloc(&address, block->size,
                              CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP)) {
    device->spilled -= block->size;
    unipool_block_recycle(block);
    return false;
  }
  if (!device->spills++) {
    unipool_warn("device %d is full: spilling %s to host memory, which is much slower",
                 device->ordinal, UNIPOOL_BYTES(block->size));
  }
  admit(device, block, (uintptr_t)address, UNIPOOL_FROM_HOST);
  return true;
}

CUresult unipool_source_give(unipool_device *device, unipool_block *block, unipool_stream stream) {
  /* First, because another thread may be given the address as soon as the driver has it. */
  unipool_block_unlist(block);
  uintptr_t address = unipool_block_address(block);
  device->in_transit++;
  CUresult result = block->kind == UNIPOOL_FROM_POOL   ? unipool_cuda.pool_free(address, stream)
                    : block->kind == UNIPOOL_FROM_HOST ? unipool_cuda.host_free((void *)address)
                                                       : unipool_cuda.plain_free(address);
  if (!result) device->held -= block->size;
  device->in_transit--;
  if (result) return result;
  if (block->kind == UNIPOOL_FROM_HOST) device->spilled -= block->size;
  unipool_block_recycle(block);
  return CUDA_SUCCESS;
}

unipool_status unipool_source_trim(unipool_device *device, uint64_t keep) {
  if (!device->pool) return UNIPOOL_OK;
  UNIPOOL_TRY(
      unipool_driver_status(unipool_cuda.pool_trim(device->pool, keep), "trimming the pool"));
  device->last_reserved = counter(device, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, 0);
  return UNIPOOL_OK;
}

unipool_status unipool_get_pool(unipool_pool *pool, int ordinal) {
  if (!pool) return unipool_fail(UNIPOOL_INVALID_ARGUMENT, "the place for the pool is NULL");
  *pool = NULL;
  unipool_device *device;
  UNIPOOL_TRY(unipool_device_start(&device, ordinal));
  *pool = device->pool;
  if (*pool) return UNIPOOL_OK;
  return unipool_fail(UNIPOOL_UNSUPPORTED, "device %d is served without a memory pool", ordinal);
}
