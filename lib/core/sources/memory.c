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

unipool_totals unipool_pool_totals(CUmemoryPool pool, uint64_t otherwise) {
  uint64_t used = unipool_pool_counter(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, otherwise);
  uint64_t reserved = unipool_pool_counter(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, used);
  return (unipool_totals){unipool_max(reserved, used), used};
}

static uint64_t outside_pages(const unipool_memory *memory) {
  return unipool_excess(memory->in_segments, memory->pages.in_segments);
}

unipool_totals unipool_memory_in_regions(const unipool_memory *memory) {
  unipool_totals sum = {0};
  for (int region = memory->last_region; region; region--) {
    const unipool_pages *pages = &memory->regions[region];
    if (pages->asleep) continue;
    uint64_t used = pages->in_segments;
    sum.reserved += unipool_max(pages->bytes, used);
    sum.used += used;
  }
  return sum;
}

unipool_totals unipool_memory_totals(const unipool_memory *memory) {
  unipool_totals own = unipool_pool_totals(memory->pool, outside_pages(memory));
  unipool_totals default_pool = unipool_pool_totals(memory->default_pool, 0);
  uint64_t plain = memory->plain;
  uint64_t in_pages = memory->pages.in_segments;
  unipool_totals regions = unipool_memory_in_regions(memory);
  return (unipool_totals){own.reserved + default_pool.reserved + regions.reserved + plain +
                              unipool_max(memory->pages.bytes, in_pages),
                          own.used + default_pool.used + regions.used + plain + in_pages};
}

uint64_t unipool_memory_reserved(const unipool_memory *memory) {
  return memory->pages.bytes + unipool_pool_counter(memory->pool,
                                                    CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT,
                                                    outside_pages(memory));
}

uint64_t unipool_memory_idle_in_pools(const unipool_memory *memory) {
  unipool_totals own = unipool_pool_totals(memory->pool, 0);
  unipool_totals default_pool = unipool_pool_totals(memory->default_pool, 0);
  return own.reserved - own.used + default_pool.reserved - default_pool.used;
}

void unipool_memory_note_peaks(unipool_memory *memory) {
  if (!memory->plain && !memory->pages.bytes && !memory->last_region &&
      !unipool_pool_counter(memory->default_pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, 0))
    return;
  unipool_totals totals = unipool_memory_totals(memory);
  unipool_peak_raise(&memory->joint_reserved_peak, totals.reserved);
  unipool_peak_raise(&memory->joint_used_peak, totals.used);
}

static uint64_t peak(const unipool_memory *memory, CUmemPool_attribute which, uint64_t joint) {
  uint64_t of_pools = unipool_max(unipool_pool_counter(memory->pool, which, 0),
                                  unipool_pool_counter(memory->default_pool, which, 0));
  return unipool_max(of_pools, unipool_max(memory->in_segments_peak, joint));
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
  unipool_memory_note_peaks(memory);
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
CUresult unipool_memory_take_from_pool(const unipool_memory *memory, CUdeviceptr *address,
                                       size_t size, CUstream stream) {
  bool confining = memory->reuse_is_off;
  CUresult result =
      unipool_memory_allow_reuse(memory, confining ? UNIPOOL_NO_REUSE : UNIPOOL_FINISHED_REUSE);
  if (!result) result = unipool_cuda.pool_alloc(address, size, memory->pool, stream);
  if (!confining) unipool_memory_allow_reuse(memory, UNIPOOL_ANY_REUSE);
  if (result) return result;
  while ((result = unipool_cuda.stream_query(stream)) == CUDA_ERROR_NOT_READY) sched_yield();
  if (result) unipool_pool_discard(*address, stream);
  return result;
}

CUresult unipool_memory_sync_own_stream(const unipool_memory *memory) {
  return unipool_cuda.stream_sync(memory->device->own_stream);
}

unipool_status unipool_memory_trim(unipool_memory *memory, uint64_t keep) {
  CUresult result = CUDA_SUCCESS;
  for (int region = memory->last_region; region && !result; region--) {
    if (!memory->regions[region].asleep) result = unipool_pages_trim(&memory->regions[region], 0);
  }
  keep = unipool_excess(keep, unipool_memory_in_regions(memory).reserved);
  if (!result && memory->pool) {
    unipool_memory_sync_own_stream(memory);
    result = unipool_cuda.pool_trim(memory->pool, unipool_excess(keep, memory->pages.bytes));
  }
  if (!result && memory->default_pool) result = unipool_cuda.pool_trim(memory->default_pool, 0);
  if (!result && unipool_memory_has_used_pages(memory)) {
    uint64_t in_pool = unipool_memory_reserved(memory) - memory->pages.bytes;
    result = unipool_pages_trim(&memory->pages, unipool_excess(keep, in_pool));
  }
  return unipool_driver_status(result, "trimming the pool");
}

CUresult unipool_memory_open_to_peer(unipool_memory *memory, int peer) {
  CUmemAccessDesc access = {{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = peer},
                            CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUresult result = unipool_pages_open_to(&memory->pages, peer);
  for (int region = memory->last_region; region && !result; region--)
    result = unipool_pages_open_to(&memory->regions[region], peer);
  if (result || !memory->pool || memory->managed) return result;
  return unipool_cuda.pool_set_access(memory->pool, &access, 1);
}

void unipool_memory_trim_default_pool(const unipool_memory *memory) {
  unipool_totals default_pool = unipool_pool_totals(memory->default_pool, 0);
  size_t idle = (default_pool.reserved - default_pool.used) / UNIPOOL_GRANULE * UNIPOOL_GRANULE;
  unipool_memory other = {.device = memory->device, .pool = memory->default_pool};
  if (idle && !unipool_memory_reserve_in_pool(&other, idle))
    unipool_cuda.pool_trim(memory->default_pool, 0);
}

CUresult unipool_memory_reserve_in_pool(const unipool_memory *memory, uint64_t bytes) {
  CUdeviceptr address = 0;
  CUresult result =
      unipool_memory_take_from_pool(memory, &address, bytes, memory->device->own_stream);
  if (!result) unipool_pool_discard(address, memory->device->own_stream);
  unipool_memory_sync_own_stream(memory);
  return result;
}

CUresult unipool_memory_reserve(unipool_memory *memory, uint64_t bytes) {
  if (!unipool_memory_is_mapped(memory)) return unipool_memory_reserve_in_pool(memory, bytes);
  CUresult result = CUDA_SUCCESS;
  while (!result && memory->pages.bytes < memory->pages.in_segments + bytes)
    result = unipool_pages_add(&memory->pages);
  if (!result) unipool_memory_note_peaks(memory);
  return result;
}
