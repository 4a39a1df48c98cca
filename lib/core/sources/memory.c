#include "lib/core/sources/memory.h"

#include <sched.h>

#include "lib/core/support/message.h"

uint64_t unipool_pool_counter(CUmemoryPool pool, CUmemPool_attribute which, uint64_t otherwise) {
  cuuint64_t value = 0;
  bool counted =
      pool && (unipool_cuda.version >= 11030 || which == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD);
  return counted && !unipool_cuda.pool_get(pool, which, &value) ? value : otherwise;
}

CUresult unipool_backing_set_threshold(const unipool_backing *backing, cuuint64_t threshold) {
  CUresult result = CUDA_SUCCESS;
  if (backing->pool)
    result = unipool_cuda.pool_set(backing->pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold);
  if (!result && backing->beside)
    result = unipool_cuda.pool_set(backing->beside, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold);
  return result;
}

static unipool_totals totals_of(CUmemoryPool pool, uint64_t known) {
  uint64_t used = unipool_pool_counter(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, known);
  uint64_t reserved = unipool_pool_counter(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, used);
  return (unipool_totals){unipool_max(reserved, used), used};
}

unipool_totals unipool_backing_totals(const unipool_backing *backing) {
  unipool_totals own = totals_of(backing->pool, backing->on_card);
  unipool_totals beside = totals_of(backing->beside, 0);
  uint64_t plain = backing->plain;
  return (unipool_totals){own.reserved + beside.reserved + plain, own.used + beside.used + plain};
}

void unipool_backing_note_peaks(unipool_backing *backing) {
  if (!backing->plain &&
      !unipool_pool_counter(backing->beside, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, 0))
    return;
  unipool_totals totals = unipool_backing_totals(backing);
  unipool_peak_raise(&backing->joint_reserved_peak, totals.reserved);
  unipool_peak_raise(&backing->joint_used_peak, totals.used);
}

static uint64_t peak(const unipool_backing *backing, CUmemPool_attribute which, uint64_t joint) {
  return unipool_max(unipool_pool_counter(backing->pool, which, backing->on_card_peak),
                     unipool_max(unipool_pool_counter(backing->beside, which, 0), joint));
}

unipool_totals unipool_backing_peaks(const unipool_backing *backing) {
  return (unipool_totals){
      peak(backing, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, backing->joint_reserved_peak),
      peak(backing, CU_MEMPOOL_ATTR_USED_MEM_HIGH, backing->joint_used_peak)};
}

static CUresult reset_peaks_of(CUmemoryPool pool) {
  if (!pool || unipool_cuda.version < 11030) return CUDA_SUCCESS;
  cuuint64_t zero = 0;
  CUresult result = unipool_cuda.pool_set(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, &zero);
  return result ? result : unipool_cuda.pool_set(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH, &zero);
}

unipool_status unipool_backing_reset_peaks(unipool_backing *backing) {
  backing->on_card_peak = backing->on_card;
  backing->joint_reserved_peak = backing->joint_used_peak = 0;
  CUresult result = reset_peaks_of(backing->pool);
  if (!result) result = reset_peaks_of(backing->beside);
  return unipool_driver_status(result, "resetting the pool's peaks");
}

uint64_t unipool_backing_room(const unipool_backing *backing) {
  /* The system makes room by dropping its caches, so what it calls free says little. */
  if (backing->on_the_host)
    return unipool_excess(backing->total, unipool_backing_totals(backing).reserved);
  size_t free_bytes = 0;
  size_t total = 0;
  return unipool_cuda.memory_info(&free_bytes, &total) ? backing->device->total : free_bytes;
}

CUresult unipool_backing_allow_reuse(const unipool_backing *backing, unipool_reuse reuse) {
  CUmemoryPool pool = backing->pool;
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

/* For memory that has no record to be kept in, so a second try is all that can save it. */
static void discard(CUdeviceptr address, CUstream stream) {
  if (unipool_cuda.pool_free(address, stream)) unipool_cuda.pool_free(address, stream);
}

/* A query shows that the memory is ready, and unlike a synchronization it releases nothing. */
static CUresult take_from_pool(const unipool_backing *backing, CUdeviceptr *address, size_t size,
                               CUstream stream) {
  bool confining = backing->confining;
  CUresult result =
      confining ? CUDA_SUCCESS : unipool_backing_allow_reuse(backing, UNIPOOL_FINISHED_REUSE);
  if (!result) result = unipool_cuda.pool_alloc(address, size, backing->pool, stream);
  if (!confining) unipool_backing_allow_reuse(backing, UNIPOOL_ANY_REUSE);
  if (result) return result;
  while ((result = unipool_cuda.stream_query(stream)) == CUDA_ERROR_NOT_READY) sched_yield();
  if (result) discard(*address, stream);
  return result;
}

/* By itself the driver moves idle memory between pools only on a card that is full. */
static void draw_on_default_pool(const unipool_backing *backing, size_t size) {
  unipool_totals beside = totals_of(backing->beside, 0);
  if (beside.reserved - beside.used < UNIPOOL_GRANULE) return;
  unipool_totals own = totals_of(backing->pool, 0);
  uint64_t growth =
      unipool_round_up(unipool_excess(size, own.reserved - own.used), UNIPOOL_GRANULE);
  if (growth) unipool_cuda.pool_trim(backing->beside, unipool_excess(beside.reserved, growth));
}

static CUresult count_allocated(unipool_backing *backing, unipool_chunk *chunk,
                                CUdeviceptr address) {
  chunk->address = address;
  backing->on_card += chunk->size;
  unipool_peak_raise(&backing->on_card_peak, backing->on_card);
  unipool_backing_note_peaks(backing);
  return CUDA_SUCCESS;
}

static CUresult allocate_from_pool(unipool_backing *backing, unipool_chunk *chunk,
                                   CUstream stream) {
  CUdeviceptr address = 0;
  draw_on_default_pool(backing, chunk->size);
  CUresult result = take_from_pool(backing, &address, chunk->size, stream);
  return result ? result : count_allocated(backing, chunk, address);
}

static CUresult free_to_pool(unipool_backing *backing, const unipool_chunk *chunk,
                             CUstream stream) {
  CUresult result = unipool_cuda.pool_free(chunk->address, stream);
  if (!result) backing->on_card -= chunk->size;
  return result;
}

static CUresult allocate_plain(unipool_backing *backing, unipool_chunk *chunk, CUstream stream) {
  (void)stream;
  CUdeviceptr address = 0;
  CUresult result = backing->managed
                        ? unipool_cuda.managed_alloc(&address, chunk->size, CU_MEM_ATTACH_GLOBAL)
                        : unipool_cuda.plain_alloc(&address, chunk->size);
  return result ? result : count_allocated(backing, chunk, address);
}

static CUresult free_plain(unipool_backing *backing, const unipool_chunk *chunk, CUstream stream) {
  (void)stream;
  CUresult result = unipool_cuda.plain_free(chunk->address);
  if (!result) backing->on_card -= chunk->size;
  return result;
}

const unipool_source unipool_pool_source = {allocate_from_pool, free_to_pool};
const unipool_source unipool_plain_source = {allocate_plain, free_plain, .free_waits = true};
const unipool_source unipool_counted_source = {0};

CUresult unipool_backing_settle(const unipool_backing *backing) {
  return unipool_cuda.stream_sync(backing->device->own_stream);
}

unipool_status unipool_backing_trim(const unipool_backing *backing, uint64_t keep) {
  if (!backing->pool) return UNIPOOL_OK;
  unipool_backing_settle(backing);
  CUresult result = unipool_cuda.pool_trim(backing->pool, keep);
  if (!result && backing->beside) result = unipool_cuda.pool_trim(backing->beside, 0);
  return unipool_driver_status(result, "trimming the pool");
}

void unipool_backing_trim_beside(const unipool_backing *backing) {
  unipool_totals beside = totals_of(backing->beside, 0);
  size_t idle = (beside.reserved - beside.used) / UNIPOOL_GRANULE * UNIPOOL_GRANULE;
  unipool_backing other = {.device = backing->device, .pool = backing->beside};
  if (idle && !unipool_backing_reserve(&other, idle)) unipool_cuda.pool_trim(backing->beside, 0);
}

CUresult unipool_backing_reserve(const unipool_backing *backing, uint64_t bytes) {
  CUdeviceptr address = 0;
  CUresult result = take_from_pool(backing, &address, bytes, backing->device->own_stream);
  if (!result) discard(address, backing->device->own_stream);
  unipool_backing_settle(backing);
  return result;
}
