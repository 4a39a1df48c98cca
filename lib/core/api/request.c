#include "lib/core/api/request.h"

#include "lib/core/heap/table.h"
#include "lib/core/policy/growth.h"
#include "lib/core/policy/oom_message.h"
#include "lib/core/support/options.h"

void unipool_request_count_new(unipool_pool_state *pool, unipool_stream_cache *cache,
                               unipool_block *block, const unipool_request *request,
                               bool from_driver) {
  size_t rounded;
  int bin = unipool_bin_of(request->size, &rounded);
  block->bin = (uint8_t)(block->size == rounded ? bin : UNIPOOL_BINS);
  block->cache = cache;
  unipool_table_add(block);
  unipool_cache_lock(cache);
  UNIPOOL_BUMP(*(from_driver ? &cache->misses : &cache->hits), 1);
  unipool_request_count(pool, cache, block, request);
}

/* Takes released memory only if no block is pending, since that may return to this cache. */
unipool_block *unipool_request_from_list(unipool_pool_state *pool, unipool_stream_cache *cache,
                                         const unipool_request *request,
                                         const unipool_lookup *lookup) {
  bool none_pending = !UNIPOOL_PEEK(pool->order.pending.bytes);
  if (!none_pending && lookup->home == &pool->heap.released) return NULL;
  bool released_too = lookup->size > UNIPOOL_LARGEST_SMALL && none_pending;
  unipool_block *block = unipool_heap_take(&pool->heap, lookup,
                                           released_too ? UNIPOOL_RELEASED_TOO : UNIPOOL_OWN_LIST);
  if (!block && released_too) block = unipool_grow_without_driver(pool, lookup);
  if (block) unipool_request_count_new(pool, cache, block, request, false);
  return block;
}

void unipool_request_report(unipool_pool_state *pool, const unipool_block *block) {
  if (!unipool_trace_is_on()) return;
  /* An unrouted library may have just freed as much, and must not seem to hold it still. */
  if (block->size > UNIPOOL_LARGEST_SMALL) unipool_features.profiler.sample(pool);
  unipool_features.profiler.event("allocate", unipool_block_describe(block),
                                  UNIPOOL_PEEK(block->owner));
}

void unipool_trace_free(const unipool_block *block, unipool_stream named) {
  if (!unipool_trace_is_on()) return;
  /* In a trace, a block that has gone to sleep has left the device already. */
  if (unipool_memory_sleeps(&unipool_pool_numbered(block->device)->memory, block->segment->region))
    return;
  unipool_block_info info = unipool_block_describe(block);
  if (named != UNIPOOL_NO_STREAM) info.stream = named;
  unipool_features.profiler.event("free", info, UNIPOOL_PEEK(block->owner));
}

void unipool_request_fail(unipool_pool_state *pool, const unipool_request *request) {
  pool->oom.failures++;
  if (pool->memory.on_the_host) {
    unipool_features.pinned.explain(pool, request->size);
  } else {
    unipool_oom_explain(pool, request);
  }
  if (unipool_features.profiler.explain) unipool_features.profiler.explain(pool);
  unipool_oom_remember(pool, request->size);
  if (!unipool_trace_is_on()) return;
  /* The process may be about to end, so the failure and the totals behind it go to disk now. */
  unipool_features.profiler.sample(pool);
  unipool_features.profiler.event(
      "allocate failure",
      (unipool_block_info){NULL, request->size, request->device, request->stream}, request->owner);
  unipool_features.profiler.flush();
}

enum { POISON = 0xFF /* NaN in every floating-point type */ };

void unipool_poison(const unipool_memory *memory, const unipool_block *block,
                    const unipool_stream_view *view) {
  if (!unipool_option_value(UNIPOOL_OPTION_POISON) || memory->on_the_host ||
      block->segment->source->spills || unipool_memory_sleeps(memory, block->segment->region))
    return;
  unipool_scope scope;
  if (unipool_scope_enter(&scope, view ? view->context->handle : memory->device->primary.handle))
    return;
  unipool_stream stream = view ? view->stream : memory->device->own_stream;
  unipool_capturing capturing;
  if (!unipool_stream_capturing(stream, &capturing) && !capturing &&
      !unipool_cuda.fill(unipool_block_address(block), POISON, block->size, stream) && !view) {
    unipool_cuda.stream_sync(stream);
  }
  unipool_scope_leave(&scope);
}
