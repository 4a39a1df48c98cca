#include "lib/core/heap/vacancy.h"

#include <stdlib.h>

typedef struct range {
  uintptr_t start;
  uintptr_t end;
} range;

/* Returns whether the segment could be freed to the driver. */
static bool measure(const unipool_segment *segment, unipool_vacancy *found) {
  uint64_t gap = 0;
  if (segment->kind == UNIPOOL_SINGLE) return false;
  if (segment->region) return segment->vacant == segment->size;
  for (const unipool_block *block = segment->first; block; block = block->after) {
    bool live = unipool_block_is_live(block);
    /* There may be millions of small blocks, and the gaps among them are not worth a walk. */
    if (live && segment->kind == UNIPOOL_SMALL) return false;
    gap = live ? 0 : gap + block->size;
    found->widest_gap = unipool_max(found->widest_gap, gap);
  }
  return gap == segment->size && !segment->exported;
}

static int by_start(const void *one, const void *other) {
  uintptr_t first = ((const range *)one)->start;
  uintptr_t second = ((const range *)other)->start;
  return (first > second) - (first < second);
}

/* The part of each space between two segments that lies in a granule of theirs. */
static uint64_t stranded_beside(range *kept, size_t count) {
  qsort(kept, count, sizeof *kept, by_start);
  uint64_t stranded = 0;
  uintptr_t end = 0;
  for (const range *each = kept; each < kept + count; end = each++->end) {
    stranded +=
        unipool_min(each->start - end, -end % UNIPOOL_GRANULE + each->start % UNIPOOL_GRANULE);
  }
  return stranded + -end % UNIPOOL_GRANULE;
}

static unipool_vacancy survey(unipool_heap *heap, bool reclaiming) {
  unipool_vacancy found = {0};
  size_t count = 0;
  unipool_lock(&heap->lock, UNIPOOL_RANK_HEAP);
  range *kept = malloc(heap->segment_count * sizeof *kept);
  for (const unipool_segment *segment = heap->segments; segment; segment = segment->next) {
    if (reclaiming && measure(segment, &found)) {
      found.whole_segments += segment->size;
    } else if (kept && segment->source == &unipool_pool_source) {
      kept[count++] = (range){segment->address, segment->address + segment->size};
    }
  }
  unipool_unlock(&heap->lock, UNIPOOL_RANK_HEAP);
  if (count) found.stranded = stranded_beside(kept, count);
  free(kept);
  return found;
}

unipool_vacancy unipool_heap_vacancy(unipool_heap *heap) { return survey(heap, true); }

uint64_t unipool_heap_stranded(unipool_heap *heap) { return survey(heap, false).stranded; }
