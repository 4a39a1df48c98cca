/* A device's physical pages, and the views that give them addresses. A page may be in many views.
 * The functions need a scope and the slow path's lock. None waits for the GPU. */
#ifndef UNIPOOL_CORE_SOURCES_PAGES_H_
#define UNIPOOL_CORE_SOURCES_PAGES_H_

#include "lib/core/cuda/device.h"

/* Each mask has a bit for each of the page's units. A unit that is in no mask is in a segment. */
typedef struct unipool_page {
  struct unipool_page *next;
  uint64_t released; /* no work can touch these */
  struct {
    uint64_t units;
    uint64_t freed_at;
  } confined[UNIPOOL_PRIVATE_STREAMS];
  CUmemGenericAllocationHandle handle;
  bool absent;  /* its region sleeps, and it has no handle */
  bool leaving; /* in a trim */
  bool copied;
  void *copy; /* on the host, while its region sleeps */
} unipool_page;

/* The top byte of a view's number is its region's. */
enum { UNIPOOL_VIEW_REGION_SHIFT = 56 };

/* A range of addresses, with a different page in each slot. */
typedef struct unipool_view {
  struct unipool_view *next;
  uint64_t number; /* never used again, unlike its address */
  size_t page_size;
  size_t length; /* in slots */
  size_t taken;  /* units, by the segments that lie in it */
  CUdeviceptr address;
  uint64_t freed_at;     /* a stamp: all work on its former segments was queued before this */
  size_t unmapped;       /* the first so many slots, while its region sleeps */
  bool accessible;       /* false if it could not be completed */
  unipool_page *slots[]; /* NULL where a page has been trimmed */
} unipool_view;

static inline CUdeviceptr unipool_view_address(const unipool_view *view, size_t slot) {
  return view->address + slot * view->page_size;
}

/* It starts as zeros, and can be trimmed and opened to peers even so. */
typedef struct unipool_pages {
  CUmemAllocationProp properties;
  size_t page_size;
  uint64_t peers; /* a bit for each other device that has access */
  unipool_page *all;
  unipool_view *views;   /* oldest first */
  size_t slots_per_page; /* the most that empty views may have in all */
  uint64_t passed;       /* the latest stamp that is known to have passed */
  uint64_t views_made;
  /* These may be read at any time. */
  _Atomic uint64_t bytes;
  _Atomic uint64_t in_segments;
  /* The regions' feature has the pages and views to itself. They are in no total. */
  atomic_bool asleep;
} unipool_pages;

/* CUDA_ERROR_NOT_SUPPORTED if the device cannot map pages. */
CUresult unipool_pages_init(unipool_pages *pages, int ordinal, size_t page_size,
                            size_t slots_per_page);

/* Takes a page from the device, and puts it first in `all`. */
CUresult unipool_pages_add(unipool_pages *pages);

/* Maps these pages side by side, in a new view. */
CUresult unipool_pages_map(unipool_pages *pages, unipool_page *const *chosen, size_t count,
                           unipool_view **made);

/* While there are too many empty views, unmaps the one that has been empty longest, if its stamp is
 * under one that has `passed`. */
void unipool_pages_retire_views(unipool_pages *pages, uint64_t passed);

/* Returns wholly released pages to the device, while at least `keep` bytes remain. */
CUresult unipool_pages_trim(unipool_pages *pages, uint64_t keep);

/* Unmaps every view and returns every page to the device. Only empty views lose their addresses. */
CUresult unipool_pages_vacate(unipool_pages *pages);

/* Undoes that, but for the contents. After a failure, either may be called again. */
CUresult unipool_pages_restore(unipool_pages *pages);

/* Gives a device access to every view, now and later. */
CUresult unipool_pages_open_to(unipool_pages *pages, int peer);

#endif /* UNIPOOL_CORE_SOURCES_PAGES_H_ */
