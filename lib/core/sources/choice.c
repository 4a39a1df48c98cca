#include "lib/core/sources/choice.h"

#include <stdlib.h>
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

static bool keeps_to_its_stream(unipool_memory *trial) {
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

static _Atomic(const char *) named_job;

void unipool_adapter_note_distributed(const char *why) { named_job = why; }

/* Why the process seems to be a rank of a distributed job, or NULL. */
static const char *distributed_job(void) {
  static const struct {
    const char *variable;
    const char *why;
  } sizes[] = {
      {"WORLD_SIZE", "WORLD_SIZE is above 1"},
      {"OMPI_COMM_WORLD_SIZE", "this is an MPI rank"},
      {"PMI_SIZE", "this is an MPI rank"},
      {"MV2_COMM_WORLD_SIZE", "this is an MPI rank"},
      {"SLURM_STEP_NUM_TASKS", "this is one of several Slurm tasks"},
  };
  for (size_t index = 0; index < sizeof sizes / sizeof *sizes; index++) {
    const char *size = getenv(sizes[index].variable);
    if (size && strtol(size, NULL, 10) > 1) return sizes[index].why;
  }
  return getenv("RAY_RAYLET_PID") ? "this is a Ray worker" : named_job;
}

static CUresult prepare_pages(const unipool_memory *memory, unipool_pages *pages,
                              size_t page_size) {
  /* Views get the addresses that a pool would. */
  size_t slots_per_page = unipool_max(2 * (largest_pool(memory->total) / memory->total), 1);
  return unipool_pages_init(pages, memory->device->ordinal, page_size, slots_per_page);
}

CUresult unipool_memory_add_regions(unipool_memory *memory, int last) {
  if (!memory->regions && !(memory->regions = calloc(UNIPOOL_REGIONS, sizeof *memory->regions)))
    return CUDA_ERROR_OUT_OF_MEMORY;
  for (; memory->last_region < last; memory->last_region++) {
    unipool_pages *pages = &memory->regions[memory->last_region + 1];
    CUresult result = prepare_pages(memory, pages, UNIPOOL_REGION_PAGE);
    if (result) return result;
    pages->peers = memory->pages.peers;
    pages->views_made = (uint64_t)(memory->last_region + 1) << UNIPOOL_VIEW_REGION_SHIFT;
  }
  return CUDA_SUCCESS;
}

CUresult unipool_memory_use_pages(unipool_memory *memory, const char *why) {
  CUresult result = prepare_pages(memory, &memory->pages, UNIPOOL_PAGE);
  if (result) return result;
  /* A stream cache's later frees would keep what it has confined in the pool from ever being old.
   */
  for (int index = 0; index < UNIPOOL_PRIVATE_STREAMS; index++)
    if (memory->confined[index].home) memory->confined[index].epoch = UINT32_MAX;
  memory->why = why;
  memory->source = &unipool_mapped_source;
  return CUDA_SUCCESS;
}

/* Why the driver's pool cannot do the job, or NULL. A framework that is not routed can share only
 * that pool. */
static const char *why_no_pool(const unipool_memory *memory, unipool_pool_choice choice,
                               bool has_pools) {
  if (choice == UNIPOOL_POOL_MAPPED || choice == UNIPOOL_POOL_PLAIN) return memory->why;
  if (!largest_pool(memory->total)) return "`ulimit -v` leaves too few addresses for memory pools";
  if (!has_pools) return "the driver has no memory pools for the device";
  if (memory->managed) return unipool_cuda.version < 13000 ? memory->why : NULL;
  return choice == UNIPOOL_POOL_AUTO && !unipool_unrouted_named() ? distributed_job() : NULL;
}

static CUresult open_without_pool(unipool_memory *memory, unipool_pool_choice choice) {
  memory->source = &unipool_plain_source;
  if (choice == UNIPOOL_POOL_MAPPED) return unipool_memory_use_pages(memory, memory->why);
  if (choice != UNIPOOL_POOL_AUTO || !largest_pool(memory->total)) return CUDA_SUCCESS;
  CUresult result = unipool_memory_use_pages(memory, memory->why);
  return result == CUDA_ERROR_NOT_SUPPORTED ? CUDA_SUCCESS : result;
}

static void warn_of_what_stays_outside(const unipool_memory *memory, unipool_pool_choice choice) {
  int ordinal = memory->device->ordinal;
  if (!memory->pool && !memory->default_pool && !memory->managed) {
    if (choice == UNIPOOL_POOL_MAPPED || choice == UNIPOOL_POOL_PLAIN) return;
    unipool_warn("%s, so libraries that need a pool cannot share the memory of device %d",
                 memory->why, ordinal);
  } else if (!memory->default_pool && choice != UNIPOOL_POOL_DEFAULT &&
             choice != UNIPOOL_POOL_AUTO) {
    unipool_warn(
        "device %d does not use its default pool (UNIPOOL_POOL), so libraries that take from that "
        "one directly stay outside",
        ordinal);
  }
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
  memory->source = &unipool_pool_source;
  memory->why = choice == UNIPOOL_POOL_AUTO ? "it is the default" : "UNIPOOL_POOL says so";

  CUresult result;
  const char *why = why_no_pool(memory, choice, has_pools);
  if (why) {
    memory->why = why;
    result = open_without_pool(memory, choice);
    if (result == CUDA_ERROR_NOT_SUPPORTED) {
      return unipool_fail(UNIPOOL_UNSUPPORTED,
                          "device %d cannot map pages, which UNIPOOL_POOL=mapped needs",
                          device->ordinal);
    }
    if (!result && has_pools && !memory->managed)
      result = unipool_cuda.default_pool(&memory->default_pool, device->ordinal);
  } else if (choice == UNIPOOL_POOL_DEFAULT) {
    result = unipool_cuda.default_pool(&memory->pool, device->ordinal);
  } else if (choice == UNIPOOL_POOL_AUTO) {
    result = choose_pool(memory);
  } else {
    result = create_pool(memory, choice);
  }
  UNIPOOL_TRY(unipool_driver_status(result, "setting up the pool"));
  warn_of_what_stays_outside(memory, choice);
  return UNIPOOL_OK;
}

const char *unipool_memory_source_name(const unipool_memory *memory) {
  return memory->on_the_host                ? "pinned"
         : memory->managed                  ? "managed"
         : unipool_memory_is_mapped(memory) ? "mapped"
         : memory->pool                     ? "pool"
                                            : "plain";
}
