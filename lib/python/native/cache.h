/* Small numbers by a 64-bit hash, for threads that take no lock. A word is a number under the top
 * bits of its hash, so that it is read and written whole. A full set forgets its oldest. */
#ifndef UNIPOOL_PYTHON_NATIVE_CACHE_H_
#define UNIPOOL_PYTHON_NATIVE_CACHE_H_

#include "lib/features/profiler/marks.h"

enum { CACHE_WAYS = 4, CACHE_VALUES = UNIPOOL_MOST_SITES };

#define CACHE(name, bits) _Alignas(CACHE_WAYS * sizeof(uint64_t)) _Atomic uint64_t name[1 << (bits)]

/* Never 0, as an empty word is. */
static inline uint64_t cache_key(uint64_t hash) { return (hash / CACHE_VALUES | 1) * CACHE_VALUES; }

static inline _Atomic uint64_t *cache_set(_Atomic uint64_t *cache, int bits, uint64_t hash) {
  return &cache[unipool_hash(hash, bits) / CACHE_WAYS * CACHE_WAYS];
}

static inline bool cache_find(_Atomic uint64_t *cache, int bits, uint64_t hash, uint32_t *value) {
  _Atomic uint64_t *set = cache_set(cache, bits, hash);
  for (int way = 0; way < CACHE_WAYS; way++) {
    uint64_t found = atomic_load_explicit(&set[way], memory_order_acquire) ^ cache_key(hash);
    if (found >= CACHE_VALUES) continue;
    *value = (uint32_t)found;
    return true;
  }
  return false;
}

static inline void cache_put(_Atomic uint64_t *cache, int bits, uint64_t hash, uint32_t value) {
  _Atomic uint64_t *set = cache_set(cache, bits, hash);
  int way = 0;
  while (way < CACHE_WAYS - 1 && (set[way] ^ cache_key(hash)) >= CACHE_VALUES) way++;
  for (; way; way--) set[way] = set[way - 1];
  set[0] = cache_key(hash) | value;
}

#endif /* UNIPOOL_PYTHON_NATIVE_CACHE_H_ */
