/* Allocation: try_alloc serves a hit from the stream cache, and allocate handles the rest. */
#include "lib/core/adapter.h"
#include "lib/core/api/request.h"
#include "lib/core/api/start.h"
#include "lib/core/policy/callbacks.h"
#include "lib/core/policy/peers.h"
#include "lib/core/policy/slow_path.h"
#include "lib/core/support/message.h"
#include "lib/core/support/options.h"

static inline bool is_permanent(const unipool_request *request) {
  return request->lifetime == UNIPOOL_STREAM_PERMANENT ||
         unipool_stream_is_default(request->stream);
}

/* Asking a capturing stream for its id would break the capture, so that is asked first. */
static inline CUresult identify(unipool_stream stream, unsigned long long *id) {
  return unipool_cuda.stream_id && !unipool_stream_is_default(stream)
             ? unipool_cuda.stream_id(stream, id)
             : CUDA_SUCCESS;
}

/* Inlined, so that a hit skips the tests on its caller's constant arguments. */
__attribute__((always_inline)) static inline void *try_alloc(const unipool_request *request) {
  unipool_pool_state *pool = unipool_pool_started(request->device);
  if (!pool || UNIPOOL_PEEK(unipool_forked) || UNIPOOL_PEEK(pool->settings.watched) ||
      request->size - 1 >= UNIPOOL_LARGEST_REQUEST || request->stream == UNIPOOL_NO_STREAM ||
      !unipool_counters_allow(&pool->counters, request->owner, request->size)) {
    return NULL;
  }
  uint64_t stream_key = unipool_stream_fast_key(pool->device, request->stream);
  bool permanent = is_permanent(request);
  unsigned long long id = 0;
  if (!stream_key || (!permanent && identify(request->stream, &id))) return NULL;
  uint64_t key = unipool_cache_key(stream_key, request->owner);
  bool has_mark = __builtin_expect(UNIPOOL_PEEK(unipool_features.regions.in_use), 0);
  uint32_t mark = 0;
  if (has_mark) {
    mark = unipool_features.profiler.mark(request->owner);
    int region = unipool_features.regions.of_mark(mark);
    if (region < 0) return NULL;
    key = unipool_key_in(key, region);
  }
  unipool_stream_cache *cache = unipool_caches_find(&pool->caches, key);
  if (!cache) return NULL;

  unipool_cache_lock(cache);
  if (cache->key != key || !(permanent ? cache->permanent : cache->stream_id == id)) {
    unipool_cache_unlock(cache);
    return NULL;
  }
  unipool_lookup lookup;
  unipool_block *block = unipool_request_from_cache(pool, cache, &cache->list, request, &lookup);
  if (!block) return NULL;
  has_mark ? unipool_request_mark_as(block, mark) : unipool_request_mark(block);
  return unipool_block_publish(block);
}

static unipool_status from_slow_path(unipool_pool_state *pool, unipool_stream_cache *cache,
                                     const unipool_request *request, unipool_lookup *lookup,
                                     unipool_block **block) {
  bool from_driver;
  /* An exact size lets users' own checkers see an overrun when the cache is off. */
  if (!pool->settings.cache_limit) lookup->size = request->size;
  unipool_status status = unipool_slow_path(pool, cache, lookup, block, &from_driver);
  if (status == UNIPOOL_OUT_OF_MEMORY && unipool_features.pinned.spill)
    status = unipool_features.pinned.spill(pool, request, lookup, block);
  if (!status) unipool_request_count_new(pool, cache, *block, request, from_driver);
  return status;
}

/* Only the program can bring an owner back under its own limit. */
static bool make_allowed(const unipool_pool_state *pool, const unipool_request *request) {
  return unipool_request_allowed(pool, request) ||
         (request->size <= pool->counters.limits[request->owner] &&
          unipool_callbacks_run(pool, request->size) && unipool_request_allowed(pool, request));
}

/* `view` is NULL for a request with no stream. */
static unipool_status obtain(unipool_pool_state *pool, const unipool_request *request,
                             const unipool_stream_view *view, unipool_block **block) {
  if (!make_allowed(pool, request)) return UNIPOOL_OUT_OF_MEMORY;
  unipool_lookup lookup = {.size = unipool_round_up(request->size, UNIPOOL_ALIGNMENT)};
  if (unipool_features.regions.in_use)
    UNIPOOL_TRY(unipool_features.regions.prepare(pool, request->owner, &lookup.region));
  unipool_stream_cache *cache = &pool->caches.all[0];
  if (!view || view->capturing == UNIPOOL_UNUSABLE)
    return from_slow_path(pool, cache, request, &lookup, block);

  uint64_t key = unipool_key_in(unipool_cache_key(view->key, request->owner), lookup.region);
  if (view->capturing == UNIPOOL_CAPTURING) {
    uint64_t capture;
    UNIPOOL_TRY(unipool_captures_follow(&pool->order.captures, view, &capture));
    UNIPOOL_TRY(unipool_captures_list(&pool->order.captures, capture, view, key, &lookup));
    return from_slow_path(pool, cache, request, &lookup, block);
  }

  unsigned long long id = 0;
  UNIPOOL_TRY(unipool_driver_status(identify(view->stream, &id), "examining the stream"));
  cache = unipool_caches_bind(&pool->caches, key, id, is_permanent(request));
  *block = unipool_request_from_cache(pool, cache, &cache->list, request, &lookup);
  return *block ? UNIPOOL_OK : from_slow_path(pool, cache, request, &lookup, block);
}

__attribute__((noinline)) static unipool_status allocate(void **ptr,
                                                         const unipool_request *request) {
  if (!request->size) return unipool_device_check(request->device);
  unipool_pool_state *pool;
  UNIPOOL_TRY(unipool_start(&pool, request->device));
  if (!request->asks_for_peers) UNIPOOL_TRY(unipool_peers_open_all());
  unipool_stream_view examined;
  const unipool_stream_view *view = request->stream == UNIPOOL_NO_STREAM ? NULL : &examined;
  /* With no stream, this still makes the thread's context known to the markers. */
  UNIPOOL_TRY(unipool_stream_examine(&examined, pool->device, view ? request->stream : NULL));
  unipool_order_note_device(&pool->order, examined.context->device);

  unipool_scope scope;
  unipool_block *block;
  UNIPOOL_TRY(unipool_pool_enter(pool, &scope));
  const char *interrupted = unipool_requester;
  unipool_requester = unipool_owner_name(request->owner);
  unipool_status status = obtain(pool, request, view, &block);
  unipool_requester = interrupted;
  if (status == UNIPOOL_OUT_OF_MEMORY) unipool_request_fail(pool, request);
  if (!status) {
    unipool_poison(&pool->memory, block, view);
    unipool_request_mark(block);
    unipool_request_report(pool, block);
    *ptr = unipool_block_publish(block);
  }
  unipool_scope_leave(&scope);
  return status;
}

__attribute__((always_inline)) static inline unipool_status alloc(void **ptr,
                                                                  const unipool_request *request) {
  if (!ptr) return unipool_fail(UNIPOOL_INVALID_ARGUMENT, "the place for the pointer is NULL");
  *ptr = try_alloc(request);
  return *ptr ? UNIPOOL_OK : allocate(ptr, request);
}

void *unipool_adapter_try_alloc(const unipool_request *request) { return try_alloc(request); }

unipool_status unipool_adapter_alloc(void **ptr, const unipool_request *request) {
  return alloc(ptr, request);
}

unipool_status unipool_alloc(void **ptr, size_t size, int device, unipool_stream stream) {
  return alloc(ptr, &(unipool_request){size, device, stream, UNIPOOL_STREAM_MAY_DIE, 0, false});
}

unipool_status unipool_alloc_as(void **ptr, size_t size, int device, unipool_stream stream,
                                unipool_owner owner) {
  if (ptr) *ptr = NULL;
  UNIPOOL_TRY(unipool_owner_check(owner));
  return alloc(ptr, &(unipool_request){size, device, stream, UNIPOOL_STREAM_MAY_DIE, owner, false});
}
