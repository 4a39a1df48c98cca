#include "lib/core/heap/caches.h"

#include <string.h>

#include "lib/core/heap/table.h"

void unipool_lanes_init(unipool_lanes *lanes, unipool_heap *heap) {
  pthread_mutex_init(&lanes->binding_lock, NULL);
  lanes->heap = heap;
  lanes->in_use = 1;
}

unipool_lane *unipool_lanes_search(unipool_lanes *lanes, uint64_t key, _Atomic uint8_t *hint) {
  for (int index = 1, count = lanes->in_use; index < count; index++) {
    if (UNIPOOL_PEEK(lanes->keys[index]) != key) continue;
    UNIPOOL_POKE(*hint, (uint8_t)index);
    return &lanes->all[index];
  }
  return NULL;
}

void unipool_lanes_empty_bins(unipool_lanes *lanes, unipool_lane *lane) {
  unipool_block *bins[UNIPOOL_BINS];
  unipool_lane_lock(lane);
  bool any = UNIPOOL_PEEK(lane->binned);
  if (any) {
    memcpy(bins, lane->bins, sizeof bins);
    memset(lane->bins, 0, sizeof bins);
  }
  UNIPOOL_POKE(lane->binned, 0);
  lane->bin_limit = 0;
  unipool_lane_unlock(lane);
  for (int bin = 0; any && bin < UNIPOOL_BINS; bin++) {
    for (unipool_block *block = bins[bin], *next; block; block = next) {
      next = block->next;
      unipool_block_pick_up(block, UNIPOOL_BINNED);
      unipool_table_remove(block);
      unipool_heap_put(lanes->heap, block);
    }
  }
}

void unipool_lanes_empty_bins_over(unipool_lanes *lanes, uint64_t bytes) {
  for (int index = 0, count = lanes->in_use; index < count; index++) {
    unipool_lane *lane = &lanes->all[index];
    if (UNIPOOL_PEEK(lane->binned) > bytes) unipool_lanes_empty_bins(lanes, lane);
  }
}

/* Leaves the lane locked if it is the stream's. */
static bool lock_if_bound(unipool_lane *lane, uint64_t key, uint64_t stream_id, bool permanent) {
  if (!lane) return false;
  unipool_lane_lock(lane);
  if (lane->key == key && lane->bequeathed) {
    lane->stream_id = stream_id;
    lane->bequeathed = false;
  }
  /* With no id to go by, a lane must start afresh to become a permanent one. */
  bool same = lane->key == key && lane->stream_id == stream_id &&
              (lane->permanent || !permanent || stream_id);
  if (same) {
    lane->permanent |= permanent;
  } else {
    unipool_lane_unlock(lane);
  }
  return same;
}

/* An unused lane, or else the next one that has been quiet since the last pass over it. */
static unipool_lane *choose(unipool_lanes *lanes) {
  if (lanes->in_use < UNIPOOL_LANES) {
    unipool_heap_add_shelf(lanes->heap, &lanes->all[lanes->in_use].shelf);
    return &lanes->all[lanes->in_use++];
  }
  for (int passed = 0;; passed++) {
    lanes->next_victim = lanes->next_victim % (UNIPOOL_LANES - 1) + 1;
    unipool_lane *lane = &lanes->all[lanes->next_victim];
    unipool_lane_lock(lane);
    bool quiet = !lane->active;
    lane->active = false;
    unipool_lane_unlock(lane);
    if (quiet || passed == UNIPOOL_LANES) return lane;
  }
}

/* What the lane's last stream left there becomes orphans, as will its blocks that are still live.
 */
static void vacate(unipool_lanes *lanes, unipool_lane *lane) {
  uint32_t epoch = unipool_heap_disown(lanes->heap, &lane->shelf);
  unipool_lane_lock(lane);
  lane->key = 0;
  lane->bequeathed = false;
  lane->epoch = epoch;
  unipool_lane_unlock(lane);
  unipool_lanes_empty_bins(lanes, lane);
}

unipool_lane *unipool_lanes_bind(unipool_lanes *lanes, uint64_t key, uint64_t stream_id,
                                 bool permanent) {
  unipool_lane *lane = unipool_lanes_find(lanes, key);
  if (lock_if_bound(lane, key, stream_id, permanent)) return lane;
  unipool_lock(&lanes->binding_lock, UNIPOOL_RANK_BINDING);
  lane = unipool_lanes_find(lanes, key);
  if (!lock_if_bound(lane, key, stream_id, permanent)) {
    if (!lane) lane = choose(lanes);
    vacate(lanes, lane);
    unipool_lane_lock(lane);
    lane->key = key;
    lane->stream_id = stream_id;
    lane->permanent = permanent;
    UNIPOOL_POKE(lanes->keys[lane - lanes->all], key);
  }
  unipool_unlock(&lanes->binding_lock, UNIPOOL_RANK_BINDING);
  return lane;
}

void unipool_lane_end_stream(unipool_lane *lane, uint64_t key, uint64_t stream_id, bool finished) {
  unipool_lane_lock(lane);
  if (lane->key == key)
    lane->bequeathed = finished && (lane->bequeathed || lane->stream_id == stream_id);
  unipool_lane_unlock(lane);
}

unipool_lane_totals unipool_lanes_totals(const unipool_lanes *lanes) {
  unipool_lane_totals totals = {0};
  for (int index = 0, count = lanes->in_use; index < count; index++) {
    totals.binned += UNIPOOL_PEEK(lanes->all[index].binned);
    totals.hits += UNIPOOL_PEEK(lanes->all[index].hits);
    totals.misses += UNIPOOL_PEEK(lanes->all[index].misses);
  }
  return totals;
}
