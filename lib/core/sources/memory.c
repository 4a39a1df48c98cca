#include "lib/core/sources/memory.h"

#include <sched.h>

#include "lib/core/support/message.h"

uint64_t unipool_pool_counter(CUmemoryPool pool, CUmemPool_attribute which, uint64_t otherwise) {
  cuuint64_t value = 0;
  bool counted =
      pool && (unipool_cuda.version >= 11030 || which == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD);
  return counted && !unipool_cuda.pool_get(pool, which, &value) ? value : otherwise;
}

CUresult unipool_memory_set_threshold(const unipool_memory *memory, cuuint64_t threshold) {
  CUresult result = CUDA_SUCCESS;
  if (memory->pool)
    result = unipool_cuda.pool_set(memory->pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold);
  if (!result && memory->default_pool)
    result =
        unipool_cuda.pool_set(memory->default_pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold);
  return result;
}

static unipool_totals totals_of(CUmemoryPool pool, uint64_t known) {
  uint64_t used = unipool_pool_counter(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, known);
  uint64_t reserved = unipool_pool_counter(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, used);
  return (unipool_totals){unipool_max(reserved, used), used};
}

unipool_totals unipool_memory_totals(const unipool_memory *memory) {
  unipool_totals own = totals_of(memory->pool, memory->in_segments);
  unipool_totals default_pool = totals_of(memory->default_pool, 0);
  uint64_t plain = memory->plain;
  return (unipool_totals){own.reserved + default_pool.reserved + plain,
                          own.used + default_pool.used + plain};
}

void unipool_memory_note_peaks(unipool_memory *memory) {
  if (!memory->plain &&
      !unipool_pool_counter(memory->default_pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, 0))
    return;
  unipool_totals totals = unipool_memory_totals(memory);
  unipool_peak_raise(&memory->joint_reserved_peak, totals.reserved);
  unipool_peak_raise(&memory->joint_used_peak, totals.used);
}

static uint64_t peak(const unipool_memory *memory, CUmemPool_attribute which, uint64_t joint) {
  return unipool_max(unipool_pool_counter(memory->pool, which, memory->in_segments_peak),
                     unipool_max(unipool_pool_counter(memory->default_pool, which, 0), joint));
}

unipool_totals unipool_memory_peaks(const unipool_memory *memory) {
  return (unipool_totals){
      peak(memory, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, memory->joint_reserved_peak),
      peak(memory, CU_MEMPOOL_ATTR_USED_MEM_HIGH, memory->joint_used_peak)};
}

static CUresult reset_peaks_of(CUmemoryPool pool) {
  if (!pool || unipool_cuda.version < 11030) return CUDA_SUCCESS;
  cuuint64_t zero = 0;
  CUresult result = unipool_cuda.pool_set(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, &zero);
  return result ? result : unipool_cuda.pool_set(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH, &zero);
}

unipool_status unipool_memory_reset_peaks(unipool_memory *memory) {
  memory->in_segments_peak = memory->in_segments;
  memory->joint_reserved_peak = memory->joint_used_peak = 0;
  CUresult result = reset_peaks_of(memory->pool);
  if (!result) result = reset_peaks_of(memory->default_pool);
  return unipool_driver_status(result, "resetting the pool's peaks");
}

uint64_t unipool_memory_room(const unipool_memory *memory) {
  /* The system makes room by dropping its caches, so what it calls free says little. */
  if (memory->on_the_host)
    return unipool_excess(memory->total, unipool_memory_totals(memory).reserved);
  size_t free_bytes = 0;
  size_t total = 0;
  return unipool_cuda.memory_info(&free_bytes, &total) ? memory->device->total : free_bytes;
}

CUresult unipool_memory_allow_reuse(const unipool_memory *memory, unipool_reuse reuse) {
  CUmemoryPool pool = memory->pool;
  int finished = reuse != UNIPOOL_NO_REUSE;
  int any = reuse == UNIPOOL_ANY_REUSE;
  CUresult result =
      unipool_cuda.pool_set(pool, CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC, &finished);
  if (!result)
    result =
        unipool_cuda.pool_set(pool, CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES, &finished);
  if (!result)
    result = unipool_cuda.pool_set(pool, CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, &any);
  return result;
}

void unipool_pool_discard(CUdeviceptr address, CUstream stream) {
  if (unipool_cuda.pool_free(address, stream)) unipool_cuda.pool_free(address, stream);
}

/* The policies are set each time, since another of the pool's users may have changed them. A query
 * shows that the memory is ready, and unlike a synchronization it releases nothing. */
static CUresult take_from_pool(const unipool_memory *memory, CUdeviceptr *address, size_t size,
                               CUstream stream) {
  bool confining = memory->confining;
  CUresult result =
      unipool_memory_allow_reuse(memory, confining ? UNIPOOL_NO_REUSE : UNIPOOL_FINISHED_REUSE);
  if (!result) result = unipool_cuda.pool_alloc(address, size, memory->pool, stream);
  if (!confining) unipool_memory_allow_reuse(memory, UNIPOOL_ANY_REUSE);
  if (result) return result;
  while ((result = unipool_cuda.stream_query(stream)) == CUDA_ERROR_NOT_READY) sched_yield();
  if (result) unipool_pool_discard(*address, stream);
  return result;
}

/* By itself the driver moves idle memory between pools only on a device that is full. */
static void draw_on_default_pool(const unipool_memory *memory, size_t size) {
  unipool_totals default_pool = totals_of(memory->default_pool, 0);
  if (default_pool.reserved - default_pool.used < UNIPOOL_GRANULE) return;
  unipool_totals own = totals_of(memory->pool, 0);
  uint64_t growth =
      unipool_round_up(unipool_excess(size, own.reserved - own.used), UNIPOOL_GRANULE);
  if (growth)
    unipool_cuda.pool_trim(memory->default_pool, unipool_excess(default_pool.reserved, growth));
}

static CUresult count_allocated(unipool_memory *memory, unipool_segment *segment,
                                CUdeviceptr address) {
  segment->address = address;
  memory->in_segments += segment->size;
  unipool_peak_raise(&memory->in_segments_peak, memory->in_segments);
  unipool_memory_note_peaks(memory);
  return CUDA_SUCCESS;
}

static CUresult allocate_from_pool(unipool_memory *memory, unipool_segment *segment,
                                   CUstream stream) {
  CUdeviceptr address = 0;
  draw_on_default_pool(memory, segment->size);
  CUresult result = take_from_pool(memory, &address, segment->size, stream);
  return result ? result : count_allocated(memory, segment, address);
}

static CUresult free_to_pool(unipool_memory *memory, const unipool_segment *segment,
                             CUstream stream) {
  CUresult result = unipool_cuda.pool_free(segment->address, stream);
  if (!result) memory->in_segments -= segment->size;
  return result;
}

static CUresult allocate_plain(unipool_memory *memory, unipool_segment *segment, CUstream stream) {
  (void)stream;
  CUdeviceptr address = 0;
  CUresult result = memory->managed
                        ? unipool_cuda.managed_alloc(&address, segment->size, CU_MEM_ATTACH_GLOBAL)
                        : unipool_cuda.plain_alloc(&address, segment->size);
  return result ? result : count_allocated(memory, segment, address);
}

static CUresult free_plain(unipool_memory *memory, const unipool_segment *segment,
                           CUstream stream) {
  (void)stream;
  CUresult result = unipool_cuda.plain_free(segment->address);
  if (!result) memory->in_segments -= segment->size;
  return result;
}

const unipool_source unipool_pool_source = {allocate_from_pool, free_to_pool};
const unipool_source unipool_plain_source = {allocate_plain, free_plain, .free_waits = true};
const unipool_source unipool_counted_source = {0};

CUresult unipool_memory_sync_own_stream(const unipool_memory *memory) {
  return unipool_cuda.stream_sync(memory->device->own_stream);
}

unipool_status unipool_memory_trim(const unipool_memory *memory, uint64_t keep) {
  if (!memory->pool) return UNIPOOL_OK;
  unipool_memory_sync_own_stream(memory);
  CUresult result = unipool_cuda.pool_trim(memory->pool, keep);
  if (!result && memory->default_pool) result = unipool_cuda.pool_trim(memory->default_pool, 0);
  return unipool_driver_status(result, "trimming the pool");
}

void unipool_memory_trim_default_pool(const unipool_memory *memory) {
  unipool_totals default_pool = totals_of(memory->default_pool, 0);
  size_t idle = (default_pool.reserved - default_pool.used) / UNIPOOL_GRANULE * UNIPOOL_GRANULE;
  unipool_memory other = {.device = memory->device, .pool = memory->default_pool};
  if (idle && !unipool_memory_reserve(&other, idle))
    unipool_cuda.pool_trim(memory->default_pool, 0);
}

CUresult unipool_memory_reserve(const unipool_memory *memory, uint64_t bytes) {
  CUdeviceptr address = 0;
  CUresult result = take_from_pool(memory, &address, bytes, memory->device->own_stream);
  if (!result) unipool_pool_discard(address, memory->device->own_stream);
  unipool_memory_sync_own_stream(memory);
  return result;
}
