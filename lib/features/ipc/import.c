/* The receiver's side of IPC: maps the segments that another process has exported. */
#include <stdlib.h>
#include <string.h>

#include "lib/core/cuda/device.h"
#include "lib/core/support/message.h"

/* Openings are counted, because the driver's first free unmaps a segment that was imported
 * twice. */
typedef struct mapping {
  struct mapping *next;
  uint64_t in_sender;
  CUdeviceptr address;
  uint64_t openings;
} mapping;

struct unipool_import {
  int device;
  CUmemoryPool pool;
  pthread_mutex_t lock;
  mapping *mappings;
};

static unipool_status find_gpu(const unipool_export *exported, int *ordinal) {
  UNIPOOL_TRY(unipool_driver_start());
  for (*ordinal = 0; *ordinal < unipool_cuda.devices; ++*ordinal) {
    CUuuid gpu;
    UNIPOOL_TRY(unipool_driver_status(unipool_cuda.device_uuid(&gpu, *ordinal), "naming a GPU"));
    if (!memcmp(&gpu, exported->gpu, sizeof gpu)) return UNIPOOL_OK;
  }
  return unipool_fail(UNIPOOL_UNAVAILABLE,
                      "the memory that was sent lies on a GPU that this process cannot see; "
                      "check CUDA_VISIBLE_DEVICES");
}

unipool_status unipool_adapter_open_pool(unipool_import **import, int *device,
                                         const unipool_export *any, int descriptor) {
  unipool_scope scope;
  UNIPOOL_TRY(find_gpu(any, device));
  UNIPOOL_TRY(unipool_device_enter(*device, &scope));
  unipool_import *opened = calloc(1, sizeof *opened);
  CUresult result = opened ? unipool_cuda.pool_import(&opened->pool, (void *)(intptr_t)descriptor,
                                                      CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0)
                           : CUDA_ERROR_OUT_OF_MEMORY;
  unipool_scope_leave(&scope);
  if (result) {
    free(opened);
    return unipool_driver_status(result, "opening another process's pool");
  }
  opened->device = *device;
  pthread_mutex_init(&opened->lock, NULL);
  *import = opened;
  return UNIPOOL_OK;
}

void unipool_adapter_close_pool(unipool_import *import) {
  unipool_scope scope;
  if (unipool_device_enter(import->device, &scope)) return;
  unipool_cuda.pool_destroy(import->pool);
  unipool_scope_leave(&scope);
  free(import);
}

/* Where the segment's mapping is, or would be added. */
static mapping **place_of(unipool_import *import, const unipool_export *exported) {
  mapping **place = &import->mappings;
  while (*place && (*place)->in_sender != exported->segment) place = &(*place)->next;
  return place;
}

static CUresult add_mapping(const unipool_import *import, const unipool_export *exported,
                            mapping **place) {
  CUmemPoolPtrExportData data;
  memcpy(&data, exported->for_driver, sizeof data);
  mapping *added = calloc(1, sizeof *added);
  if (!added) return CUDA_ERROR_OUT_OF_MEMORY;
  added->in_sender = exported->segment;
  CUresult result = unipool_cuda.pointer_import(&added->address, import->pool, &data);
  if (result) {
    free(added);
  } else {
    *place = added;
  }
  return result;
}

unipool_status unipool_adapter_open_segment(unipool_import *import, const unipool_export *exported,
                                            void **segment) {
  unipool_scope scope;
  UNIPOOL_TRY(unipool_device_enter(import->device, &scope));
  pthread_mutex_lock(&import->lock);
  mapping **place = place_of(import, exported);
  CUresult result = *place ? CUDA_SUCCESS : add_mapping(import, exported, place);
  if (!result) {
    (*place)->openings++;
    *segment = (void *)(*place)->address;
  }
  pthread_mutex_unlock(&import->lock);
  unipool_scope_leave(&scope);
  return unipool_driver_status(result, "mapping another process's memory");
}

/* Closing plain memory waits for the device, which programs rely on. Closing a pool's does not. */
unipool_status unipool_adapter_close_segment(unipool_import *import,
                                             const unipool_export *exported) {
  unipool_scope scope;
  UNIPOOL_TRY(unipool_adapter_await_device(import->device));
  UNIPOOL_TRY(unipool_device_enter(import->device, &scope));
  pthread_mutex_lock(&import->lock);
  mapping **place = place_of(import, exported);
  mapping *open = *place;
  CUresult result = open ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
  if (open && !--open->openings) {
    result = unipool_cuda.plain_free(open->address);
    *place = open->next;
    free(open);
  }
  pthread_mutex_unlock(&import->lock);
  unipool_scope_leave(&scope);
  return unipool_driver_status(result, "closing another process's memory");
}
