#include "lib/core/sources/memory.h"

static void count_allocated(unipool_memory *memory, const unipool_segment *segment) {
  memory->in_segments += segment->size;
  unipool_peak_raise(&memory->in_segments_peak, memory->in_segments);
}

static CUresult count_from_driver(unipool_memory *memory, unipool_segment *segment,
                                  CUdeviceptr address) {
  segment->address = address;
  count_allocated(memory, segment);
  unipool_memory_note_peaks(memory);
  return CUDA_SUCCESS;
}

static bool has_idle_granule(unipool_totals totals) {
  return totals.reserved - totals.used >= UNIPOOL_GRANULE;
}

/* By itself the driver takes a pool's idle memory for other uses only on a device that is full. */
static void draw_on(CUmemoryPool pool, unipool_totals totals, uint64_t growth) {
  uint64_t keep = unipool_excess(totals.reserved, unipool_round_up(growth, UNIPOOL_GRANULE));
  if (growth) unipool_cuda.pool_trim(pool, keep);
}

/* The cudaMemPool_t */

static CUresult allocate_from_pool(unipool_memory *memory, unipool_segment *segment,
                                   CUstream stream) {
  unipool_totals other = unipool_pool_totals(memory->default_pool, 0);
  if (has_idle_granule(other)) {
    unipool_totals own = unipool_pool_totals(memory->pool, 0);
    draw_on(memory->default_pool, other, unipool_excess(segment->size, own.reserved - own.used));
  }
  CUdeviceptr address = 0;
  CUresult result = unipool_memory_take_from_pool(memory, &address, segment->size, stream);
  return result ? result : count_from_driver(memory, segment, address);
}

static CUresult free_to_pool(unipool_memory *memory, const unipool_segment *segment,
                             CUstream stream) {
  CUresult result = unipool_cuda.pool_free(segment->address, stream);
  if (!result) memory->in_segments -= segment->size;
  return result;
}

const unipool_source unipool_pool_source = {allocate_from_pool, free_to_pool};

/* Mapped pages */

static int index_of(const unipool_memory *memory, CUstream stream) {
  int index = UNIPOOL_PRIVATE_STREAMS - 1;
  while (index != UNIPOOL_ANY_STREAM && memory->device->private_streams[index] != stream) index--;
  return index;
}

static CUresult allocate_in(unipool_memory *memory, unipool_pages *pages, unipool_segment *segment,
                            int index) {
  const CUmemoryPool pools[] = {memory->pool, memory->default_pool};
  for (int each = 0; each < 2; each++) {
    unipool_totals other = unipool_pool_totals(pools[each], 0);
    if (has_idle_granule(other))
      draw_on(pools[each], other, unipool_mapped_growth(pages, segment->size, index));
  }
  return unipool_mapped_allocate(pages, segment, index);
}

static CUresult allocate_mapped(unipool_memory *memory, unipool_segment *segment, CUstream stream) {
  CUresult result = allocate_in(memory, &memory->pages, segment, index_of(memory, stream));
  return result ? result : count_from_driver(memory, segment, segment->address);
}

static bool place_mapped(unipool_memory *memory, unipool_segment *segment, CUstream stream) {
  bool placed = unipool_mapped_place(&memory->pages, segment, index_of(memory, stream));
  if (placed) count_allocated(memory, segment);
  return placed;
}

static CUresult free_mapped(unipool_memory *memory, const unipool_segment *segment,
                            CUstream stream) {
  int index = index_of(memory, stream);
  memory->in_segments -= segment->size;
  unipool_mapped_free(&memory->pages, segment, index,
                      index == UNIPOOL_ANY_STREAM ? 0 : memory->confined[index].freed_at);
  return CUDA_SUCCESS;
}

const unipool_source unipool_mapped_source = {allocate_mapped, free_mapped, place_mapped};

/* A region's pages. Nothing is confined there, and its segments are not in `in_segments`. */

static CUresult allocate_in_region(unipool_memory *memory, unipool_segment *segment,
                                   CUstream stream) {
  (void)stream;
  unipool_pages *pages = &memory->regions[segment->region];
  CUresult result = allocate_in(memory, pages, segment, UNIPOOL_ANY_STREAM);
  unipool_memory_note_peaks(memory);
  return result;
}

static bool place_in_region(unipool_memory *memory, unipool_segment *segment, CUstream stream) {
  (void)stream;
  unipool_pages *pages = &memory->regions[segment->region];
  return !pages->asleep && unipool_mapped_place(pages, segment, UNIPOOL_ANY_STREAM);
}

static CUresult free_in_region(unipool_memory *memory, const unipool_segment *segment,
                               CUstream stream) {
  (void)stream;
  unipool_mapped_free(&memory->regions[segment->region], segment, UNIPOOL_ANY_STREAM, 0);
  return CUDA_SUCCESS;
}

const unipool_source unipool_region_source = {allocate_in_region, free_in_region, place_in_region};

/* Plain memory */

static CUresult allocate_plain(unipool_memory *memory, unipool_segment *segment, CUstream stream) {
  (void)stream;
  CUdeviceptr address = 0;
  CUresult result = memory->managed
                        ? unipool_cuda.managed_alloc(&address, segment->size, CU_MEM_ATTACH_GLOBAL)
                        : unipool_cuda.plain_alloc(&address, segment->size);
  return result ? result : count_from_driver(memory, segment, address);
}

static CUresult free_plain(unipool_memory *memory, const unipool_segment *segment,
                           CUstream stream) {
  (void)stream;
  CUresult result = unipool_cuda.plain_free(segment->address);
  if (!result) memory->in_segments -= segment->size;
  return result;
}

const unipool_source unipool_plain_source = {allocate_plain, free_plain, .free_waits = true};
const unipool_source unipool_counted_source = {0};
