#include "lib/features/regions/copies.h"

#include <stdlib.h>

#include "lib/core/support/message.h"

/* A page may be in many views, and is copied through the first. */
static CUresult copy_pages(unipool_pages *pages, bool to_host, CUstream stream) {
  CUresult result = CUDA_SUCCESS;
  for (unipool_page *page = pages->all; page; page = page->next) page->copied = false;
  for (const unipool_view *view = pages->views; view; view = view->next) {
    for (size_t slot = 0; slot < view->length && !result; slot++) {
      unipool_page *page = view->slots[slot];
      if (!page || page->copied) continue;
      CUdeviceptr address = unipool_view_address(view, slot);
      result = to_host ? unipool_cuda.copy_to_host(page->copy, address, pages->page_size, stream)
                       : unipool_cuda.copy_to_device(address, page->copy, pages->page_size, stream);
      page->copied = true;
    }
  }
  return result;
}

/* Other threads' requests count on the device's own streams being idle, so it makes another. */
static unipool_status copy(unipool_pages *pages, bool to_host) {
  CUstream stream;
  CUresult result = unipool_cuda.stream_create(&stream, CU_STREAM_NON_BLOCKING);
  if (!result) {
    result = copy_pages(pages, to_host, stream);
    CUresult waited = unipool_cuda.stream_sync(stream);
    if (waited) unipool_cuda.stream_sync(stream); /* the copies must end before their memory goes */
    if (!result) result = waited;
    unipool_cuda.stream_destroy(stream);
  }
  return unipool_driver_status(result, "copying a region");
}

/* A block for each page serves the next sleep too, whatever its size. */
static unipool_status pin(unipool_region *region, unipool_pages *pages) {
  size_t count = region->copy_count + pages->bytes / pages->page_size;
  void **larger = (void **)realloc((void *)region->copies, count * sizeof(void *));
  if (!larger) return unipool_fail_host_memory();
  region->copies = larger;
  for (unipool_page *page = pages->all; page; page = page->next) {
    UNIPOOL_TRY(unipool_host_alloc(&page->copy, pages->page_size));
    region->copies[region->copy_count++] = page->copy;
  }
  return UNIPOOL_OK;
}

unipool_status unipool_copies_save(unipool_region *region, unipool_pages *pages) {
  unipool_features.profiler.push_region(region->name, 0);
  unipool_status status = pin(region, pages);
  unipool_pop_tag();
  return status ? status : copy(pages, true);
}

unipool_status unipool_copies_load(unipool_pages *pages) { return copy(pages, false); }

void unipool_copies_free(unipool_region *region) {
  while (region->copy_count)
    unipool_host_free(region->copies[--region->copy_count], UNIPOOL_NO_STREAM);
}
