#include "lib/features/profiler/timeline.h"

#include <string.h>

#include "lib/core/support/numbers.h"

/* Whoever reads a timeline closes two more points in a copy, and the open one needs a place. */
enum { MOST_CLOSED = UNIPOOL_MOST_POINTS - 4 };

void unipool_timeline_rise(unipool_timeline *timeline, uint64_t moment, uint64_t live) {
  unipool_point *open = &timeline->points[timeline->count];
  if (live <= open->live) return;
  open->moment = moment;
  open->live = live;
  open->nanoseconds = 0;
  memset(timeline->in_open, 0, sizeof timeline->in_open);
}

static unipool_point *first_since(unipool_timeline *timeline, uint64_t birth) {
  size_t low = 0;
  size_t high = timeline->count;
  /* Most blocks die young, so the search starts from the end. */
  for (size_t step = 1; step <= high; high -= step, step *= 2) {
    if (timeline->points[high - step].moment >= birth) continue;
    low = high - step + 1;
    break;
  }
  while (low < high) {
    size_t middle = (low + high) / 2;
    if (timeline->points[middle].moment < birth) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return &timeline->points[low];
}

void unipool_timeline_add(unipool_timeline *timeline, uint64_t birth, uint64_t size,
                          unipool_owner owner, unipool_kind kind) {
  unipool_point *open = &timeline->points[timeline->count];
  if (birth > open->moment) return;
  unipool_point *first = first_since(timeline, birth);
  const int columns[] = {owner, UNIPOOL_MAX_OWNERS + (int)kind};
  for (int index = 0; index < 2; index++) {
    first->columns[columns[index]] += size;
    open->columns[columns[index]] -= size;
    timeline->in_open[columns[index]] += size;
  }
}

static void carry(unipool_point *to, const uint64_t *columns) {
  for (int column = 0; column < UNIPOOL_COLUMNS; column++) to->columns[column] += columns[column];
}

/* Keeps the fuller point of each pair. */
static void halve(unipool_timeline *timeline) {
  unipool_point *points = timeline->points;
  for (size_t index = 0; index < timeline->count; index += 2) {
    unipool_point *pair = &points[index];
    int kept = pair[1].live > pair[0].live;
    carry(&pair[2 - kept], pair[!kept].columns);
    pair[kept].held = unipool_max(pair[0].held, pair[1].held);
    pair[kept].device = unipool_max(pair[0].device, pair[1].device);
    points[index / 2] = pair[kept];
  }
  points[timeline->count / 2] = points[timeline->count];
  timeline->count /= 2;
  timeline->period = (timeline->opened_at - points[0].nanoseconds) / timeline->count;
}

static unipool_point *update_open(unipool_timeline *timeline, const unipool_point *now) {
  unipool_point *open = &timeline->points[timeline->count];
  if (!open->nanoseconds) open->nanoseconds = now->nanoseconds;
  open->held = unipool_max(open->held, now->held);
  open->device = unipool_max(open->device, now->device);
  return open;
}

void unipool_timeline_close(unipool_timeline *timeline, const unipool_point *now) {
  unipool_point *closed = update_open(timeline, now);
  carry(closed, timeline->in_open);
  closed[1] = *now;
  closed[1].nanoseconds = 0;
  for (int column = 0; column < UNIPOOL_COLUMNS; column++)
    closed[1].columns[column] = -timeline->in_open[column];
  memset(timeline->in_open, 0, sizeof timeline->in_open);
  timeline->opened_at = now->nanoseconds;
  timeline->count++;
}

void unipool_timeline_sample(unipool_timeline *timeline, const unipool_point *now) {
  update_open(timeline, now);
  if (now->nanoseconds - timeline->opened_at < timeline->period) return;
  unipool_timeline_close(timeline, now);
  if (timeline->count == MOST_CLOSED) halve(timeline);
}
