/* Allocating, recording and freeing blocks of pinned host memory. */
#include "lib/core/adapter.h"
#include "lib/core/api/free.h"
#include "lib/core/api/request.h"
#include "lib/core/heap/table.h"
#include "lib/core/policy/release.h"
#include "lib/core/policy/slow_path.h"
#include "lib/core/support/message.h"
#include "lib/features/pinned/host_pool.h"

/* Each power of two has a stream cache, under a key that is no stream's. */
static uint64_t key_of_class(const unipool_request *request) {
  int exponent = unipool_ceil_log2(unipool_max(request->size, UNIPOOL_ALIGNMENT));
  return unipool_cache_key(2 * (uint64_t)exponent, request->owner);
}

/* Leaves the stream cache locked. A block whose every use is known returns to anyone. */
static inline unipool_stream_cache *cache_for(unipool_pool_state *pool,
                                              const unipool_request *request,
                                              unipool_host_reuse reuse, unipool_free_list **home) {
  unipool_stream_cache *cache = &pool->caches.all[0];
  *home = &pool->heap.released;
  if (reuse == UNIPOOL_REUSE_IN_SIZE_CLASS) {
    cache = unipool_caches_bind(&pool->caches, key_of_class(request), 0, true);
    *home = &cache->list;
  } else {
    unipool_cache_lock(cache);
  }
  return cache;
}

/* As unipool_request_from_cache. */
static inline unipool_block *from_cache(unipool_pool_state *pool, unipool_stream_cache *cache,
                                        unipool_free_list *home, const unipool_request *request,
                                        unipool_lookup *lookup) {
  if (request->size <= UNIPOOL_LARGEST_SMALL)
    return unipool_request_from_cache(pool, cache, home, request, lookup);
  cache->active = true;
  size_t size = unipool_host_rounds(pool) ? (size_t)1 << unipool_ceil_log2(request->size)
                                          : unipool_round_up(request->size, UNIPOOL_HOST_PAGE);
  *lookup = (unipool_lookup){size, home, cache->epoch};
  unipool_cache_unlock(cache);
  return unipool_request_from_list(pool, cache, request, lookup);
}

static unipool_request describe(size_t size, unipool_owner owner) {
  return (unipool_request){size, UNIPOOL_HOST, UNIPOOL_NO_STREAM, .owner = owner};
}

void *unipool_adapter_host_try_alloc(size_t size, unipool_owner owner, unipool_host_reuse reuse) {
  unipool_pool_state *pool = unipool_host_pool;
  if (!pool || UNIPOOL_PEEK(unipool_forked) || UNIPOOL_PEEK(pool->settings.watched) ||
      size - 1 >= UNIPOOL_LARGEST_REQUEST || reuse == UNIPOOL_REUSE_NEVER)
    return NULL;
  unipool_request request = describe(size, owner);
  unipool_free_list *home;
  unipool_lookup lookup;
  unipool_stream_cache *cache = cache_for(pool, &request, reuse, &home);
  unipool_block *block = from_cache(pool, cache, home, &request, &lookup);
  if (!block) return NULL;
  unipool_request_mark(block);
  return unipool_block_publish(block);
}

/* Unpins what is idle, earlier spills included. The request has just waited for the device. */
static void make_room_to_spill(unipool_pool_state *pool) {
  unipool_release_finished(pool);
  unipool_slow_path_lock(pool);
  unipool_free_segments(pool, UNIPOOL_PLAIN_TOO);
  unipool_slow_path_unlock(pool);
}

static unipool_status obtain(unipool_pool_state *pool, const unipool_request *request,
                             unipool_host_reuse reuse, bool optional, unipool_block **block) {
  if (request->size > UNIPOOL_LARGEST_REQUEST) return UNIPOOL_OUT_OF_MEMORY;
  unipool_free_list *home;
  unipool_lookup lookup = {request->size, .source = pool->memory.source};
  unipool_stream_cache *cache = &pool->caches.all[0];
  if (reuse != UNIPOOL_REUSE_NEVER) {
    cache = cache_for(pool, request, reuse, &home);
    if ((*block = from_cache(pool, cache, home, request, &lookup))) return UNIPOOL_OK;
  } else {
    make_room_to_spill(pool);
  }
  bool from_driver;
  lookup.optional = optional;
  UNIPOOL_TRY(unipool_slow_path(pool, cache, &lookup, block, &from_driver));
  unipool_request_count_new(pool, cache, *block, request, from_driver);
  return UNIPOOL_OK;
}

static unipool_status allocate(void **ptr, size_t size, unipool_owner owner,
                               unipool_host_reuse reuse, int device, bool optional) {
  if (!ptr) return unipool_fail(UNIPOOL_INVALID_ARGUMENT, "the place for the pointer is NULL");
  *ptr = unipool_adapter_host_try_alloc(size, owner, reuse);
  if (*ptr || !size) return UNIPOOL_OK;
  unipool_request request = describe(size, owner);
  unipool_pool_state *pool;
  unipool_scope scope;
  unipool_block *block;
  UNIPOOL_TRY(unipool_start_host(&pool, device));
  UNIPOOL_TRY(unipool_pool_enter(pool, &scope));
  const char *interrupted = unipool_requester;
  unipool_requester = unipool_owner_name(owner);
  unipool_status status = obtain(pool, &request, reuse, optional, &block);
  unipool_requester = interrupted;
  if (status == UNIPOOL_OUT_OF_MEMORY && !optional) unipool_request_fail(pool, &request);
  if (!status) {
    unipool_request_mark(block);
    unipool_request_report(pool, block);
    *ptr = unipool_block_publish(block);
  }
  unipool_scope_leave(&scope);
  return status;
}

unipool_status unipool_adapter_host_alloc(void **ptr, size_t size, unipool_owner owner,
                                          unipool_host_reuse reuse, int device) {
  return allocate(ptr, size, owner, reuse, device, false);
}

unipool_status unipool_adapter_host_alloc_if_room(void **ptr, size_t size, unipool_owner owner,
                                                  unipool_host_reuse reuse, int device) {
  return allocate(ptr, size, owner, reuse, device, true);
}

unipool_status unipool_host_alloc(void **ptr, size_t size) {
  return unipool_adapter_host_alloc(ptr, size, 0, UNIPOOL_REUSE_AFTER_STREAMS, 0);
}

static unipool_status record_copy(unipool_block *block, unipool_stream stream, int ordinal) {
  unipool_device *device;
  unipool_stream_view view;
  unipool_order *order = &unipool_host_pool->order;
  UNIPOOL_TRY(unipool_device_start(&device, ordinal));
  UNIPOOL_TRY(unipool_stream_examine(&view, device, stream));
  if (view.capturing || view.context->serial || block->needs_marker)
    return unipool_order_note_use(order, block, &view, false);
  unipool_order_note_device(order, view.context->device);
  if (!unipool_pending_record_now(block, &view)) block->needs_marker = true;
  return UNIPOOL_OK;
}

static unipool_block *claim_around_on_host(const void *address) {
  unipool_pool_state *pool = unipool_host_pool;
  if (!pool || unipool_forked) return NULL;
  unipool_block *block = unipool_table_claim_on_host(address);
  uintptr_t start = block ? 0 : unipool_heap_start_of(&pool->heap, (uintptr_t)address);
  return start ? unipool_table_claim_on_host((void *)start) : block;
}

unipool_status unipool_adapter_host_record(const void *address, unipool_stream stream, int device,
                                           unipool_lifetime lifetime) {
  unipool_block *block = claim_around_on_host(address);
  if (!block) return UNIPOOL_INVALID_POINTER;
  unipool_status status = lifetime == UNIPOOL_STREAM_MAY_DIE || stream == CU_STREAM_PER_THREAD
                              ? record_copy(block, stream, device)
                              : unipool_record_claimed(block, stream, device, lifetime);
  unipool_block_publish(block);
  return status;
}

/* In a forked child the memory is the parent's. */
static unipool_block *claim(void *ptr) {
  return ptr && !UNIPOOL_PEEK(unipool_forked) ? unipool_table_claim_on_host(ptr) : NULL;
}

static unipool_status free_claimed(unipool_block *block, unipool_stream stream) {
  unipool_pool_state *pool = unipool_host_pool;
  bool freed = stream == UNIPOOL_NO_STREAM && unipool_try_free_claimed(pool, block);
  return freed ? UNIPOOL_OK : unipool_free_claimed(pool, block, stream);
}

bool unipool_adapter_host_try_free(void *ptr) {
  unipool_block *block = claim(ptr);
  if (!block) return false;
  if (unipool_try_free_claimed(unipool_host_pool, block)) return true;
  unipool_block_publish(block);
  return false;
}

size_t unipool_adapter_host_drop(void *ptr) {
  unipool_block *block = claim(ptr);
  if (!block) return 0;
  size_t size = UNIPOOL_PEEK(block->requested);
  free_claimed(block, UNIPOOL_NO_STREAM);
  return size;
}

unipool_status unipool_host_free(void *ptr, unipool_stream stream) {
  unipool_block *block = claim(ptr);
  if (block) return free_claimed(block, stream);
  return ptr && !unipool_forked ? unipool_table_refuse(ptr, "free") : UNIPOOL_OK;
}
