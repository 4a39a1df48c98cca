#include "lib/core/sources/pages.h"

#include <stdlib.h>

static bool has(CUdevice_attribute feature, int ordinal) {
  int value = 0;
  return !unipool_cuda.device_attribute(&value, feature, ordinal) && value;
}

CUresult unipool_pages_init(unipool_pages *pages, int ordinal, size_t page_size,
                            size_t slots_per_page) {
  if (!has(CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED, ordinal))
    return CUDA_ERROR_NOT_SUPPORTED;
  CUmemAllocationProp *properties = &pages->properties;
  properties->type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties->location = (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = ordinal};
  properties->allocFlags.gpuDirectRDMACapable =
      has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, ordinal);
  if (has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, ordinal))
    properties->requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  pages->page_size = page_size;
  pages->slots_per_page = slots_per_page;
  size_t granularity = 0;
  CUresult result =
      unipool_cuda.page_granularity(&granularity, properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  return result || page_size % granularity == 0 ? result : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult unipool_pages_add(unipool_pages *pages) {
  unipool_page *page = calloc(1, sizeof *page);
  if (!page) return CUDA_ERROR_OUT_OF_MEMORY;
  CUresult result =
      unipool_cuda.page_create(&page->handle, pages->page_size, &pages->properties, 0);
  if (result) {
    free(page);
    return result;
  }
  page->released = UINT64_MAX;
  page->next = pages->all;
  pages->all = page;
  pages->bytes += pages->page_size;
  return CUDA_SUCCESS;
}

static CUresult allow(CUdeviceptr address, size_t size, uint64_t devices) {
  CUresult result = CUDA_SUCCESS;
  for (; devices && !result; devices &= devices - 1) {
    CUmemAccessDesc access = {{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = __builtin_ctzll(devices)},
                              CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    result = unipool_cuda.set_access(address, size, &access, 1);
  }
  return result;
}

static CUresult allow_mapped(const unipool_view *view, uint64_t devices) {
  CUresult result = CUDA_SUCCESS;
  for (size_t start = view->unmapped, end; start < view->length && !result; start = end + 1) {
    for (end = start; end < view->length && view->slots[end];) end++;
    if (end > start)
      result = allow(unipool_view_address(view, start), (end - start) * view->page_size, devices);
  }
  return result;
}

static uint64_t devices_of(const unipool_pages *pages) {
  return pages->peers | unipool_device_bit(pages->properties.location.id);
}

static CUresult unmap_slot(const unipool_view *view, size_t slot) {
  return view->slots[slot] && slot >= view->unmapped
             ? unipool_cuda.unmap(unipool_view_address(view, slot), view->page_size)
             : CUDA_SUCCESS;
}

static CUresult return_page(unipool_page *page) {
  CUresult result = page->absent ? CUDA_SUCCESS : unipool_cuda.page_release(page->handle);
  page->absent = !result;
  return result;
}

/* Unmaps the view's pages that are leaving, or all of them, and deletes it once it has none. What a
 * failed call leaves behind is still recorded, for the next trim. */
static CUresult unmap(unipool_view **link, bool all) {
  unipool_view *view = *link;
  bool remains = false;
  for (size_t slot = 0; slot < view->length; slot++) {
    const unipool_page *page = view->slots[slot];
    remains |= page && !all && !page->leaving;
    if (!page || !(all || page->leaving)) continue;
    CUresult result = unmap_slot(view, slot);
    if (result) return result;
    view->slots[slot] = NULL;
  }
  if (remains) return CUDA_SUCCESS;
  CUresult result = unipool_cuda.address_free(view->address, view->length * view->page_size);
  if (result) return result;
  *link = view->next;
  free(view);
  return CUDA_SUCCESS;
}

CUresult unipool_pages_map(unipool_pages *pages, unipool_page *const *chosen, size_t count,
                           unipool_view **made) {
  unipool_view *view = calloc(1, sizeof *view + count * sizeof(unipool_page *));
  if (!view) return CUDA_ERROR_OUT_OF_MEMORY;
  CUresult result = unipool_cuda.address_reserve(&view->address, count * pages->page_size, 0, 0, 0);
  if (result) {
    free(view);
    return result;
  }
  view->number = ++pages->views_made;
  view->page_size = pages->page_size;
  view->length = count;
  unipool_view **link = &pages->views;
  while (*link) link = &(*link)->next;
  *link = view;
  for (size_t slot = 0; slot < count; slot++) {
    result = unipool_cuda.map(unipool_view_address(view, slot), view->page_size, 0,
                              chosen[slot]->handle, 0);
    if (result) break;
    view->slots[slot] = chosen[slot];
  }
  if (!result) result = allow_mapped(view, devices_of(pages));
  view->accessible = !result;
  *made = result ? NULL : view;
  if (result) unmap(link, true);
  return result;
}

void unipool_pages_retire_views(unipool_pages *pages, uint64_t passed) {
  pages->passed = unipool_max(pages->passed, passed);
  for (;;) {
    unipool_view **oldest = NULL;
    size_t empty = 0;
    for (unipool_view **link = &pages->views; *link; link = &(*link)->next) {
      if ((*link)->taken) continue;
      empty += (*link)->length * pages->page_size;
      if ((*link)->freed_at < (oldest ? (*oldest)->freed_at : pages->passed)) oldest = link;
    }
    bool too_many = empty > pages->bytes * pages->slots_per_page;
    if (!too_many || !oldest || unmap(oldest, true)) return;
  }
}

CUresult unipool_pages_trim(unipool_pages *pages, uint64_t keep) {
  uint64_t staying = pages->bytes;
  for (unipool_page *page = pages->all; page; page = page->next) {
    page->leaving = page->released == UINT64_MAX && staying - pages->page_size >= keep;
    if (page->leaving) staying -= pages->page_size;
  }
  CUresult result = CUDA_SUCCESS;
  for (unipool_view **link = &pages->views; *link && !result;) {
    unipool_view *next = (*link)->next;
    result = unmap(link, !(*link)->accessible);
    if (*link != next) link = &(*link)->next;
  }
  for (unipool_page **link = &pages->all; *link && !result;) {
    unipool_page *page = *link;
    if (!page->leaving) {
      link = &page->next;
    } else if (!(result = return_page(page))) {
      *link = page->next;
      pages->bytes -= pages->page_size;
      free(page);
    }
  }
  unipool_pages_retire_views(pages, 0);
  return result;
}

CUresult unipool_pages_vacate(unipool_pages *pages) {
  CUresult result = CUDA_SUCCESS;
  for (unipool_view **link = &pages->views; *link && !result;) {
    unipool_view *view = *link;
    while (view->unmapped < view->length && !(result = unmap_slot(view, view->unmapped)))
      view->unmapped++;
    if (!result && !view->taken) {
      result = unmap(link, true);
    } else {
      link = &view->next;
    }
  }
  for (unipool_page *page = pages->all; page && !result; page = page->next)
    result = return_page(page);
  return result;
}

static CUresult map_again(unipool_view *view) {
  for (; view->unmapped; view->unmapped--) {
    size_t slot = view->unmapped - 1;
    const unipool_page *page = view->slots[slot];
    if (!page) continue;
    CUresult result =
        unipool_cuda.map(unipool_view_address(view, slot), view->page_size, 0, page->handle, 0);
    if (result) return result;
  }
  return CUDA_SUCCESS;
}

CUresult unipool_pages_restore(unipool_pages *pages) {
  CUresult result = CUDA_SUCCESS;
  for (unipool_page *page = pages->all; page && !result; page = page->next) {
    if (page->absent)
      result = unipool_cuda.page_create(&page->handle, pages->page_size, &pages->properties, 0);
    page->absent = result;
  }
  for (unipool_view *view = pages->views; view && !result; view = view->next) {
    result = map_again(view);
    if (!result) result = allow_mapped(view, devices_of(pages));
  }
  return result;
}

CUresult unipool_pages_open_to(unipool_pages *pages, int peer) {
  uint64_t added = unipool_device_bit(peer) & ~pages->peers;
  CUresult result = CUDA_SUCCESS;
  for (const unipool_view *view = pages->views; view && !result; view = view->next)
    result = allow_mapped(view, added);
  if (!result) pages->peers |= added;
  return result;
}
