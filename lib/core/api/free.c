#include "lib/core/api/free.h"

#include "lib/core/api/request.h"
#include "lib/core/heap/table.h"
#include "lib/core/policy/release.h"
#include "lib/core/support/message.h"

/* Stands for the block's own stream, where a free names none. */
#define OWN_STREAM_KEY UINT64_MAX

__attribute__((noinline)) static void put_on_list(unipool_pool_state *pool, unipool_block *block) {
  unipool_table_remove(block);
  unipool_heap_put(&pool->heap, block);
}

/* The fast path: returns a block that only its own stream has used to its stream cache. */
static inline bool try_free_to_cache(unipool_pool_state *pool, unipool_block *block,
                                     uint64_t stream_key) {
  if (!stream_key || block->other_streams || block->needs_marker ||
      UNIPOOL_PEEK(pool->settings.watched))
    return false;
  bool has_bin = block->bin < UNIPOOL_BINS;
  if (!has_bin && unipool_is_over_bound(pool, unipool_heap_releasable_by(block))) return false;
  unipool_stream_cache *cache = block->cache;
  unipool_cache_lock(cache);
  bool kept = (stream_key == OWN_STREAM_KEY || unipool_cache_is_on(block, stream_key)) &&
              (has_bin ? unipool_bin_put(cache, block) : block->epoch == cache->epoch);
  if (kept) {
    unipool_request_uncount(block);
    unipool_block_mark_free(block);
  }
  unipool_cache_unlock(cache);
  if (kept && !has_bin) put_on_list(pool, block);
  return kept;
}

/* Returns whether the block is now in a bin. The bins get a small allowance, so that a later free
 * comes here again and checks the `cache` option. */
static bool uncount(unipool_pool_state *pool, unipool_block *block, bool may_bin) {
  unipool_stream_cache *cache = block->cache;
  uint64_t step = unipool_min(UNIPOOL_BIN_STEP, pool->settings.cache_limit);
  unipool_cache_lock(cache);
  unipool_request_uncount(block);
  unipool_block_mark_free(block);
  if (may_bin) cache->bin_limit = UNIPOOL_PEEK(cache->binned) + step;
  bool binned = may_bin && unipool_bin_put(cache, block);
  unipool_cache_unlock(cache);
  return binned;
}

/* Markers cover only known contexts, and a block with no stream has named none. */
static void note_current_context(const unipool_pool_state *pool) {
  unipool_stream_view view;
  unipool_stream_examine(&view, pool->device, NULL);
}

/* Cannot fail: if the driver cannot be called, the block becomes a deferred free. */
static void finish_free(unipool_pool_state *pool, unipool_block *block, unipool_stream named) {
  unipool_trace_free(block, named);
  if (!block->home) note_current_context(pool);
  const unipool_stream_cache *cache = block->cache;
  bool single = block->segment->kind == UNIPOOL_SINGLE && !block->used_by_graph;
  unipool_ordering ordering = unipool_order_decide(block);
  if (!uncount(pool, block, ordering == UNIPOOL_AFTER_SAME_STREAM && block->bin < UNIPOOL_BINS)) {
    unipool_table_remove(block);
    switch (ordering) {
      case UNIPOOL_AFTER_SAME_STREAM:
      case UNIPOOL_AFTER_MARKER:
        unipool_heap_put(&pool->heap, block);
        break;
      case UNIPOOL_AFTER_OTHER_STREAMS:
        unipool_pending_add(&pool->order.pending, block);
        break;
      case UNIPOOL_AFTER_GRAPH:
        unipool_captures_free_block(&pool->order.captures, block);
        break;
    }
  }
  if (single || unipool_is_over_bound(pool, UNIPOOL_PEEK(cache->binned)))
    unipool_release_over_bound(pool, false);
}

static unipool_status note_freeing_stream(unipool_pool_state *pool, unipool_block *block,
                                          unipool_stream stream) {
  CUcontext current;
  CUresult result = unipool_cuda.context_current(&current);
  /* This is a stream's callback, or the driver has shut down. */
  if (result == CUDA_ERROR_NOT_PERMITTED || result == CUDA_ERROR_DEINITIALIZED) {
    block->needs_marker = true;
    pool->order.devices |= unipool_devices_in_use();
    return UNIPOOL_OK;
  }
  unipool_device *device;
  unipool_stream_view view;
  int ordinal = block->device;
  if (ordinal == UNIPOOL_HOST) UNIPOOL_TRY(unipool_adapter_current_device(&ordinal));
  UNIPOOL_TRY(unipool_device_start(&device, ordinal));
  UNIPOOL_TRY(unipool_stream_examine(&view, device, stream));
  UNIPOOL_TRY(unipool_order_note_use(&pool->order, block, &view, true));
  if (!block->needs_marker && !block->other_streams) unipool_poison(&pool->memory, block, &view);
  return UNIPOOL_OK;
}

__attribute__((noinline)) unipool_status unipool_free_claimed(unipool_pool_state *pool,
                                                              unipool_block *block,
                                                              unipool_stream stream) {
  unipool_status status =
      stream == UNIPOOL_NO_STREAM ? UNIPOOL_OK : note_freeing_stream(pool, block, stream);
  if (status) {
    unipool_block_publish(block);
  } else {
    finish_free(pool, block, stream);
  }
  /* The driver has shut down, and the memory goes with the process. */
  return status == UNIPOOL_UNAVAILABLE ? UNIPOOL_OK : status;
}

/* In a forked child the memory is the parent's, and a lock may have been held at the fork. */
static inline bool is_nothing(const void *ptr) { return !ptr || UNIPOOL_PEEK(unipool_forked); }

static inline unipool_status free_on(void *ptr, unipool_stream stream, unipool_block_info *freed) {
  if (is_nothing(ptr)) return UNIPOOL_OK;
  unipool_block *block = unipool_table_claim(ptr);
  if (!block) return unipool_table_refuse(ptr, "free");
  if (freed) *freed = unipool_block_describe(block);
  unipool_pool_state *pool = unipool_pool_started(block->device);
  uint64_t key =
      stream == UNIPOOL_NO_STREAM ? OWN_STREAM_KEY : unipool_stream_fast_key(pool->device, stream);
  return try_free_to_cache(pool, block, key) ? UNIPOOL_OK
                                             : unipool_free_claimed(pool, block, stream);
}

unipool_status unipool_free(void *ptr, unipool_stream stream) { return free_on(ptr, stream, NULL); }

unipool_status unipool_adapter_free(void *ptr, unipool_stream stream, unipool_block_info *freed) {
  return free_on(ptr, stream, freed);
}

bool unipool_try_free_claimed(unipool_pool_state *pool, unipool_block *block) {
  return try_free_to_cache(pool, block, OWN_STREAM_KEY);
}

static inline bool try_drop(unipool_pool_state *pool, unipool_block *block, unipool_stream current,
                            unipool_lifetime lifetime) {
  bool asks = current != UNIPOOL_NO_STREAM && !unipool_stream_is_legacy(current) &&
              (lifetime != UNIPOOL_STREAM_MAY_DIE || current == CU_STREAM_PER_THREAD);
  if (UNIPOOL_PEEK(pool->order.captures.open) ||
      (asks && !unipool_stream_fast_key(pool->device, current)))
    return false;
  return try_free_to_cache(pool, block, OWN_STREAM_KEY);
}

bool unipool_adapter_try_drop(void *ptr, unipool_stream current, unipool_lifetime lifetime) {
  unipool_block *block = is_nothing(ptr) ? NULL : unipool_table_claim(ptr);
  if (!block) return false;
  if (try_drop(unipool_pool_started(block->device), block, current, lifetime)) return true;
  unipool_block_publish(block);
  return false;
}

unipool_status unipool_adapter_drop(void *ptr, unipool_stream current, unipool_lifetime lifetime,
                                    unipool_block_info *freed) {
  if (is_nothing(ptr)) return UNIPOOL_OK;
  unipool_block *block = unipool_table_claim(ptr);
  if (!block) return unipool_table_refuse(ptr, "free");
  if (freed) *freed = unipool_block_describe(block);
  unipool_pool_state *pool = unipool_pool_started(block->device);
  if (try_drop(pool, block, current, lifetime)) return UNIPOOL_OK;
  unipool_order_note_drop(&pool->order, pool->device, block, current, lifetime);
  finish_free(pool, block, UNIPOOL_NO_STREAM);
  return UNIPOOL_OK;
}

unipool_status unipool_record_claimed(unipool_block *block, unipool_stream stream, int ordinal,
                                      unipool_lifetime lifetime) {
  unipool_device *device;
  unipool_stream_view view;
  UNIPOOL_TRY(unipool_device_start(&device, ordinal));
  UNIPOOL_TRY(unipool_stream_examine(&view, device, stream));
  /* The free may come from another thread, to which that handle means another stream. */
  bool usable_at_free = unipool_stream_is_legacy(stream) ||
                        (lifetime != UNIPOOL_STREAM_MAY_DIE && stream != CU_STREAM_PER_THREAD);
  /* The capture may be another thread's, whose graph we must not touch, and a native allocator
   * would not protect it either. But a host block is recorded for a copy that this thread has just
   * captured. */
  if (usable_at_free && view.capturing == UNIPOOL_CAPTURING && block->device != UNIPOOL_HOST)
    view.capturing = UNIPOOL_UNUSABLE;
  return unipool_order_note_use(&unipool_pool_numbered(block->device)->order, block, &view,
                                usable_at_free);
}

static unipool_status record(unipool_block *block, unipool_stream stream, int ordinal,
                             unipool_lifetime lifetime) {
  if (ordinal != UNIPOOL_ALL_DEVICES)
    return unipool_record_claimed(block, stream, ordinal, lifetime);
  if (!unipool_stream_is_default(stream))
    return unipool_record_claimed(block, stream, block->device, lifetime);
  for (uint64_t devices = unipool_devices_in_use(); devices; devices &= devices - 1) {
    UNIPOOL_TRY(unipool_record_claimed(block, stream, __builtin_ctzll(devices), lifetime));
  }
  return UNIPOOL_OK;
}

static unipool_status claim_and_record(void *ptr, unipool_stream stream, const int *device,
                                       unipool_lifetime lifetime) {
  if (!ptr || unipool_forked) return UNIPOOL_OK;
  unipool_block *block = unipool_table_claim(ptr);
  if (!block) block = unipool_table_claim_on_host(ptr);
  if (!block) return unipool_table_refuse(ptr, "record a stream for");
  int ordinal = device ? *device : block->device;
  unipool_status status = UNIPOOL_OK;
  if (block->device == UNIPOOL_HOST && ordinal < 0)
    status = unipool_adapter_current_device(&ordinal);
  if (!status) status = record(block, stream, ordinal, lifetime);
  unipool_block_publish(block);
  return status;
}

unipool_status unipool_adapter_record(void *ptr, unipool_stream stream, int device,
                                      unipool_lifetime lifetime) {
  return claim_and_record(ptr, stream, &device, lifetime);
}

unipool_status unipool_record_stream(void *ptr, unipool_stream stream) {
  return claim_and_record(ptr, stream, NULL, UNIPOOL_STREAM_MAY_DIE);
}
