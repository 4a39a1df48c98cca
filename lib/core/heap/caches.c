#include "lib/core/heap/caches.h"

#include <string.h>

#include "lib/core/heap/table.h"

void unipool_caches_init(unipool_stream_caches *caches, unipool_heap *heap) {
  pthread_mutex_init(&caches->binding_lock, NULL);
  caches->heap = heap;
  caches->in_use = 1;
}

unipool_stream_cache *unipool_caches_search(unipool_stream_caches *caches, uint64_t key,
                                            _Atomic uint8_t *hint) {
  for (int index = 1, count = caches->in_use; index < count; index++) {
    if (UNIPOOL_PEEK(caches->keys[index]) != key) continue;
    UNIPOOL_POKE(*hint, (uint8_t)index);
    return &caches->all[index];
  }
  return NULL;
}

void unipool_caches_empty_bins(unipool_stream_caches *caches, unipool_stream_cache *cache) {
  unipool_block *bins[UNIPOOL_BINS];
  unipool_cache_lock(cache);
  bool any = UNIPOOL_PEEK(cache->binned);
  if (any) {
    memcpy(bins, cache->bins, sizeof bins);
    memset(cache->bins, 0, sizeof bins);
  }
  UNIPOOL_POKE(cache->binned, 0);
  cache->bin_limit = 0;
  unipool_cache_unlock(cache);
  for (int bin = 0; any && bin < UNIPOOL_BINS; bin++) {
    for (unipool_block *block = bins[bin], *next; block; block = next) {
      next = block->next;
      unipool_block_detach(block, UNIPOOL_BINNED);
      unipool_table_remove(block);
      unipool_heap_put(caches->heap, block);
    }
  }
}

void unipool_caches_empty_bins_over(unipool_stream_caches *caches, uint64_t bytes) {
  for (int index = 0, count = caches->in_use; index < count; index++) {
    unipool_stream_cache *cache = &caches->all[index];
    if (UNIPOOL_PEEK(cache->binned) > bytes) unipool_caches_empty_bins(caches, cache);
  }
}

/* Leaves the stream cache locked if it is the stream's. */
static bool lock_if_bound(unipool_stream_cache *cache, uint64_t key, uint64_t stream_id,
                          bool permanent) {
  if (!cache) return false;
  unipool_cache_lock(cache);
  if (cache->key == key && cache->inheritable) {
    cache->stream_id = stream_id;
    cache->inheritable = false;
  }
  /* With no id to go by, a stream cache must start afresh to become a permanent one. */
  bool same = cache->key == key && cache->stream_id == stream_id &&
              (cache->permanent || !permanent || stream_id);
  if (same) {
    cache->permanent |= permanent;
  } else {
    unipool_cache_unlock(cache);
  }
  return same;
}

/* An unused stream cache, or else the next one that has been quiet since the last pass over it. */
static unipool_stream_cache *choose(unipool_stream_caches *caches) {
  if (caches->in_use < UNIPOOL_CACHES) {
    unipool_heap_add_list(caches->heap, &caches->all[caches->in_use].list);
    return &caches->all[caches->in_use++];
  }
  for (int passed = 0;; passed++) {
    caches->next_victim = caches->next_victim % (UNIPOOL_CACHES - 1) + 1;
    unipool_stream_cache *cache = &caches->all[caches->next_victim];
    unipool_cache_lock(cache);
    bool quiet = !cache->active;
    cache->active = false;
    unipool_cache_unlock(cache);
    if (quiet || passed == UNIPOOL_CACHES) return cache;
  }
}

/* Turns the last stream's blocks into deferred frees: idle ones now, live ones at their free. */
static void evict(unipool_stream_caches *caches, unipool_stream_cache *cache) {
  uint32_t epoch = unipool_heap_defer_list(caches->heap, &cache->list);
  unipool_cache_lock(cache);
  cache->key = 0;
  cache->inheritable = false;
  cache->epoch = epoch;
  unipool_cache_unlock(cache);
  unipool_caches_empty_bins(caches, cache);
}

unipool_stream_cache *unipool_caches_bind(unipool_stream_caches *caches, uint64_t key,
                                          uint64_t stream_id, bool permanent) {
  unipool_stream_cache *cache = unipool_caches_find(caches, key);
  if (lock_if_bound(cache, key, stream_id, permanent)) return cache;
  unipool_lock(&caches->binding_lock, UNIPOOL_RANK_BINDING);
  cache = unipool_caches_find(caches, key);
  if (!lock_if_bound(cache, key, stream_id, permanent)) {
    if (!cache) cache = choose(caches);
    evict(caches, cache);
    unipool_cache_lock(cache);
    cache->key = key;
    cache->stream_id = stream_id;
    cache->permanent = permanent;
    UNIPOOL_POKE(caches->keys[cache - caches->all], key);
  }
  unipool_unlock(&caches->binding_lock, UNIPOOL_RANK_BINDING);
  return cache;
}

void unipool_cache_end_stream(unipool_stream_cache *cache, uint64_t key, uint64_t stream_id,
                              bool finished) {
  unipool_cache_lock(cache);
  if (cache->key == key)
    cache->inheritable = finished && (cache->inheritable || cache->stream_id == stream_id);
  unipool_cache_unlock(cache);
}

unipool_cache_totals unipool_caches_totals(const unipool_stream_caches *caches) {
  unipool_cache_totals totals = {0};
  for (int index = 0, count = caches->in_use; index < count; index++) {
    totals.binned += UNIPOOL_PEEK(caches->all[index].binned);
    totals.hits += UNIPOOL_PEEK(caches->all[index].hits);
    totals.misses += UNIPOOL_PEEK(caches->all[index].misses);
  }
  return totals;
}
