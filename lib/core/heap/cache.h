/* A lane is what a pool keeps for one owner on one stream: the blocks freed there, and its share of
 * the counters. See "Lanes" in docs/design.md. */
#ifndef UNIPOOL_CORE_HEAP_CACHE_H_
#define UNIPOOL_CORE_HEAP_CACHE_H_

#include "lib/core/heap/heap.h"
#include "lib/core/support/owners.h"

enum {
  UNIPOOL_ALL_OWNERS = UNIPOOL_MAX_OWNERS, /* the index of the count of their sum */
  UNIPOOL_COUNTS,
  UNIPOOL_BINS = 128, /* size classes up to UNIPOOL_LARGEST_SMALL */
  UNIPOOL_CLASSES_PER_EIGHTH = 4
};

/* See "Counters" in docs/design.md. */
typedef struct unipool_count {
  _Atomic uint64_t live;
  _Atomic uint64_t ceiling;
} unipool_count;

/* Fields change under `locked`, except the shelf. The atomic ones are also read without it. */
typedef struct unipool_lane {
  _Alignas(128) atomic_bool locked;
  bool permanent;  /* its stream's handle can never pass to another */
  bool bequeathed; /* its stream ended with no work left, so the next with that handle takes over */
  bool active;     /* allocated from since a lane was last looked for */
  uint32_t epoch;  /* the shelf's */
  uint64_t key;
  uint64_t stream_id; /* 0 if the driver has none */
  uint64_t bin_limit;
  _Atomic uint64_t binned;
  _Atomic uint64_t hits;
  _Atomic uint64_t misses;
  unipool_count counts[UNIPOOL_COUNTS];
  /* Small blocks wait here unmerged, so that a hit needs no lock but the lane's. */
  unipool_block *bins[UNIPOOL_BINS];
  unipool_shelf shelf;
} unipool_lane;

static inline uint64_t unipool_lane_key(uint64_t stream_key, unipool_owner owner) {
  return stream_key ^ (uint64_t)owner << 56;
}

/* A spin lock: it is held for a few instructions, and a mutex costs twice the atomic operations. */
static inline void unipool_lane_lock(unipool_lane *lane) {
  unipool_rank_enter(UNIPOOL_RANK_LANE);
  while (atomic_exchange_explicit(&lane->locked, true, memory_order_acquire)) sched_yield();
}

static inline void unipool_lane_unlock(unipool_lane *lane) {
  atomic_store_explicit(&lane->locked, false, memory_order_release);
  unipool_rank_leave(UNIPOOL_RANK_LANE);
}

/* Steps of 512 bytes up to 16 KiB, then 16 classes per doubling. Larger blocks have no bin, and are
 * not rounded further. `size` is neither 0 nor near SIZE_MAX. */
static inline int unipool_bin_of(size_t size, size_t *rounded) {
  bool small = size <= UNIPOOL_LARGEST_SMALL;
  int shift = small ? 59 - __builtin_clzll((size - 1) | 8192) : 9;
  size_t steps = (size - 1) >> shift;
  *rounded = (steps + 1) << shift;
  return small ? (shift - 9) * 16 + (int)steps : UNIPOOL_BINS;
}

/* The rest run under the lane's lock. */

/* Whether a free that names the stream with this key is on the block's own stream. If the handle
 * has since passed to a new stream, the next allocation finds that out, and orphans the lane. */
static inline bool unipool_lane_is_on(const unipool_block *block, uint64_t stream_key) {
  const unipool_lane *lane = block->lane;
  return lane->key == unipool_lane_key(stream_key, UNIPOOL_PEEK(block->owner)) &&
         (lane->permanent || lane->stream_id);
}

/* When sizes vary, borrowing a block up to an eighth larger halves both the misses and the bytes
 * that lie idle. */
static inline unipool_block *unipool_bin_take(unipool_lane *lane, int bin, size_t rounded) {
  unipool_block *block = lane->bins[bin];
  for (int larger = bin + 1; !block; larger++) {
    if (larger > bin + UNIPOOL_CLASSES_PER_EIGHTH || larger == UNIPOOL_BINS) return NULL;
    block = lane->bins[larger];
    if (block && block->size > rounded + rounded / 8) return NULL;
  }
  lane->bins[block->bin] = block->next;
  UNIPOOL_BUMP(lane->binned, -block->size);
  unipool_block_pick_up(block, UNIPOOL_BINNED);
  return block;
}

/* Fails if the lane has passed to another stream, or its bins are at their limit. */
static inline bool unipool_bin_put(unipool_lane *lane, unipool_block *block) {
  uint64_t binned = UNIPOOL_PEEK(lane->binned) + block->size;
  if (block->epoch != lane->epoch || binned > lane->bin_limit) return false;
  unipool_block_put(block, UNIPOOL_BINNED);
  block->next = lane->bins[block->bin];
  lane->bins[block->bin] = block;
  UNIPOOL_POKE(lane->binned, binned);
  return true;
}

#endif /* UNIPOOL_CORE_HEAP_CACHE_H_ */
