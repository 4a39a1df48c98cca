#include "lib/core/sources/choice.h"

#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "lib/core/support/message.h"
#include "lib/core/support/options.h"
#include "lib/core/support/owners.h"
#include "lib/core/support/tuning.h"

/* A pool takes twice its size in addresses, and as many must remain for the program. */
static bool has_addresses_for_pools(uint64_t bytes) {
  struct rlimit limit;
  if (getrlimit(RLIMIT_AS, &limit) || limit.rlim_cur == RLIM_INFINITY) return true;
  void *trial =
      mmap(NULL, 4 * bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return trial != MAP_FAILED && !munmap(trial, 4 * bytes);
}

/* The default pool takes its share too. 0 if there are too few addresses even for one device. */
static size_t largest_pool(uint64_t total) {
  size_t devices = UNIPOOL_DEVICES_OF_ADDRESSES;
  while (devices && !has_addresses_for_pools((devices + 1) * total)) devices /= 2;
  return unipool_round_up(devices * total, UNIPOOL_GRANULE);
}

CUresult unipool_device_has_pools(int ordinal, uint64_t total, int *has_pools) {
  *has_pools = 0;
  return largest_pool(total) ? unipool_cuda.device_attribute(
                                   has_pools, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, ordinal)
                             : CUDA_SUCCESS;
}

/* The driver gives a pool addresses for twice its `size`. */
static CUmemPoolProps describe_pool(const unipool_memory *memory, bool exportable, size_t size) {
  CUmemPoolProps props;
  memset(&props, 0, sizeof props);
  props.allocType =
      memory->managed ? CU_MEM_ALLOCATION_TYPE_MANAGED : CU_MEM_ALLOCATION_TYPE_PINNED;
  props.location =
      (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = memory->device->ordinal};
  if (exportable) props.handleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  if (!memory->managed && unipool_cuda.version >= 12020)
    memcpy(UNIPOOL_POOL_MAX_SIZE(props), &size, sizeof size);
  return props;
}

static CUresult create_pool(unipool_memory *memory, unipool_pool_choice choice) {
  const unipool_device *device = memory->device;
  memory->exportable = choice == UNIPOOL_POOL_EXPORTABLE;
  size_t cap =
      unipool_round_up(unipool_option_bytes(UNIPOOL_OPTION_LIMIT, device->total), UNIPOOL_GRANULE);
  CUmemPoolProps props =
      describe_pool(memory, memory->exportable, cap ? cap : largest_pool(device->total));
  if (cap && !memory->managed && unipool_cuda.version < 12020) {
    unipool_warn(
        "a driver before CUDA 12.2 cannot cap a pool; the limit binds only unipool's callers");
  }
  /* A start that failed later on has made the pool already. */
  CUresult result = memory->pool ? CUDA_SUCCESS : unipool_cuda.pool_create(&memory->pool, &props);
  if (result || memory->managed) return result;
  return unipool_cuda.make_pool_current(device->ordinal, memory->pool);
}

static atomic_bool exports_expected;

void unipool_adapter_expect_exports(void) { exports_expected = true; }

static bool has_users(CUmemoryPool default_pool) {
  return unipool_unrouted_named() ||
         unipool_pool_counter(default_pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, 0) ||
         unipool_pool_counter(default_pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, 0);
}

/* CUDA's guide says that an exportable pool cannot be trimmed. With CUDA 13 it can. */
static bool can_be_trimmed(CUmemoryPool pool, CUstream stream) {
  CUdeviceptr address = 0;
  if (unipool_cuda.version >= 13000) return true;
  if (unipool_cuda.pool_alloc(&address, 1, pool, stream)) return false;
  unipool_pool_discard(address, stream);
  return !unipool_cuda.stream_sync(stream) && !unipool_cuda.pool_trim(pool, 0) &&
         !unipool_pool_counter(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, 1);
}

/* The pool gets no cap, since the limit may change. Nor does it become the current one: a library
 * that is not routed could then not allocate in a capture. */
static CUresult choose_pool(unipool_memory *memory) {
  int ordinal = memory->device->ordinal;
  CUmemPoolProps props = describe_pool(memory, true, largest_pool(memory->total));
  CUmemoryPool default_pool;
  CUresult result = unipool_cuda.default_pool(&default_pool, ordinal);
  if (result) return result;
  if (!memory->pool && exports_expected && !has_users(default_pool)) {
    CUmemoryPool created;
    result = unipool_cuda.pool_create(&created, &props);
    if (!result && can_be_trimmed(created, memory->device->own_stream)) {
      memory->pool = created;
    } else if (!result) {
      unipool_cuda.pool_destroy(created);
    }
    if (result && result != CUDA_ERROR_NOT_SUPPORTED && result != CUDA_ERROR_INVALID_VALUE)
      return result;
  }
  if (!memory->pool) memory->pool = default_pool;
  if (memory->pool == default_pool) return CUDA_SUCCESS;
  memory->exportable = true;
  memory->default_pool = default_pool;
  return CUDA_SUCCESS;
}

static bool keeps_to_its_stream(const unipool_memory *trial) {
  CUstream streams[] = {trial->device->private_streams[0], trial->device->own_stream};
  CUdeviceptr addresses[2] = {0, 0};
  bool ran = !unipool_memory_allow_reuse(trial, UNIPOOL_NO_REUSE);
  for (int index = 0; index < 2 && ran; index++) {
    ran = !unipool_cuda.pool_alloc(&addresses[index], 1, trial->pool, streams[index]);
    if (ran) unipool_pool_discard(addresses[index], streams[index]);
    ran = ran && !unipool_memory_trim(trial, 0) &&
          unipool_pool_counter(trial->pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, 1);
  }
  unipool_cuda.stream_sync(streams[0]);
  return ran && addresses[0] != addresses[1];
}

void unipool_memory_test_confinement(unipool_memory *memory) {
  if (!memory->pool || memory->managed) return;
  unipool_memory trial = {.device = memory->device};
  CUmemPoolProps props = describe_pool(&trial, false, UNIPOOL_GRANULE);
  if (unipool_cuda.pool_create(&trial.pool, &props)) return;
  memory->confines = keeps_to_its_stream(&trial);
  unipool_memory_trim(&trial, 0);
  unipool_cuda.pool_destroy(trial.pool);
}

unipool_status unipool_memory_open(unipool_memory *memory, const unipool_device *device) {
  int has_pools = 0;
  UNIPOOL_TRY(
      unipool_driver_status(unipool_device_has_pools(device->ordinal, device->total, &has_pools),
                            "asking whether the device has pools"));
  unipool_options_fix_pool();
  unipool_pool_choice choice = (unipool_pool_choice)unipool_option_value(UNIPOOL_OPTION_POOL);
  memory->device = device;
  memory->total = device->total;
  memory->managed = choice == UNIPOOL_POOL_MANAGED;

  CUresult result = CUDA_SUCCESS;
  memory->source = &unipool_pool_source;
  if (!has_pools || (memory->managed && unipool_cuda.version < 13000)) {
    memory->source = &unipool_plain_source;
  } else if (choice == UNIPOOL_POOL_DEFAULT) {
    result = unipool_cuda.default_pool(&memory->pool, device->ordinal);
  } else if (choice == UNIPOOL_POOL_AUTO) {
    result = choose_pool(memory);
  } else {
    result = create_pool(memory, choice);
  }
  UNIPOOL_TRY(unipool_driver_status(result, "setting up the pool"));

  if (!has_pools && !memory->managed) {
    unipool_warn(
        "%s for device %d, so unipool caches plain allocations on it; libraries that need a pool "
        "cannot share them",
        largest_pool(device->total) ? "the driver has no memory pools"
                                    : "`ulimit -v` leaves too few addresses for memory pools",
        device->ordinal);
  } else if (choice != UNIPOOL_POOL_DEFAULT && choice != UNIPOOL_POOL_AUTO) {
    unipool_warn(
        "device %d does not use its default pool (UNIPOOL_POOL), so libraries that take from that "
        "one directly stay outside",
        device->ordinal);
  }
  return UNIPOOL_OK;
}
