/* The sender's side of IPC: exports a block, for another process to map. */
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "lib/core/api/inspect.h"
#include "lib/core/policy/features.h"
#include "lib/core/sources/choice.h"
#include "lib/core/support/message.h"
#include "lib/core/support/options.h"
#include "lib/core/support/owners.h"

_Static_assert(sizeof(CUuuid) == sizeof((unipool_export *)0)->gpu &&
                   sizeof(CUmemPoolPtrExportData) == sizeof((unipool_export *)0)->for_driver,
               "an export holds the driver's own structs");

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic uint64_t have_descriptors;
static int descriptors[UNIPOOL_MAX_DEVICES];

/* A child that kept one would keep the pool's memory on the device after our exit. */
static void close_descriptors(void) {
  for (uint64_t left = atomic_exchange(&have_descriptors, 0); left; left &= left - 1) {
    close(descriptors[__builtin_ctzll(left)]);
  }
}

static CUresult export_pool(const unipool_memory *memory, int *descriptor) {
  int ordinal = memory->device->ordinal;
  CUresult result = CUDA_SUCCESS;
  pthread_mutex_lock(&lock);
  if (!(have_descriptors & unipool_device_bit(ordinal)) &&
      !(result = unipool_cuda.pool_export(&descriptors[ordinal], memory->pool,
                                          CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0))) {
    fcntl(descriptors[ordinal], F_SETFD, FD_CLOEXEC);
    if (!have_descriptors) pthread_atfork(NULL, NULL, close_descriptors);
    have_descriptors |= unipool_device_bit(ordinal);
  }
  *descriptor = descriptors[ordinal];
  pthread_mutex_unlock(&lock);
  return result;
}

#define REMEDY "; set UNIPOOL_POOL=mapped"

/* The driver never returns pool memory that was exported, so later segments come from pages. Not
 * where the program has chosen the pool, or has a library that can share nothing else. */
static void change_to_pages(unipool_pool_state *pool) {
  if (unipool_option_value(UNIPOOL_OPTION_POOL) != UNIPOOL_POOL_AUTO || unipool_unrouted_named())
    return;
  unipool_slow_path_lock(pool);
  if (!unipool_memory_has_used_pages(&pool->memory))
    unipool_memory_use_pages(&pool->memory, "the process has sent memory to another");
  unipool_slow_path_unlock(pool);
}

static unipool_status export_segment(unipool_pool_state *pool, unipool_segment *segment,
                                     unipool_export *exported, int *descriptor) {
  if (!pool->memory.exportable) {
    return unipool_fail(UNIPOOL_UNSUPPORTED, "the pool of device %d cannot be exported" REMEDY,
                        pool->device->ordinal);
  }
  if (segment->size > UNIPOOL_LARGEST_EXPORT) {
    return unipool_fail(UNIPOOL_UNSUPPORTED,
                        "it lies in an allocation of %s, and the driver's pool cannot send one of "
                        "over %s" REMEDY,
                        UNIPOOL_BYTES(segment->size), UNIPOOL_BYTES(UNIPOOL_LARGEST_EXPORT));
  }
  unipool_scope scope;
  CUmemPoolPtrExportData data = {{0}};
  UNIPOOL_TRY(unipool_pool_enter(pool, &scope));
  CUresult result = export_pool(&pool->memory, descriptor);
  if (!result) result = unipool_cuda.pointer_export(&data, segment->address);
  /* Without a cache the segment goes back to the driver's pool, where pages could not have it. */
  if (!result && segment->kind != UNIPOOL_SINGLE) change_to_pages(pool);
  unipool_scope_leave(&scope);
  UNIPOOL_TRY(unipool_driver_status(result, "exporting memory"));
  unipool_heap_note_export(&pool->heap, segment);
  exported->segment = segment->address;
  memcpy(exported->for_driver, &data, sizeof data);
  return UNIPOOL_OK;
}

/* It only names the block's pages. A receiver asks for their descriptors when it maps them. */
static unipool_status export_pages(const unipool_pool_state *pool, const unipool_segment *segment,
                                   unipool_block_info block, unipool_export *exported) {
  if (!unipool_memory_pages(&pool->memory, segment->region)->properties.requestedHandleTypes) {
    return unipool_fail(UNIPOOL_UNSUPPORTED,
                        "device %d cannot export mapped pages; set UNIPOOL_POOL=plain",
                        block.device);
  }
  const unipool_view *view = segment->handle;
  uint64_t offset = (uintptr_t)block.ptr - view->address;
  exported->view = view->number;
  exported->page_size = view->page_size;
  exported->slot = offset / view->page_size;
  exported->pages = (offset + block.size - 1) / view->page_size + 1 - exported->slot;
  exported->segment = unipool_view_address(view, exported->slot);
  return UNIPOOL_OK;
}

unipool_status unipool_adapter_export(const void *address, unipool_export *exported,
                                      int *descriptor) {
  unipool_block *claimed = unipool_claim_around(address);
  if (!claimed) return unipool_fail(UNIPOOL_INVALID_POINTER, "the memory is not unipool's");
  unipool_segment *segment = claimed->segment;
  unipool_block_info block = unipool_block_describe(claimed);
  const unipool_memory *memory = &unipool_pool_numbered(block.device)->memory;
  bool asleep = unipool_memory_sleeps(memory, segment->region);
  if (segment->region && !asleep) claimed->sent = claimed->needs_marker = true;
  unipool_block_publish(claimed);
  if (asleep) return unipool_features.regions.refuse(segment->region);
  unipool_pool_state *pool = unipool_pool_started(block.device);
  if (!pool) return unipool_fail(UNIPOOL_INVALID_POINTER, "the memory is not a device's");
  if (segment->source->spills) {
    return unipool_fail(UNIPOOL_UNSUPPORTED,
                        "the memory has been spilled to the host; make room and send a clone");
  }
  if (segment->source == &unipool_plain_source && !pool->memory.managed)
    return unipool_fail(UNIPOOL_INVALID_POINTER, "the memory is plain memory");

  CUuuid gpu;
  UNIPOOL_TRY(unipool_driver_status(unipool_cuda.device_uuid(&gpu, block.device), "naming a GPU"));
  *exported = (unipool_export){.device = block.device};
  memcpy(exported->gpu, &gpu, sizeof gpu);
  *descriptor = -1;
  return segment->source == &unipool_mapped_source || segment->region
             ? export_pages(pool, segment, block, exported)
             : export_segment(pool, segment, exported, descriptor);
}
