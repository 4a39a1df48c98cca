#include "lib/core/order/order.h"

#include <stdlib.h>

#include "lib/core/cuda/graphs.h"
#include "lib/core/heap/cache.h"
#include "lib/core/support/message.h"

/* The default streams of two devices have the same keys. */
static bool may_be_own(const unipool_block *block, const unipool_stream_view *view) {
  return !unipool_stream_is_default(view->stream) || view->context->device == block->device;
}

static bool is_own_stream(const unipool_block *block, const unipool_stream_view *view) {
  unipool_cache_lock(block->cache);
  bool own = may_be_own(block, view) && unipool_cache_is_on(block, view->key);
  unipool_cache_unlock(block->cache);
  return own;
}

static bool has_its_handle(const unipool_block *block, const unipool_stream_view *view) {
  return view->stream == UNIPOOL_PEEK(block->stream) && !unipool_stream_is_default(view->stream);
}

static bool sanitizer_is_attached(void) {
  static atomic_int attached = -1;
  if (attached < 0) attached = getenv("NV_SANITIZER_INJECTION_PORT_BASE") != NULL;
  return attached;
}

/* With the cache off the driver sees each free, after a marker. compute-sanitizer does not know
 * markers, and reports a race unless we wait for events. Only it gets these events, since one on
 * the legacy stream holds up the blocking streams. */
static bool is_sanitized(const unipool_block *block) {
  return block->segment->kind == UNIPOOL_SINGLE && block->segment->source == &unipool_pool_source &&
         !block->used_by_graph && sanitizer_is_attached();
}

static void note_for_sanitizer(unipool_block *block, const unipool_stream_view *view,
                               bool usable_at_free) {
  if (view->capturing || view->context->serial) return;
  if (usable_at_free && !has_its_handle(block, view)) {
    unipool_pending_note_stream(block, view);
  } else if (!unipool_pending_record_now(block, view)) {
    unipool_pending_forget_streams(block);
  }
}

unipool_status unipool_order_note_use(unipool_order *order, unipool_block *block,
                                      const unipool_stream_view *view, bool usable_at_free) {
  unipool_order_note_device(order, view->context->device);
  if (view->capturing == UNIPOOL_CAPTURING) {
    uint64_t id;
    uint64_t key = unipool_cache_key(view->key, UNIPOOL_PEEK(block->owner));
    UNIPOOL_TRY(unipool_captures_follow(&order->captures, view, &id));
    bool own =
        may_be_own(block, view) && unipool_captures_allocated(&order->captures, id, block, key);
    return own ? UNIPOOL_OK : unipool_captures_tie(&order->captures, id, block);
  }
  /* Its capture would reuse it with no wait for this stream. */
  if (block->used_by_graph && !has_its_handle(block, view))
    return unipool_captures_withhold(&order->captures, block);
  if (is_sanitized(block)) note_for_sanitizer(block, view, usable_at_free);
  if (block->needs_marker || is_own_stream(block, view)) return UNIPOOL_OK;
  /* A context that is not primary may be destroyed, with our event. So may the block's own stream,
   * since native allocators ignore a record of that. */
  block->needs_marker = !usable_at_free || view->context->serial || has_its_handle(block, view) ||
                        !unipool_pending_note_stream(block, view);
  return UNIPOOL_OK;
}

static bool graph_may_use(const unipool_stream_view *view, const unipool_block *block) {
  unipool_scope scope;
  if (unipool_scope_enter(&scope, view->context->handle)) return true;
  bool may_use = unipool_graph_may_use(view->stream, unipool_block_address(block), block->size);
  unipool_scope_leave(&scope);
  return may_use;
}

static unipool_status tie_if_used(unipool_captures *captures, unipool_block *block,
                                  const unipool_stream_view *view, uint64_t *id) {
  UNIPOOL_TRY(unipool_captures_follow(captures, view, id));
  if (!*id || unipool_captures_allocated(captures, *id, block, 0) || !graph_may_use(view, block))
    return UNIPOOL_OK;
  return unipool_captures_tie(captures, *id, block);
}

/* After a failure here the block is as safe as on an allocator that knows nothing of captures. */
void unipool_order_note_drop(unipool_order *order, unipool_device *device, unipool_block *block,
                             unipool_stream current, unipool_lifetime lifetime) {
  unipool_captures *captures = &order->captures;
  bool may_ask = current != UNIPOOL_NO_STREAM && !unipool_stream_is_legacy(current) &&
                 (lifetime != UNIPOOL_STREAM_MAY_DIE || current == CU_STREAM_PER_THREAD ||
                  (captures->open && unipool_captures_open_on(captures, current, 0)));
  unipool_stream_view view;
  uint64_t current_id = 0;
  if (may_ask && !unipool_stream_examine(&view, device, current) &&
      view.capturing == UNIPOOL_CAPTURING) {
    unipool_order_note_device(order, view.context->device);
    tie_if_used(captures, block, &view, &current_id);
  }
  unipool_stream own = UNIPOOL_PEEK(block->stream);
  if (is_sanitized(block) && (unipool_stream_is_legacy(own) || (own == current && may_ask)) &&
      !unipool_stream_examine(&view, device, own))
    note_for_sanitizer(block, &view, true);
  /* Another thread may be capturing on the block's own stream, and only it can read that graph. */
  if (!captures->open) return;
  unipool_cache_lock(block->cache);
  uint64_t key = block->cache->key;
  unipool_cache_unlock(block->cache);
  uint64_t id = unipool_captures_open_on(captures, own, key);
  if (id && id != current_id && !unipool_captures_allocated(captures, id, block, 0))
    unipool_captures_tie(captures, id, block);
}

unipool_ordering unipool_order_decide(unipool_block *block) {
  if (!block->needs_marker && !block->other_streams) return UNIPOOL_AFTER_SAME_STREAM;
  if (block->other_streams && (!block->needs_marker || is_sanitized(block)) &&
      unipool_pending_record_events(block))
    return UNIPOOL_AFTER_OTHER_STREAMS;
  block->needs_marker = true;
  unipool_pending_forget_streams(block);
  return block->used_by_graph ? UNIPOOL_AFTER_GRAPH : UNIPOOL_AFTER_MARKER;
}
