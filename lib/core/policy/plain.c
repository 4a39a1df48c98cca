#include "lib/core/policy/plain.h"

#include <search.h>

#include "lib/core/base/message.h"
#include "lib/core/policy/recovery.h"

/* Not in the table of blocks, where a free or a recorded stream would find them. */
static void *listed;
static pthread_mutex_t list_lock = PTHREAD_MUTEX_INITIALIZER;

typedef struct attempt {
  unipool_take *take;
  void *argument;
  size_t size;
  void *ptr;
} attempt;

static unipool_status try_within_limit(unipool_pool_state *pool, unipool_effort effort,
                                       void *argument) {
  attempt *now = argument;
  if (!unipool_growth_set_aside(pool, now->size, effort)) return UNIPOOL_OUT_OF_MEMORY;
  unipool_status status = now->take(&now->ptr, now->size, now->argument);
  if (status || !now->ptr) pool->backing.plain -= now->size;
  return status;
}

static unipool_status add_record(unipool_pool_state *pool, void *ptr, size_t size,
                                 unipool_block **block) {
  unipool_scope scope;
  if (!unipool_pool_enter(pool, &scope)) {
    unipool_backing_note_peaks(&pool->backing);
    unipool_scope_leave(&scope);
  }
  unipool_chunk chunk = {.address = (uintptr_t)ptr,
                         .size = size,
                         .kind = UNIPOOL_FROM_ITS_USER,
                         .tier = UNIPOOL_SINGLE};
  *block = unipool_heap_grow(&pool->heap, &chunk, &(unipool_need){.size = size}, false);
  if (*block) return UNIPOOL_OK;
  pool->backing.plain -= size;
  return unipool_fail_host_memory();
}

unipool_status unipool_plain_take(unipool_pool_state *pool, size_t size, unipool_take *take,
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

unipool_status unipool_plain_adopt(unipool_pool_state *pool, void *ptr, size_t size,
                                   unipool_block **block) {
  pool->backing.plain += size;
  return add_record(pool, ptr, size, block);
}

static int by_address(const void *one, const void *other) {
  uintptr_t first = unipool_block_address(one);
  uintptr_t second = unipool_block_address(other);
  return (first > second) - (first < second);
}

unipool_block *unipool_plain_list(unipool_block *block) {
  unipool_block *stale = NULL;
  unipool_lock(&list_lock, UNIPOOL_RANK_TABLE);
  unipool_block **entry = tsearch(block, &listed, by_address);
  if (entry && *entry != block) {
    stale = *entry;
    *entry = block;
  }
  unipool_unlock(&list_lock, UNIPOOL_RANK_TABLE);
  if (stale) unipool_block_pick_up(stale, UNIPOOL_LIVE);
  return stale;
}

unipool_block *unipool_plain_claim(const void *ptr) {
  unipool_block key = {.tag = (uintptr_t)ptr};
  if (unipool_block_address(&key) != (uintptr_t)ptr) return NULL;
  unipool_lock(&list_lock, UNIPOOL_RANK_TABLE);
  unipool_block **entry = tfind(&key, &listed, by_address);
  unipool_block *block = entry ? *entry : NULL;
  if (block) tdelete(block, &listed, by_address);
  unipool_unlock(&list_lock, UNIPOOL_RANK_TABLE);
  if (block) unipool_block_pick_up(block, UNIPOOL_LIVE);
  return block;
}

void unipool_plain_forget(unipool_pool_state *pool, unipool_block *block) {
  pool->backing.plain -= block->size;
  unipool_block_mark_free(block);
  unipool_heap_forget_chunk(&pool->heap, block);
}
