/* A pool's lanes: finding a stream's, and passing them from stream to stream. */
#ifndef UNIPOOL_CORE_HEAP_CACHES_H_
#define UNIPOOL_CORE_HEAP_CACHES_H_

#include "lib/core/heap/cache.h"

enum {
  UNIPOOL_LANES = 256, /* one framework alone has up to 129 streams on a device */
  UNIPOOL_HINT_BITS = 12
};

typedef struct unipool_lanes {
  atomic_int in_use;
  _Atomic uint64_t keys[UNIPOOL_LANES];
  _Atomic uint8_t hints[1 << UNIPOOL_HINT_BITS];
  unipool_heap *heap;
  pthread_mutex_t binding_lock;
  int next_victim;
  unipool_lane
      all[UNIPOOL_LANES]; /* the first has no stream, and counts the blocks that have none */
} unipool_lanes;

void unipool_lanes_init(unipool_lanes *lanes, unipool_heap *heap);

unipool_lane *unipool_lanes_search(unipool_lanes *lanes, uint64_t key, _Atomic uint8_t *hint);

/* Takes no lock, so the caller checks the lane's key once it has locked it. */
static inline unipool_lane *unipool_lanes_find(unipool_lanes *lanes, uint64_t key) {
  _Atomic uint8_t *hint = &lanes->hints[unipool_hash(key, UNIPOOL_HINT_BITS)];
  uint8_t index = UNIPOOL_PEEK(*hint);
  if (UNIPOOL_PEEK(lanes->keys[index]) == key) return &lanes->all[index];
  return unipool_lanes_search(lanes, key, hint);
}

/* Gives a stream its lane, locked. It takes one from a dead or quiet stream if need be. */
unipool_lane *unipool_lanes_bind(unipool_lanes *lanes, uint64_t key, uint64_t stream_id,
                                 bool permanent);

/* If the stream's work has `finished`, the next stream with its handle gets the lane as it is. */
void unipool_lane_end_stream(unipool_lane *lane, uint64_t key, uint64_t stream_id, bool finished);

/* Moves binned blocks to the lane's shelf, where they merge. */
void unipool_lanes_empty_bins(unipool_lanes *lanes, unipool_lane *lane);

/* The same for each lane that has more than `bytes` in them. */
void unipool_lanes_empty_bins_over(unipool_lanes *lanes, uint64_t bytes);

typedef struct unipool_lane_totals {
  uint64_t binned;
  uint64_t hits;
  uint64_t misses;
} unipool_lane_totals;

unipool_lane_totals unipool_lanes_totals(const unipool_lanes *lanes);

#endif /* UNIPOOL_CORE_HEAP_CACHES_H_ */
