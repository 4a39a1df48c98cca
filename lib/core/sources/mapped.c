#include "lib/core/sources/mapped.h"

#include <stdlib.h>

enum { UNITS = 64 /* in a page */ };

/* Where a segment starts. */
typedef struct place {
  unipool_view *view;
  size_t unit;
} place;

static size_t unit_of(const unipool_pages *pages) { return pages->page_size / UNITS; }

static size_t units_in(const unipool_pages *pages, size_t size) {
  return (size + unit_of(pages) - 1) / unit_of(pages);
}

static uint64_t usable(const unipool_page *page, int stream) {
  return !page ? 0
               : page->released | (stream == UNIPOOL_ANY_STREAM ? 0 : page->confined[stream].units);
}

static size_t at_start(uint64_t mask) { return ~mask ? (size_t)__builtin_ctzll(~mask) : UNITS; }
static size_t at_end(uint64_t mask) { return ~mask ? (size_t)__builtin_clzll(~mask) : UNITS; }

/* The bits at which `count` set bits in a row start. */
static uint64_t runs_of(uint64_t mask, size_t count) {
  for (size_t known = 1, step; known < count && mask; known += step) {
    step = unipool_min(known, count - known);
    mask &= mask >> step;
  }
  return mask;
}

static bool find_in(const unipool_view *view, size_t units, int stream, size_t *start) {
  if (view->taken + units > view->length * UNITS || !view->accessible) return false;
  size_t run = 0; /* usable units just before the slot */
  for (size_t slot = 0; run + (view->length - slot) * UNITS >= units; slot++) {
    uint64_t mask = usable(view->slots[slot], stream);
    *start = slot * UNITS - run;
    if (run + at_start(mask) >= units) return true;
    uint64_t inside = units < UNITS ? runs_of(mask, units) : 0;
    if (inside) {
      *start = slot * UNITS + (size_t)__builtin_ctzll(inside);
      return true;
    }
    run = ~mask ? at_end(mask) : run + UNITS;
  }
  return false;
}

/* The first fit in the oldest view. A newer view then never changes an earlier choice, so a loop's
 * next lap makes the same choices, and finds the views that this lap made. */
static place find(const unipool_pages *pages, size_t units, int stream) {
  place found = {pages->views, 0};
  while (found.view && !find_in(found.view, units, stream, &found.unit))
    found.view = found.view->next;
  return found;
}

/* A new view is the idle end of one page, whole pages, and the idle start of another. */
typedef struct layout {
  unipool_page *head;
  size_t in_head; /* units */
  size_t whole;
  unipool_page *tail;
  size_t lacking; /* whole pages that the device must give */
} layout;

static layout plan(const unipool_pages *pages, size_t units, int stream) {
  layout best = {0};
  size_t idle = 0;
  for (unipool_page *page = pages->all; page; page = page->next) {
    size_t end = at_end(usable(page, stream));
    idle += end == UNITS;
    if (end < UNITS && unipool_min(end, units) > best.in_head) {
      best.head = page;
      best.in_head = unipool_min(end, units);
    }
  }
  size_t rest = (units - best.in_head) % UNITS;
  size_t in_tail = UNITS;
  for (unipool_page *page = pages->all; page && rest; page = page->next) {
    size_t start = at_start(usable(page, stream));
    if (page != best.head && start >= rest && start < in_tail) {
      best.tail = page;
      in_tail = start;
    }
  }
  best.whole = (units - best.in_head) / UNITS + (rest && !best.tail);
  /* A head would only leave as much idle at the end of the last page, for one more mapping. */
  if (units % UNITS == 0 && !best.tail) best.head = NULL;
  best.lacking = unipool_excess(best.whole, idle);
  return best;
}

/* The pages keep their other mappings, which queued work may be using. */
static CUresult make_view(unipool_pages *pages, size_t units, int stream, place *made) {
  layout planned = plan(pages, units, stream);
  for (size_t added = 0; added < planned.lacking; added++) {
    CUresult result = unipool_pages_add(pages);
    if (result) return result;
  }
  unipool_page **chosen = (unipool_page **)malloc((planned.whole + 2) * sizeof(unipool_page *));
  if (!chosen) return CUDA_ERROR_OUT_OF_MEMORY;
  size_t count = 0;
  if (planned.head) chosen[count++] = planned.head;
  size_t end = count + planned.whole;
  for (unipool_page *page = pages->all; page && count < end; page = page->next) {
    if (usable(page, stream) == UINT64_MAX) chosen[count++] = page;
  }
  if (planned.tail) chosen[count++] = planned.tail;
  made->unit = planned.head ? UNITS - planned.in_head : 0;
  CUresult result = unipool_pages_map(pages, chosen, count, &made->view);
  free((void *)chosen);
  return result;
}

/* Calls `change` with each page of the segment, and the segment's units in it. */
static void each_page(const unipool_pages *pages, const unipool_segment *segment,
                      void (*change)(unipool_page *, uint64_t units, int stream, uint64_t freed_at),
                      int stream, uint64_t freed_at) {
  const unipool_view *view = segment->handle;
  size_t unit = (segment->address - view->address) / unit_of(pages);
  for (size_t end = unit + units_in(pages, segment->size), count; unit < end; unit += count) {
    count = unipool_min(end - unit, UNITS - unit % UNITS);
    change(view->slots[unit / UNITS], UINT64_MAX >> (UNITS - count) << unit % UNITS, stream,
           freed_at);
  }
}

static void take_units(unipool_page *page, uint64_t units, int stream, uint64_t freed_at) {
  (void)freed_at;
  UNIPOOL_ASSERT((usable(page, stream) & units) == units);
  page->released &= ~units;
  if (stream != UNIPOOL_ANY_STREAM) page->confined[stream].units &= ~units;
}

static void free_units(unipool_page *page, uint64_t units, int stream, uint64_t freed_at) {
  UNIPOOL_ASSERT(!(usable(page, stream) & units));
  if (stream == UNIPOOL_ANY_STREAM) {
    page->released |= units;
    return;
  }
  page->confined[stream].units |= units;
  page->confined[stream].freed_at = unipool_max(page->confined[stream].freed_at, freed_at);
}

static void take(unipool_pages *pages, unipool_segment *segment, int stream, place found) {
  segment->handle = found.view;
  segment->address = found.view->address + found.unit * unit_of(pages);
  found.view->taken += units_in(pages, segment->size);
  pages->in_segments += segment->size;
  each_page(pages, segment, take_units, stream, 0);
}

bool unipool_mapped_place(unipool_pages *pages, unipool_segment *segment, int stream) {
  place found = find(pages, units_in(pages, segment->size), stream);
  if (found.view) take(pages, segment, stream, found);
  return found.view;
}

CUresult unipool_mapped_allocate(unipool_pages *pages, unipool_segment *segment, int stream) {
  if (unipool_mapped_place(pages, segment, stream)) return CUDA_SUCCESS;
  place made;
  CUresult result = make_view(pages, units_in(pages, segment->size), stream, &made);
  if (!result) take(pages, segment, stream, made);
  return result;
}

uint64_t unipool_mapped_growth(const unipool_pages *pages, size_t size, int stream) {
  size_t lacking = plan(pages, units_in(pages, size), stream).lacking;
  return lacking && !find(pages, units_in(pages, size), stream).view ? lacking * pages->page_size
                                                                     : 0;
}

void unipool_mapped_free(unipool_pages *pages, const unipool_segment *segment, int stream,
                         uint64_t freed_at) {
  unipool_view *view = segment->handle;
  each_page(pages, segment, free_units, stream, freed_at);
  view->taken -= units_in(pages, segment->size);
  view->freed_at = unipool_max(view->freed_at, freed_at);
  pages->in_segments -= segment->size;
}

void unipool_mapped_release(unipool_pages *pages, int stream, uint64_t before) {
  for (unipool_page *page = pages->all; page; page = page->next) {
    if (page->confined[stream].freed_at >= before) continue;
    page->released |= page->confined[stream].units;
    page->confined[stream].units = page->confined[stream].freed_at = 0;
  }
}

uint64_t unipool_mapped_stranded(const unipool_pages *pages) {
  uint64_t units = 0;
  for (const unipool_page *page = pages->all; page; page = page->next) {
    uint64_t idle = 0;
    for (int stream = 0; stream < UNIPOOL_PRIVATE_STREAMS; stream++) idle |= usable(page, stream);
    units += (uint64_t)__builtin_popcountll(idle) % UNITS;
  }
  return units * unit_of(pages);
}
