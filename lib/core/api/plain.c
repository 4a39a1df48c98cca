/* Plain memory that an adapter's library takes from the driver itself, as IPC handles and RDMA
 * need. It lies outside the driver's pool, and counts in our limit and statistics all the same. */
#include <search.h>

#include "lib/core/api/request.h"
#include "lib/core/api/start.h"
#include "lib/core/policy/recovery.h"
#include "lib/core/support/message.h"

/* Not in the table of blocks, where a free or a recorded stream would find them. */
static void *tree;
static pthread_mutex_t tree_lock = PTHREAD_MUTEX_INITIALIZER;

typedef struct attempt {
  unipool_take *take;
  void *argument;
  size_t size;
  void *ptr;
} attempt;

static unipool_status try_within_limit(unipool_pool_state *pool, unipool_effort effort,
                                       void *argument) {
  attempt *now = argument;
  if (!unipool_growth_count_plain(pool, now->size, effort)) return UNIPOOL_OUT_OF_MEMORY;
  unipool_status status = now->take(&now->ptr, now->size, now->argument);
  if (status || !now->ptr) pool->memory.plain -= now->size;
  return status;
}

static unipool_status add_record(unipool_pool_state *pool, void *ptr, size_t size,
                                 unipool_block **block) {
  unipool_scope scope;
  if (!unipool_pool_enter(pool, &scope)) {
    unipool_memory_note_peaks(&pool->memory);
    unipool_scope_leave(&scope);
  }
  unipool_segment segment = {.address = (uintptr_t)ptr,
                             .size = size,
                             .source = &unipool_counted_source,
                             .kind = UNIPOOL_SINGLE};
  *block = unipool_heap_grow(&pool->heap, &segment, &(unipool_lookup){.size = size}, false);
  if (*block) return UNIPOOL_OK;
  pool->memory.plain -= size;
  return unipool_fail_host_memory();
}

/* Gives a detached block, or NULL if `take` gave no address. */
static unipool_status take_or_recover(unipool_pool_state *pool, size_t size, unipool_take *take,
                                      void *argument, unipool_block **block) {
  attempt now = {take, argument, size, NULL};
  *block = NULL;
  unipool_status status = try_within_limit(pool, UNIPOOL_IF_ROOM, &now);
  if (status == UNIPOOL_OUT_OF_MEMORY) {
    unipool_scope scope;
    UNIPOOL_TRY(unipool_pool_enter(pool, &scope));
    status = unipool_recover(pool, size, try_within_limit, &now);
    unipool_scope_leave(&scope);
  }
  return status || !now.ptr ? status : add_record(pool, now.ptr, size, block);
}

static int by_address(const void *one, const void *other) {
  uintptr_t first = unipool_block_address(one);
  uintptr_t second = unipool_block_address(other);
  return (first > second) - (first < second);
}

/* Detaches and returns any older block at that address, whose free we did not see. */
static unipool_block *add_to_tree(unipool_block *block) {
  unipool_block *stale = NULL;
  unipool_lock(&tree_lock, UNIPOOL_RANK_TABLE);
  unipool_block **entry = tsearch(block, &tree, by_address);
  if (entry && *entry != block) {
    stale = *entry;
    *entry = block;
  }
  unipool_unlock(&tree_lock, UNIPOOL_RANK_TABLE);
  if (stale) unipool_block_detach(stale, UNIPOOL_LIVE);
  return stale;
}

static unipool_block *claim(const void *ptr) {
  unipool_block key = {.word = (uintptr_t)ptr};
  if (unipool_block_address(&key) != (uintptr_t)ptr) return NULL;
  unipool_lock(&tree_lock, UNIPOOL_RANK_TABLE);
  unipool_block **entry = tfind(&key, &tree, by_address);
  unipool_block *block = entry ? *entry : NULL;
  if (block) tdelete(block, &tree, by_address);
  unipool_unlock(&tree_lock, UNIPOOL_RANK_TABLE);
  if (block) unipool_block_detach(block, UNIPOOL_LIVE);
  return block;
}

static void forget_plain(unipool_block *block) {
  unipool_trace_free(block, UNIPOOL_NO_STREAM);
  unipool_cache_lock(block->cache);
  unipool_request_uncount(block);
  unipool_cache_unlock(block->cache);
  unipool_pool_state *pool = unipool_pool_started(block->device);
  pool->memory.plain -= block->size;
  unipool_block_mark_free(block);
  unipool_heap_forget_segment(&pool->heap, block);
}

static void track_plain(unipool_pool_state *pool, unipool_block *block,
                        const unipool_request *request) {
  block->cache = &pool->caches.all[0];
  unipool_cache_lock(block->cache);
  UNIPOOL_BUMP(block->cache->misses, 1);
  unipool_request_count(pool, block->cache, block, request);
  unipool_request_mark(block);
  unipool_block_publish(block);
  unipool_block_info info = unipool_block_describe(block);
  unipool_block *stale = add_to_tree(block);
  if (stale) forget_plain(stale);
  if (unipool_trace_is_on()) unipool_features.profiler.event("allocate", info, request->owner);
}

static unipool_status take_plain(void **ptr, const unipool_request *request, unipool_take *take,
                                 void *argument) {
  unipool_pool_state *pool;
  unipool_block *block;
  unipool_scope scope;
  UNIPOOL_TRY(unipool_start(&pool, request->device));
  unipool_status status = unipool_request_allowed(pool, request)
                              ? take_or_recover(pool, request->size, take, argument, &block)
                              : UNIPOOL_OUT_OF_MEMORY;
  if (status == UNIPOOL_OUT_OF_MEMORY && !unipool_pool_enter(pool, &scope)) {
    unipool_request_fail(pool, request);
    unipool_scope_leave(&scope);
  }
  if (status || !block) return status;
  *ptr = (void *)unipool_block_address(block);
  track_plain(pool, block, request);
  return UNIPOOL_OK;
}

unipool_status unipool_adapter_count_plain(void *ptr, const unipool_request *request) {
  unipool_pool_state *pool;
  unipool_block *block;
  UNIPOOL_TRY(unipool_start(&pool, request->device));
  pool->memory.plain += request->size;
  UNIPOOL_TRY(add_record(pool, ptr, request->size, &block));
  track_plain(pool, block, request);
  return UNIPOOL_OK;
}

unipool_status unipool_adapter_take_plain(void **ptr, const unipool_request *request,
                                          unipool_take *take, void *argument) {
  static _Thread_local bool taking;
  *ptr = NULL;
  if (taking || !request->size) return take(ptr, request->size, argument);
  taking = true;
  unipool_status status = take_plain(ptr, request, take, argument);
  taking = false;
  return status;
}

bool unipool_adapter_forget_plain(void *ptr) {
  unipool_block *block = unipool_forked ? NULL : claim(ptr);
  if (block) forget_plain(block);
  return block;
}
