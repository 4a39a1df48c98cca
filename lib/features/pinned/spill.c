/* The `spill` option: host memory in place of a device's, when that has run out. */
#include "lib/core/api/request.h"
#include "lib/core/heap/table.h"
#include "lib/core/support/message.h"
#include "lib/core/support/options.h"

/* Freeing it would wait for the device, so that is left to the next spill or trim. */
static void give_to_host_pool(unipool_block *block) {
  unipool_trace_free(block, UNIPOOL_NO_STREAM);
  unipool_lane_lock(block->lane);
  unipool_count_remove(block);
  unipool_block_mark_free(block);
  unipool_lane_unlock(block->lane);
  unipool_heap *heap = &unipool_host_pool->heap;
  unipool_heap_restore_chunk(heap, block, &heap->fenced, 0);
}

static CUresult free_spilled(unipool_backing *backing, const unipool_chunk *chunk,
                             CUstream stream) {
  (void)stream;
  give_to_host_pool(chunk->handle);
  backing->spilled -= chunk->size;
  return CUDA_SUCCESS;
}

static const unipool_source spill_source = {.free = free_spilled, .spills = true};

static unipool_status borrow(unipool_pool_state *pool, const unipool_request *request,
                             const unipool_need *need, unipool_block **block) {
  void *ptr;
  if (unipool_adapter_host_alloc(&ptr, need->size, request->owner, UNIPOOL_REUSE_NEVER,
                                 request->device))
    return UNIPOOL_OUT_OF_MEMORY;
  /* Out of the table, nobody can free it as host memory. */
  unipool_block *lent = unipool_table_claim_on_host(ptr);
  unipool_table_remove(lent);
  unipool_chunk chunk = {.address = (uintptr_t)ptr,
                         .size = need->size,
                         .source = &spill_source,
                         .tier = UNIPOOL_SINGLE,
                         .handle = lent};
  if ((*block = unipool_heap_grow(&pool->heap, &chunk, need, false))) return UNIPOOL_OK;
  give_to_host_pool(lent);
  return unipool_fail_host_memory();
}

static unipool_status spill(unipool_pool_state *pool, const unipool_request *request,
                            const unipool_need *need, unipool_block **block) {
  uint64_t allowed = unipool_option_bytes(UNIPOOL_OPTION_SPILL, pool->device->total);
  uint64_t spilled = pool->backing.spilled;
  do {
    if (spilled + need->size > allowed) return UNIPOOL_OUT_OF_MEMORY;
  } while (!atomic_compare_exchange_weak(&pool->backing.spilled, &spilled, spilled + need->size));
  unipool_status status = borrow(pool, request, need, block);
  if (status) {
    pool->backing.spilled -= need->size;
  } else if (!pool->shortages.spills++) {
    unipool_warn(
        "device %d is full: spilling %s of %s's to host memory. It stays there until it is freed, "
        "and all work on it is much slower; the statistics say whose is still there",
        pool->device->ordinal, UNIPOOL_BYTES(need->size), unipool_owner_name(request->owner));
  }
  return status;
}

__attribute__((constructor)) static void join_core(void) { unipool_features.pinned.spill = spill; }
