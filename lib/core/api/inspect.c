#include "lib/core/api/inspect.h"

#include "lib/core/heap/table.h"
#include "lib/core/policy/pool.h"
#include "lib/core/sources/choice.h"
#include "lib/core/support/message.h"

bool unipool_adapter_find(void *ptr, unipool_block_info *info) {
  unipool_block *block = unipool_forked ? NULL : unipool_table_claim(ptr);
  if (!block) return false;
  *info = unipool_block_describe(block);
  unipool_block_publish(block);
  return true;
}

static void *start_of_block(const void *address) {
  for (int ordinal = 0; ordinal < unipool_cuda.devices; ordinal++) {
    unipool_pool_state *pool = unipool_pool_started(ordinal);
    uintptr_t start = pool ? unipool_heap_start_of(&pool->heap, (uintptr_t)address) : 0;
    if (start) return (void *)start;
  }
  return NULL;
}

unipool_block *unipool_claim_around(const void *address) {
  if (unipool_forked || !address) return NULL;
  unipool_block *block = unipool_table_claim(address);
  void *start = block ? NULL : start_of_block(address);
  return start ? unipool_table_claim(start) : block;
}

bool unipool_adapter_locate(const void *address, unipool_location *found) {
  unipool_block *block = unipool_claim_around(address);
  if (!block) return false;
  *found = (unipool_location){unipool_block_describe(block), UNIPOOL_PEEK(block->owner),
                              (void *)block->segment->address, block->segment->size};
  unipool_block_publish(block);
  return true;
}

typedef struct visitor {
  void (*visit)(const unipool_extent *, void *);
  void *argument;
} visitor;

static void show(const unipool_block *block, void *argument) {
  const visitor *to = argument;
  unipool_extent extent = {
      .segment = (void *)block->segment->address,
      .segment_size = block->segment->size,
      .size = block->size,
      .idle = block->list != NULL,
      .live = unipool_block_is_live(block),
      .plain = block->segment->source == &unipool_counted_source,
      .owner = UNIPOOL_PEEK(block->owner),
      .block = unipool_block_describe(block),
  };
  to->visit(&extent, to->argument);
}

void unipool_adapter_visit(void (*visit)(const unipool_extent *, void *), void *argument) {
  for (int ordinal = 0; ordinal < UNIPOOL_MAX_DEVICES && !unipool_forked; ordinal++) {
    unipool_pool_state *pool = unipool_pool_started(ordinal);
    if (pool) unipool_heap_visit(&pool->heap, show, &(visitor){visit, argument});
  }
}

unipool_status unipool_adapter_describe_driver(int *version, int *devices) {
  UNIPOOL_TRY(unipool_driver_start());
  *version = unipool_cuda.version;
  *devices = unipool_cuda.devices;
  return UNIPOOL_OK;
}

bool unipool_adapter_driver_too_old(void) {
  return unipool_cuda.version && unipool_cuda.version < 11020;
}

unipool_status unipool_adapter_describe_device(int device, char *name, int capacity,
                                               uint64_t *total, int *has_pools) {
  UNIPOOL_TRY(unipool_device_check(device));
  size_t bytes = 0;
  CUresult result = unipool_cuda.device_name(name, capacity, device);
  if (!result) result = unipool_cuda.device_total(&bytes, device);
  if (!result) result = unipool_device_has_pools(device, bytes, has_pools);
  *total = bytes;
  return unipool_driver_status(result, "describing a device");
}

/* As in the CUDA runtime, a thread with no context is on device 0. */
unipool_status unipool_adapter_current_device(int *device) {
  UNIPOOL_TRY(unipool_driver_start());
  CUcontext context = NULL;
  *device = 0;
  CUresult result = unipool_cuda.context_current(&context);
  if (!result && context) result = unipool_cuda.context_device(device);
  return unipool_driver_status(result, "finding the current device");
}

unipool_status unipool_adapter_pool_of(unipool_pool *pool, void *ptr) {
  UNIPOOL_TRY(unipool_driver_start());
  if (unipool_cuda.version < 11030) {
    return unipool_fail(UNIPOOL_UNSUPPORTED,
                        "a driver before CUDA 11.3 cannot name a pointer's pool");
  }
  *pool = NULL;
  return unipool_driver_status(
      unipool_cuda.pointer_attribute(pool, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, (uintptr_t)ptr),
      "finding a pointer's pool");
}
