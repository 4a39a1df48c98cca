/* A pool's use over time, in a bounded number of points. Each is the fullest moment of its period,
 * so the peak is never lost. The caller does the locking. */
#ifndef UNIPOOL_FEATURES_PROFILER_TIMELINE_H_
#define UNIPOOL_FEATURES_PROFILER_TIMELINE_H_

#include "lib/core/support/owners.h"
#include "lib/features/profiler/kinds.h"

enum { UNIPOOL_MOST_POINTS = 8192, UNIPOOL_COLUMNS = UNIPOOL_MAX_OWNERS + UNIPOOL_KINDS };

typedef struct unipool_point {
  uint64_t moment;      /* the count of allocations so far */
  uint64_t nanoseconds; /* of the first sample after that moment; 0 until then */
  uint64_t live;
  uint64_t held;
  uint64_t device;
  /* The live bytes of each owner, and then of each kind, less those of the point before. So a block
   * is added to all the points of its life in two steps. */
  uint64_t columns[UNIPOOL_COLUMNS];
} unipool_point;

/* It starts as zeros. */
typedef struct unipool_timeline {
  size_t count; /* of closed points; the one after them is open */
  uint64_t period;
  uint64_t opened_at;
  uint64_t in_open[UNIPOOL_COLUMNS]; /* void if a fuller moment comes */
  unipool_point points[UNIPOOL_MOST_POINTS];
} unipool_timeline;

/* Takes the live bytes after an allocation. */
void unipool_timeline_rise(unipool_timeline *timeline, uint64_t moment, uint64_t live);

/* Adds a block to the points from its birth until now. */
void unipool_timeline_add(unipool_timeline *timeline, uint64_t birth, uint64_t size,
                          unipool_owner owner, unipool_kind kind);

/* Takes the present figures, and opens a new point if the period is over. */
void unipool_timeline_sample(unipool_timeline *timeline, const unipool_point *now);

/* Opens a new point in any case. */
void unipool_timeline_close(unipool_timeline *timeline, const unipool_point *now);

#endif /* UNIPOOL_FEATURES_PROFILER_TIMELINE_H_ */
