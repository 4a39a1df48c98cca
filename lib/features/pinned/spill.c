/* The `spill` option: host memory in place of a device's, when that has run out. */
#include "lib/core/api/request.h"
#include "lib/core/heap/table.h"
#include "lib/core/support/message.h"
#include "lib/core/support/options.h"

/* Freeing it would wait for the device, so that is left to the next spill or trim. */
static void free_to_host_pool(unipool_block *block) {
  unipool_trace_free(block, UNIPOOL_NO_STREAM);
  unipool_cache_lock(block->cache);
  unipool_request_uncount(block);
  unipool_block_mark_free(block);
  unipool_cache_unlock(block->cache);
  unipool_heap *heap = &unipool_host_pool->heap;
  unipool_heap_restore_segment(heap, block, &heap->released, 0);
}

static CUresult free_spilled(unipool_memory *memory, const unipool_segment *segment,
                             CUstream stream) {
  (void)stream;
  free_to_host_pool(segment->handle);
  memory->spilled -= segment->size;
  return CUDA_SUCCESS;
}

static const unipool_source spill_source = {.free = free_spilled, .spills = true};

static unipool_status take_from_host_pool(unipool_pool_state *pool, const unipool_request *request,
                                          const unipool_lookup *lookup, unipool_block **block) {
  void *ptr;
  if (unipool_adapter_host_alloc(&ptr, lookup->size, request->owner, UNIPOOL_REUSE_NEVER,
                                 request->device))
    return UNIPOOL_OUT_OF_MEMORY;
  /* Out of the table, nobody can free it as host memory. */
  unipool_block *on_host = unipool_table_claim_on_host(ptr);
  unipool_table_remove(on_host);
  unipool_segment segment = {.address = (uintptr_t)ptr,
                             .size = lookup->size,
                             .source = &spill_source,
                             .kind = UNIPOOL_SINGLE,
                             .handle = on_host};
  if ((*block = unipool_heap_grow(&pool->heap, &segment, lookup, false))) return UNIPOOL_OK;
  free_to_host_pool(on_host);
  return unipool_fail_host_memory();
}

static unipool_status spill(unipool_pool_state *pool, const unipool_request *request,
                            const unipool_lookup *lookup, unipool_block **block) {
  uint64_t allowed = unipool_option_bytes(UNIPOOL_OPTION_SPILL, pool->device->total);
  uint64_t spilled = pool->memory.spilled;
  do {
    if (spilled + lookup->size > allowed) return UNIPOOL_OUT_OF_MEMORY;
  } while (!atomic_compare_exchange_weak(&pool->memory.spilled, &spilled, spilled + lookup->size));
  unipool_status status = take_from_host_pool(pool, request, lookup, block);
  if (status) {
    pool->memory.spilled -= lookup->size;
  } else if (!pool->oom.spills++) {
    unipool_warn(
        "device %d is full: spilling %s of %s's to host memory. It stays there until it is freed, "
        "and all work on it is much slower; the statistics say whose is still there",
        pool->device->ordinal, UNIPOOL_BYTES(lookup->size), unipool_owner_name(request->owner));
  }
  return status;
}

__attribute__((constructor)) static void register_feature(void) {
  unipool_features.pinned.spill = spill;
}
