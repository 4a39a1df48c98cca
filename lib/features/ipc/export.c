/* The sender's side of IPC: exports a segment, for another process to map. */
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "lib/core/api/inspect.h"
#include "lib/core/policy/pool.h"
#include "lib/core/support/message.h"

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

static unipool_segment *segment_of(const void *address, int *ordinal) {
  unipool_block *block = unipool_claim_around(address);
  if (!block) return NULL;
  unipool_segment *segment = block->segment;
  *ordinal = block->device;
  unipool_block_publish(block);
  return segment;
}

unipool_status unipool_adapter_export(const void *address, unipool_export *exported,
                                      int *descriptor) {
  int ordinal;
  unipool_segment *segment = segment_of(address, &ordinal);
  if (!segment) return unipool_fail(UNIPOOL_INVALID_POINTER, "the memory is not unipool's");
  if (segment->source->spills)
    return unipool_fail(UNIPOOL_UNSUPPORTED, "the memory has been spilled to the host");
  if (segment->size > UNIPOOL_LARGEST_EXPORT) {
    return unipool_fail(UNIPOOL_UNSUPPORTED,
                        "it lies in an allocation of %s, and the driver cannot send one of over %s",
                        UNIPOOL_BYTES(segment->size), UNIPOOL_BYTES(UNIPOOL_LARGEST_EXPORT));
  }
  unipool_pool_state *pool = unipool_pool_started(ordinal);
  if (!pool->memory.exportable)
    return unipool_fail(UNIPOOL_UNSUPPORTED, "the pool of device %d cannot be exported", ordinal);

  unipool_scope scope;
  CUuuid gpu;
  CUmemPoolPtrExportData data = {{0}};
  UNIPOOL_TRY(unipool_pool_enter(pool, &scope));
  CUresult result = export_pool(&pool->memory, descriptor);
  if (!result) result = unipool_cuda.device_uuid(&gpu, ordinal);
  if (!result) result = unipool_cuda.pointer_export(&data, segment->address);
  unipool_scope_leave(&scope);
  UNIPOOL_TRY(unipool_driver_status(result, "exporting memory"));
  unipool_heap_note_export(&pool->heap, segment);
  *exported = (unipool_export){.segment = segment->address, .device = ordinal};
  memcpy(exported->gpu, &gpu, sizeof gpu);
  memcpy(exported->for_driver, &data, sizeof data);
  return UNIPOOL_OK;
}

bool unipool_adapter_has_unexportable(void) {
  for (int ordinal = 0; ordinal < UNIPOOL_MAX_DEVICES && !unipool_forked; ordinal++) {
    const unipool_pool_state *pool = unipool_pool_started(ordinal);
    if (pool &&
        (!pool->memory.exportable || pool->memory.spilled || pool->heap.too_large_to_export))
      return true;
  }
  return false;
}
