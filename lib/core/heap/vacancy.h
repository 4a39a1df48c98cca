/* What a request could get of the heap's segments, if all freed memory were reclaimed for it. */
#ifndef UNIPOOL_CORE_HEAP_VACANCY_H_
#define UNIPOOL_CORE_HEAP_VACANCY_H_

#include "lib/core/heap/heap.h"

typedef struct unipool_vacancy {
  uint64_t whole_segments; /* with no live block, which the driver could join */
  uint64_t widest_gap;     /* in one segment */
  uint64_t stranded;       /* the rest of the granules that the other segments lie in */
} unipool_vacancy;

unipool_vacancy unipool_heap_vacancy(unipool_heap *heap);

/* The rest of the granules that all the segments lie in, the empty ones too. */
uint64_t unipool_heap_stranded(unipool_heap *heap);

#endif /* UNIPOOL_CORE_HEAP_VACANCY_H_ */
