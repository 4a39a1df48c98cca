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
  bool leaving; /* in a trim */
} unipool_page;

/* A range of addresses, with a different page in each slot. */
typedef struct unipool_view {
  struct unipool_view *next;
  size_t length; /* in slots */
  size_t taken;  /* units, by the segments that lie in it */
  CUdeviceptr address;
  uint64_t freed_at;     /* a stamp: all work on its former segments was queued before this */
  bool accessible;       /* false if it could not be completed */
  unipool_page *slots[]; /* NULL where a page has been trimmed */
} unipool_view;

/* It starts as zeros, and can be trimmed and opened to peers even so. */
typedef struct unipool_pages {
  CUmemAllocationProp properties;
  uint64_t peers; /* a bit for each other device that has access */
  unipool_page *all;
  unipool_view *views; /* oldest first */
  size_t slots;        /* of all views */
  size_t slots_per_page;
  uint64_t passed; /* the latest stamp that is known to have passed */
  /* These may be read at any time. */
  _Atomic uint64_t bytes;
  _Atomic uint64_t in_segments;
} unipool_pages;

/* CUDA_ERROR_NOT_SUPPORTED if the device cannot map pages. */
CUresult unipool_pages_init(unipool_pages *pages, int ordinal, bool has_many_addresses);

/* Takes a page from the device, and puts it first in `all`. */
CUresult unipool_pages_add(unipool_pages *pages);

/* Maps these pages side by side, in a new view. */
CUresult unipool_pages_map(unipool_pages *pages, unipool_page *const *chosen, size_t count,
                           unipool_view **made);

/* While there are too many views, unmaps the one that has been empty longest, if its stamp is under
 * one that has `passed`. */
void unipool_pages_retire_views(unipool_pages *pages, uint64_t passed);

/* Returns wholly released pages to the device, while at least `keep` bytes remain. */
CUresult unipool_pages_trim(unipool_pages *pages, uint64_t keep);

/* Gives a device access to every view, now and later. */
CUresult unipool_pages_open_to(unipool_pages *pages, int peer);

#endif /* UNIPOOL_CORE_SOURCES_PAGES_H_ */
