/* The steps that all allocations share: cache lookup, counting, marking, tracing and poisoning. */
#ifndef UNIPOOL_CORE_API_REQUEST_H_
#define UNIPOOL_CORE_API_REQUEST_H_

#include "lib/core/policy/features.h"

/* Larger than any address space, and small enough to multiply. */
#define UNIPOOL_LARGEST_REQUEST ((size_t)1 << 56)

static inline bool unipool_request_allowed(const unipool_pool_state *pool,
                                           const unipool_request *request) {
  return request->size <= UNIPOOL_LARGEST_REQUEST &&
         unipool_counters_allow(&pool->counters, request->owner, request->size);
}

/* Gives a counted block its site and tag. */
static inline void unipool_request_mark_as(unipool_block *block, uint32_t mark) {
  UNIPOOL_POKE(block->site, mark);
  if (unipool_profile_is_on()) unipool_features.profiler.note_allocation(block);
}

/* The same, with this thread's. Until marking starts, every record's mark is still 0. */
static inline void unipool_request_mark(unipool_block *block) {
  if (__builtin_expect(UNIPOOL_PEEK(unipool_features.profiler.marking), 0))
    unipool_request_mark_as(block, unipool_features.profiler.mark(UNIPOOL_PEEK(block->owner)));
}

/* Enters with the stream cache locked, and leaves with it unlocked. */
static inline void unipool_request_count(unipool_pool_state *pool, unipool_stream_cache *cache,
                                         unipool_block *block, const unipool_request *request) {
  bool over_ceiling = unipool_count_add(cache, request->owner, request->size);
  unipool_cache_unlock(cache);
  if (over_ceiling) unipool_counters_update_peaks(&pool->counters, cache, request->owner);
  UNIPOOL_POKE(block->requested, request->size);
  UNIPOOL_POKE(block->owner, (uint8_t)request->owner);
  UNIPOOL_POKE(block->stream, request->stream);
}

/* Under the lock of the block's stream cache. */
static inline void unipool_request_uncount(unipool_block *block) {
  unipool_count_remove(block);
  if (unipool_profile_is_on()) unipool_features.profiler.note_free(block);
}

/* Counts a block that has come off a free list, and adds it to the table. */
void unipool_request_count_new(unipool_pool_state *pool, unipool_stream_cache *cache,
                               unipool_block *block, const unipool_request *request,
                               bool from_driver);

unipool_block *unipool_request_from_list(unipool_pool_state *pool, unipool_stream_cache *cache,
                                         const unipool_request *request,
                                         const unipool_lookup *lookup);

/* Enters with the stream cache locked, and leaves with it unlocked. On a miss, `lookup` is filled
 * in. */
__attribute__((always_inline)) static inline unipool_block *unipool_request_from_cache(
    unipool_pool_state *pool, unipool_stream_cache *cache, unipool_free_list *home,
    const unipool_request *request, unipool_lookup *lookup) {
  size_t rounded;
  int bin = unipool_bin_of(request->size, &rounded);
  cache->active = true;
  unipool_block *block = bin < UNIPOOL_BINS ? unipool_bin_take(cache, bin, rounded) : NULL;
  if (__builtin_expect(block != NULL, 1)) {
    UNIPOOL_BUMP(cache->hits, 1);
    unipool_request_count(pool, cache, block, request);
    return block;
  }
  *lookup = (unipool_lookup){rounded, home, cache->epoch, .region = unipool_key_region(cache->key)};
  unipool_cache_unlock(cache);
  return unipool_request_from_list(pool, cache, request, lookup);
}

/* Traces a success. Needs a scope. */
void unipool_request_report(unipool_pool_state *pool, const unipool_block *block);

/* `named` is the stream of the free, or UNIPOOL_NO_STREAM. */
void unipool_trace_free(const unipool_block *block, unipool_stream named);

/* Counts and traces an out-of-memory request, and sets the thread's message. Needs a scope. */
void unipool_request_fail(unipool_pool_state *pool, const unipool_request *request);

/* With the `poison` option, overwrites the block in stream order, or at once if `view` is NULL. */
void unipool_poison(const unipool_memory *memory, const unipool_block *block,
                    const unipool_stream_view *view);

#endif /* UNIPOOL_CORE_API_REQUEST_H_ */
