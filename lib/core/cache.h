/* The bounded per-stream cache. See "The cache" in docs/design.md. */
#ifndef UNIPOOL_CORE_CACHE_H_
#define UNIPOOL_CORE_CACHE_H_

#include "lib/core/streams.h"

#define UNIPOOL_LARGEST_CLASS (16 * UNIPOOL_MIB)

/* Steps of 512 bytes up to 16 KiB, then 16 classes per doubling up to UNIPOOL_LARGEST_CLASS. Larger
 * blocks share one bin and are not rounded further. `size` is neither 0 nor near SIZE_MAX. */
static inline int unipool_cache_bin(size_t size, size_t *rounded) {
  bool large = size > UNIPOOL_LARGEST_CLASS;
  int shift = large ? 9 : 59 - __builtin_clzll((size - 1) | 8192);
  size_t steps = (size - 1) >> shift;
  *rounded = (steps + 1) << shift;
  return large ? UNIPOOL_LARGE_BIN : (shift - 9) * 16 + (int)steps;
}

/* These three run under the lane's lock. */

/* Where the next classes keep a block at most an eighth larger than `rounded`, or NULL. When sizes
 * vary, borrowing one halves both the misses and the bytes that lie idle. */
unipool_block **unipool_cache_find_larger(unipool_lane *lane, int bin, size_t rounded);

static inline unipool_block *unipool_cache_take(unipool_lane *lane, size_t size) {
  size_t rounded;
  int bin = unipool_cache_bin(size, &rounded);
  lane->active = lane->wanted[bin] = true;
  unipool_block **at = &lane->bins[bin];
  while (*at && (*at)->size != rounded) at = &(*at)->next;
  if (!*at) at = unipool_cache_find_larger(lane, bin, rounded);
  if (!at) return NULL;
  unipool_block *block = *at;
  *at = block->next;
  UNIPOOL_BUMP(lane->cached, -block->size);
  UNIPOOL_BUMP(lane->hits, 1);
  return block;
}

/* Fails if the lane has passed to another stream, or has used up its allowance. */
static inline bool unipool_cache_put(unipool_lane *lane, unipool_block *block) {
  uint64_t cached = UNIPOOL_PEEK(lane->cached) + block->size;
  if (block->epoch != lane->epoch || cached > lane->allowance) return false;
  block->next = lane->bins[block->bin];
  lane->bins[block->bin] = block;
  lane->covered = false;
  UNIPOOL_POKE(lane->cached, cached);
  return true;
}

/* Whether a block of this size is worth a place. */
bool unipool_cache_admits(const unipool_device *device, size_t size);

/* Caches a block that was freed on its own stream, or else gives it to the driver there. */
void unipool_cache_offer(unipool_device *device, unipool_block *block, unipool_stream stream);

/* Blocks on their way out of a lane, and the stream to free them on if it is safe to touch. */
typedef struct unipool_eviction {
  unipool_block *blocks;
  unipool_stream stream;
} unipool_eviction;

/* Under the lane's lock: empties it. `own` is the caller's binding, or NULL. */
unipool_eviction unipool_cache_evict(unipool_device *device, unipool_lane *lane,
                                     const unipool_binding *own);
void unipool_cache_give_back(unipool_device *device, unipool_eviction evicted);

void unipool_cache_drop_large(unipool_device *device, const unipool_binding *own);

typedef enum unipool_reach {
  UNIPOOL_LIVE_LANES, /* the caller's own, and the kept ones */
  UNIPOOL_EVERY_LANE  /* blocks of streams that may be gone become orphans */
} unipool_reach;

void unipool_cache_empty(unipool_device *device, const unipool_binding *own, unipool_reach reach);

/* Moves finished frees to the drain stream without touching any user's stream. Returns whether
 * every lane's were finished. */
bool unipool_cache_empty_quietly(unipool_device *device);

uint64_t unipool_cache_bytes(const unipool_device *device);

#endif /* UNIPOOL_CORE_CACHE_H_ */
