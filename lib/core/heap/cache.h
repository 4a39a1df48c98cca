/* A stream cache holds the blocks that one owner has freed on one stream, and its share of the
 * counters. See "The algorithm" in docs/design.md. */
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

/* Fields change under `locked`, except the free list. The atomic ones are also read without it. */
typedef struct unipool_stream_cache {
  _Alignas(128) atomic_bool locked;
  bool permanent;   /* its stream's handle can never pass to another */
  bool inheritable; /* its stream ended idle; the next with that handle takes over */
  bool active;      /* allocated from since the last search for one to evict */
  uint32_t epoch;   /* the free list's */
  uint64_t key;
  uint64_t stream_id; /* 0 if the driver has none */
  uint64_t bin_limit;
  _Atomic uint64_t binned;
  _Atomic uint64_t hits;
  _Atomic uint64_t misses;
  unipool_count counts[UNIPOOL_COUNTS];
  /* Small blocks wait here unmerged, so that a hit needs no lock but the stream cache's. */
  unipool_block *bins[UNIPOOL_BINS];
  unipool_free_list list;
} unipool_stream_cache;

static inline uint64_t unipool_cache_key(uint64_t stream_key, unipool_owner owner) {
  return stream_key ^ (uint64_t)owner << 52;
}

/* Each region has stream caches of its own, with its number in the top byte of their keys. */
static inline uint64_t unipool_key_in(uint64_t key, int region) {
  return key | (uint64_t)region << 56;
}
static inline int unipool_key_region(uint64_t key) { return (int)(key >> 56); }
static inline uint64_t unipool_key_without_region(uint64_t key) { return key << 8 >> 8; }

/* A spin lock: it is held for a few instructions, and a mutex costs twice the atomic operations. */
static inline void unipool_cache_lock(unipool_stream_cache *cache) {
  unipool_rank_enter(UNIPOOL_RANK_CACHE);
  while (atomic_exchange_explicit(&cache->locked, true, memory_order_acquire)) sched_yield();
}

static inline void unipool_cache_unlock(unipool_stream_cache *cache) {
  atomic_store_explicit(&cache->locked, false, memory_order_release);
  unipool_rank_leave(UNIPOOL_RANK_CACHE);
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

/* The rest run under the stream cache's lock. */

/* Whether the stream with this key is the block's own. If the handle has passed to a new stream,
 * the next allocation notices, and turns the cache's blocks into deferred frees. */
static inline bool unipool_cache_is_on(const unipool_block *block, uint64_t stream_key) {
  const unipool_stream_cache *cache = block->cache;
  return unipool_key_without_region(cache->key) ==
             unipool_cache_key(stream_key, UNIPOOL_PEEK(block->owner)) &&
         (cache->permanent || cache->stream_id);
}

/* When sizes vary, taking a block up to an eighth larger halves both misses and idle bytes. */
static inline unipool_block *unipool_bin_take(unipool_stream_cache *cache, int bin,
                                              size_t rounded) {
  unipool_block *block = cache->bins[bin];
  for (int larger = bin + 1; !block; larger++) {
    if (larger > bin + UNIPOOL_CLASSES_PER_EIGHTH || larger == UNIPOOL_BINS) return NULL;
    block = cache->bins[larger];
    if (block && block->size > rounded + rounded / 8) return NULL;
  }
  cache->bins[block->bin] = block->next;
  UNIPOOL_BUMP(cache->binned, -block->size);
  unipool_block_detach(block, UNIPOOL_BINNED);
  return block;
}

/* Fails if the stream cache has passed to another stream, or its bins are at their limit. */
static inline bool unipool_bin_put(unipool_stream_cache *cache, unipool_block *block) {
  uint64_t binned = UNIPOOL_PEEK(cache->binned) + block->size;
  if (block->epoch != cache->epoch || binned > cache->bin_limit) return false;
  unipool_block_attach(block, UNIPOOL_BINNED);
  block->next = cache->bins[block->bin];
  cache->bins[block->bin] = block;
  UNIPOOL_POKE(cache->binned, binned);
  return true;
}

#endif /* UNIPOOL_CORE_HEAP_CACHE_H_ */
