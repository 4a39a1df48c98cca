/* The receiver's side of IPC: maps the segments and pages that another process has exported. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/core/api/start.h"
#include "lib/core/cuda/marker.h"
#include "lib/core/support/clock.h"
#include "lib/core/support/message.h"
#include "lib/features/ipc/channel.h"

/* Tensors that lie in the same segment or pages share one. It ends with the last of them, so it
 * keeps nothing on the device that the sender has freed. */
typedef struct mapping {
  struct mapping *next;
  unipool_export of;
  CUdeviceptr address;
  uint64_t openings;
} mapping;

struct unipool_import {
  int device;
  CUmemoryPool pool;      /* NULL for mapped pages */
  int channel;            /* for those */
  _Atomic uint64_t users; /* its opener, and each mapping */
  pthread_mutex_t lock;
  mapping *mappings;
};

/* -1 if this process cannot see it. */
static unipool_status find_gpu(const unipool_export *exported, int *ordinal) {
  UNIPOOL_TRY(unipool_driver_start());
  for (*ordinal = unipool_cuda.devices - 1; *ordinal >= 0; --*ordinal) {
    CUuuid gpu;
    UNIPOOL_TRY(unipool_driver_status(unipool_cuda.device_uuid(&gpu, *ordinal), "naming a GPU"));
    if (!memcmp(&gpu, exported->gpu, sizeof gpu)) break;
  }
  return UNIPOOL_OK;
}

/* The sender's own number says nothing, since each process numbers the devices in its own way. */
static unipool_status choose_device(const unipool_export *exported, int *device) {
  int found;
  UNIPOOL_TRY(find_gpu(exported, &found));
  if (exported->pages && *device >= 0 && (*device != exported->device || found < 0))
    return unipool_device_check(*device);
  *device = found;
  if (found >= 0) return UNIPOOL_OK;
  return unipool_fail(UNIPOOL_UNAVAILABLE,
                      "the memory that was sent lies on a GPU that this process cannot see; "
                      "check CUDA_VISIBLE_DEVICES");
}

/* A receiver may have no pool, whose start would have done this. */
static unipool_status test_markers(int ordinal) {
  unipool_device *device;
  UNIPOOL_TRY(unipool_device_start(&device, ordinal));
  unipool_lock(&unipool_start_lock, UNIPOOL_RANK_POOL_START);
  unipool_marker_test(device);
  unipool_unlock(&unipool_start_lock, UNIPOOL_RANK_POOL_START);
  return UNIPOOL_OK;
}

static unipool_status take_descriptor(unipool_import *import, bool is_channel, int descriptor) {
  if (is_channel) {
    import->channel = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    if (import->channel >= 0) return UNIPOOL_OK;
    return unipool_fail(UNIPOOL_UNAVAILABLE, "too many files are open; check `ulimit -n`");
  }
  return unipool_driver_status(
      unipool_cuda.pool_import(&import->pool, (void *)(intptr_t)descriptor,
                               CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0),
      "opening another process's pool");
}

unipool_status unipool_adapter_open_pool(unipool_import **import, int *device,
                                         const unipool_export *any, int descriptor) {
  unipool_scope scope;
  UNIPOOL_TRY(choose_device(any, device));
  UNIPOOL_TRY(unipool_device_enter(*device, &scope));
  unipool_import *opened = calloc(1, sizeof *opened);
  unipool_status status = test_markers(*device);
  if (!opened) status = unipool_fail_host_memory();
  if (!status) status = take_descriptor(opened, any->pages, descriptor);
  unipool_scope_leave(&scope);
  if (status) {
    free(opened);
    return status;
  }
  opened->device = *device;
  opened->users = 1;
  pthread_mutex_init(&opened->lock, NULL);
  *import = opened;
  return UNIPOOL_OK;
}

void unipool_adapter_close_pool(unipool_import *import) {
  unipool_scope scope;
  if (--import->users || unipool_device_enter(import->device, &scope)) return;
  if (import->pool) {
    unipool_cuda.pool_destroy(import->pool);
  } else {
    close(import->channel);
  }
  unipool_scope_leave(&scope);
  free(import);
}

static unipool_status import_segment(const unipool_import *import, mapping *added) {
  CUmemPoolPtrExportData data;
  memcpy(&data, added->of.for_driver, sizeof data);
  return unipool_driver_status(unipool_cuda.pointer_import(&added->address, import->pool, &data),
                               "mapping another process's memory");
}

static CUresult map_page(const mapping *added, uint64_t slot, int descriptor) {
  CUmemGenericAllocationHandle page;
  CUresult result = unipool_cuda.page_import(&page, (void *)(intptr_t)descriptor,
                                             CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  if (result) return result;
  result = unipool_cuda.map(added->address + slot * added->of.page_size, added->of.page_size, 0,
                            page, 0);
  unipool_cuda.page_release(page); /* the mapping keeps it */
  return result;
}

static unipool_status check(const unipool_page_answer *answer, uint64_t expected) {
  if (answer->result == CUDA_ERROR_INVALID_VALUE)
    return unipool_fail(UNIPOOL_INVALID_POINTER, "the sender has freed the memory that it sent");
  if (!answer->result && (uint64_t)answer->count == expected) return UNIPOOL_OK;
  return unipool_fail(UNIPOOL_UNAVAILABLE,
                      "the sender's pages did not arrive (its CUDA result is %d); check "
                      "`ulimit -n` in both processes",
                      answer->result);
}

static unipool_status map_next_pages(int channel, const mapping *added, uint64_t *mapped) {
  const unipool_export *of = &added->of;
  unipool_page_request request = {of->device, of->view, of->slot + *mapped,
                                  unipool_min(of->pages - *mapped, UNIPOOL_PAGES_AT_A_TIME)};
  unipool_page_answer answer;
  if (!unipool_channel_ask(channel, &request, &answer))
    return unipool_fail(UNIPOOL_UNAVAILABLE, "the process that sent this GPU memory has ended");
  unipool_status status = check(&answer, request.count);
  for (int index = 0; index < answer.count && !status; index++) {
    CUresult result = map_page(added, *mapped, answer.descriptors[index]);
    status = unipool_driver_status(result, "mapping another process's page");
    *mapped += !result;
  }
  unipool_page_answer_close(&answer);
  return status;
}

static CUresult unmap_pages(const mapping *open, uint64_t mapped) {
  size_t page = open->of.page_size;
  CUresult result = CUDA_SUCCESS;
  for (uint64_t slot = 0; slot < mapped && !result; slot++)
    result = unipool_cuda.unmap(open->address + slot * page, page);
  return result ? result : unipool_cuda.address_free(open->address, open->of.pages * page);
}

static unipool_status import_pages(const unipool_import *import, mapping *added) {
  size_t size = added->of.pages * added->of.page_size;
  UNIPOOL_TRY(unipool_driver_status(unipool_cuda.address_reserve(&added->address, size, 0, 0, 0),
                                    "reserving addresses for another process's pages"));
  unipool_status status = UNIPOOL_OK;
  uint64_t mapped = 0;
  while (!status && mapped < added->of.pages)
    status = map_next_pages(import->channel, added, &mapped);
  CUmemAccessDesc access = {{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = import->device},
                            CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  if (!status) {
    status = unipool_driver_status(
        unipool_cuda.set_access(added->address, size, &access, 1),
        "giving the device access to the sender's GPU, which must be the same or a peer");
  }
  if (status) unmap_pages(added, mapped);
  return status;
}

/* Where the mapping is, or would be added. The driver's first free would unmap a segment that was
 * imported twice. */
static mapping **place_of(unipool_import *import, const unipool_export *exported) {
  mapping **place = &import->mappings;
  while (*place && ((*place)->of.segment != exported->segment ||
                    (*place)->of.view != exported->view || (*place)->of.pages != exported->pages))
    place = &(*place)->next;
  return place;
}

static unipool_status add_mapping(unipool_import *import, const unipool_export *exported,
                                  mapping **place) {
  mapping *added = malloc(sizeof *added);
  if (!added) return unipool_fail_host_memory();
  *added = (mapping){.of = *exported};
  unipool_status status = (import->pool ? import_segment : import_pages)(import, added);
  if (status) {
    free(added);
    return status;
  }
  *place = added;
  import->users++;
  return UNIPOOL_OK;
}

unipool_status unipool_adapter_open_segment(unipool_import *import, const unipool_export *exported,
                                            void **segment) {
  unipool_scope scope;
  UNIPOOL_TRY(unipool_device_enter(import->device, &scope));
  pthread_mutex_lock(&import->lock);
  mapping **place = place_of(import, exported);
  unipool_status status = *place ? UNIPOOL_OK : add_mapping(import, exported, place);
  if (!status) {
    (*place)->openings++;
    *segment = (void *)(*place)->address;
  }
  pthread_mutex_unlock(&import->lock);
  unipool_scope_leave(&scope);
  return status;
}

unipool_status unipool_adapter_close_segment(unipool_import *import,
                                             const unipool_export *exported) {
  unipool_scope scope;
  UNIPOOL_TRY(unipool_device_enter(import->device, &scope));
  pthread_mutex_lock(&import->lock);
  mapping **place = place_of(import, exported);
  mapping *open = *place;
  CUresult result = open ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
  bool is_last = open && !--open->openings;
  if (is_last) {
    result =
        import->pool ? unipool_cuda.plain_free(open->address) : unmap_pages(open, open->of.pages);
    *place = open->next;
    free(open);
  }
  pthread_mutex_unlock(&import->lock);
  unipool_scope_leave(&scope);
  if (is_last) unipool_adapter_close_pool(import);
  return unipool_driver_status(result, "closing another process's memory");
}

/* Another process's work can delay a marker for longer than one poll. */
bool unipool_adapter_is_idle(int ordinal) {
  uint64_t stamp = unipool_stamp();
  uint64_t deadline = unipool_now() + UNIPOOL_BETWEEN_POLLS;
  if (unipool_device_check(ordinal)) return false;
  while (unipool_marker_poll(unipool_device_bit(ordinal)) <= stamp) {
    if (unipool_now() > deadline) return false;
  }
  return true;
}
