/* Live and peak bytes per owner, with no counter that all streams write. See "Counters" in
 * docs/design.md. An index is an owner, or UNIPOOL_ALL_OWNERS. */
#ifndef UNIPOOL_CORE_HEAP_COUNTERS_H_
#define UNIPOOL_CORE_HEAP_COUNTERS_H_

#include "lib/core/heap/caches.h"

typedef struct unipool_counters {
  unipool_stream_caches *caches;
  _Atomic uint64_t limits[UNIPOOL_MAX_OWNERS]; /* 0 for none */
  _Alignas(128) _Atomic uint64_t peaks[UNIPOOL_COUNTS];
  atomic_bool sharing_peak;
} unipool_counters;

/* Needs the cache's lock. On true, call unipool_counters_update_peaks after unlocking. */
static inline bool unipool_count_add(unipool_stream_cache *cache, unipool_owner owner,
                                     uint64_t bytes) {
  unipool_count *own = &cache->counts[owner];
  unipool_count *all = &cache->counts[UNIPOOL_ALL_OWNERS];
  uint64_t own_live = UNIPOOL_PEEK(own->live) + bytes;
  uint64_t all_live = UNIPOOL_PEEK(all->live) + bytes;
  UNIPOOL_POKE(own->live, own_live);
  UNIPOOL_POKE(all->live, all_live);
  return own_live > UNIPOOL_PEEK(own->ceiling) || all_live > UNIPOOL_PEEK(all->ceiling);
}

/* Under the lock of the block's stream cache. */
static inline void unipool_count_remove(const unipool_block *block) {
  uint64_t bytes = UNIPOOL_PEEK(block->requested);
  UNIPOOL_BUMP(block->cache->counts[UNIPOOL_PEEK(block->owner)].live, -bytes);
  UNIPOOL_BUMP(block->cache->counts[UNIPOOL_ALL_OWNERS].live, -bytes);
}

void unipool_counters_update_peaks(unipool_counters *counters, unipool_stream_cache *cache,
                                   unipool_owner owner);
uint64_t unipool_counters_live(const unipool_counters *counters, int index);
void unipool_counters_reset_peaks(unipool_counters *counters);

static inline bool unipool_counters_allow(const unipool_counters *counters, unipool_owner owner,
                                          uint64_t bytes) {
  uint64_t limit = UNIPOOL_PEEK(counters->limits[owner]);
  return !limit || (bytes <= limit && unipool_counters_live(counters, owner) <= limit - bytes);
}

#endif /* UNIPOOL_CORE_HEAP_COUNTERS_H_ */
