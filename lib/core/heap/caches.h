/* A pool's stream caches: finding a stream's, and passing them from stream to stream. */
#ifndef UNIPOOL_CORE_HEAP_CACHES_H_
#define UNIPOOL_CORE_HEAP_CACHES_H_

#include "lib/core/heap/cache.h"

enum {
  UNIPOOL_CACHES = 256, /* one framework alone has up to 129 streams on a device */
  UNIPOOL_HINT_BITS = 12
};

typedef struct unipool_stream_caches {
  atomic_int in_use;
  _Atomic uint64_t keys[UNIPOOL_CACHES];
  _Atomic uint8_t hints[1 << UNIPOOL_HINT_BITS];
  unipool_heap *heap;
  pthread_mutex_t binding_lock;
  int next_victim;
  unipool_stream_cache all[UNIPOOL_CACHES]; /* the first counts blocks with no stream */
} unipool_stream_caches;

void unipool_caches_init(unipool_stream_caches *caches, unipool_heap *heap);

unipool_stream_cache *unipool_caches_search(unipool_stream_caches *caches, uint64_t key,
                                            _Atomic uint8_t *hint);

/* Takes no lock, so the caller checks the stream cache's key once it has locked it. */
static inline unipool_stream_cache *unipool_caches_find(unipool_stream_caches *caches,
                                                        uint64_t key) {
  _Atomic uint8_t *hint = &caches->hints[unipool_hash(key, UNIPOOL_HINT_BITS)];
  uint8_t index = UNIPOOL_PEEK(*hint);
  if (UNIPOOL_PEEK(caches->keys[index]) == key) return &caches->all[index];
  return unipool_caches_search(caches, key, hint);
}

/* Returns the stream's cache, locked. It may take over a dead or quiet stream's. */
unipool_stream_cache *unipool_caches_bind(unipool_stream_caches *caches, uint64_t key,
                                          uint64_t stream_id, bool permanent);

/* If the stream's work has `finished`, the next stream with its handle inherits the cache. */
void unipool_cache_end_stream(unipool_stream_cache *cache, uint64_t key, uint64_t stream_id,
                              bool finished);

/* Moves binned blocks to the stream cache's free list, where they merge. */
void unipool_caches_empty_bins(unipool_stream_caches *caches, unipool_stream_cache *cache);

/* The same for each stream cache that has more than `bytes` in them. */
void unipool_caches_empty_bins_over(unipool_stream_caches *caches, uint64_t bytes);

typedef struct unipool_cache_totals {
  uint64_t binned;
  uint64_t hits;
  uint64_t misses;
} unipool_cache_totals;

unipool_cache_totals unipool_caches_totals(const unipool_stream_caches *caches);

#endif /* UNIPOOL_CORE_HEAP_CACHES_H_ */
