#include "lib/core/order/pending.h"

#include <stdlib.h>

#include "lib/core/cuda/marker.h"

/* Records whose events have passed. Making and destroying an event costs as much as using it. */
static _Atomic(unipool_other_stream *) spares[UNIPOOL_MAX_DEVICES][UNIPOOL_SPARE_EVENTS];

static unipool_stream handle_of(const unipool_stream_view *view) {
  return unipool_stream_is_legacy(view->stream) ? NULL : view->stream;
}

static bool add_stream(unipool_other_stream **at, const unipool_stream_view *view) {
  unipool_other_stream *added = malloc(sizeof *added);
  if (!added) return false;
  *added = (unipool_other_stream){*at, handle_of(view), view->context, view->context->id, NULL};
  *at = added;
  return true;
}

bool unipool_pending_note_stream(unipool_block *block, const unipool_stream_view *view) {
  for (const unipool_other_stream *each = block->other_streams; each; each = each->next) {
    if (each->stream == handle_of(view) && each->context == view->context && !each->event)
      return true;
  }
  return add_stream(&block->other_streams, view);
}

/* A device reset destroys streams and events, and ends their work. */
static bool still_exists(const unipool_other_stream *other) {
  return unipool_context_unchanged(other->context, other->context_id);
}

static void forget(unipool_other_stream **at) {
  unipool_other_stream *other = *at;
  *at = other->next;
  if (other->event && still_exists(other)) unipool_cuda.event_destroy(other->event);
  free(other);
}

/* As forget, for one whose event has passed. */
static void retire(unipool_other_stream **at) {
  unipool_other_stream *other = *at;
  *at = other->next;
  /* Without an id, nothing would tell that a reset has destroyed the event. */
  for (int index = 0; index < UNIPOOL_SPARE_EVENTS && other->context_id; index++) {
    _Atomic(unipool_other_stream *) *slot = &spares[other->context->device][index];
    unipool_other_stream *empty = NULL;
    if (!UNIPOOL_PEEK(*slot) && atomic_compare_exchange_strong(slot, &empty, other)) return;
  }
  forget(&other);
}

static CUresult obtain_event(unipool_other_stream *other) {
  for (int index = 0; index < UNIPOOL_SPARE_EVENTS && !other->event; index++) {
    _Atomic(unipool_other_stream *) *slot = &spares[other->context->device][index];
    unipool_other_stream *spare = UNIPOOL_PEEK(*slot) ? atomic_exchange(slot, NULL) : NULL;
    if (spare && spare->context_id == other->context_id) other->event = spare->event;
    free(spare);
  }
  return other->event ? CUDA_SUCCESS
                      : unipool_cuda.event_create(&other->event, CU_EVENT_DISABLE_TIMING);
}

static bool is_usable(unipool_stream stream) {
  unipool_capturing capturing;
  return !unipool_stream_capturing(stream, &capturing) && !capturing;
}

/* It asks again afterwards: if another thread has just begun a capture there, the event is part of
 * it, and a query would break it. */
static bool record_event(unipool_other_stream *other) {
  unipool_scope scope;
  if (!still_exists(other) || unipool_scope_enter(&scope, other->context->handle)) return false;
  bool recorded = is_usable(other->stream) && !obtain_event(other) &&
                  !unipool_cuda.event_record(other->event, other->stream) &&
                  is_usable(other->stream);
  unipool_scope_leave(&scope);
  return recorded;
}

bool unipool_pending_record_events(unipool_block *block) {
  unipool_other_stream *other = block->other_streams;
  while (other && (other->event || record_event(other))) other = other->next;
  return !other;
}

void unipool_pending_forget_streams(unipool_block *block) {
  while (block->other_streams) forget(&block->other_streams);
}

void unipool_pending_add(unipool_pending *pending, unipool_block *block) {
  unipool_block_attach(block, UNIPOOL_PENDING);
  block->freed_at = unipool_stamp();
  pending->bytes += block->size;
  block->next = pending->newest;
  while (!atomic_compare_exchange_weak(&pending->newest, &block->next, block)) {
  }
}

/* Streams with an event that has not passed. Their later events need no query. */
typedef struct busy_streams {
  bool per_thread_too;
  int count;
  const unipool_other_stream *seen[8];
} busy_streams;

/* compute-sanitizer learns nothing from a query, and would call the free of a block with an
 * allocation of its own a race. The event has passed, so the wait returns at once. */
static CUresult query(const unipool_block *block, CUevent event) {
  CUresult result = unipool_cuda.event_query(event);
  return !result && block->segment->kind == UNIPOOL_SINGLE ? unipool_cuda.event_sync(event)
                                                           : result;
}

/* Takes the stream off the block's list if its event has passed. */
static bool drop_if_passed(unipool_block *block, unipool_other_stream **at, busy_streams *busy) {
  const unipool_other_stream *other = *at;
  for (int index = 0; index < busy->count; index++) {
    if (busy->seen[index]->stream == other->stream && busy->seen[index]->context == other->context)
      return false;
  }
  CUresult result = still_exists(other) ? query(block, other->event) : CUDA_SUCCESS;
  if (result != CUDA_ERROR_NOT_READY) {
    block->needs_marker |= result != CUDA_SUCCESS;
    result ? forget(at) : retire(at);
    return true;
  }
  /* The handle of a per-thread stream, or of one that may be gone, does not say which is meant. A
   * mistake only delays a block until the stream that was seen has caught up. */
  if ((other->stream != CU_STREAM_PER_THREAD || busy->per_thread_too) &&
      busy->count < (int)(sizeof busy->seen / sizeof(void *)))
    busy->seen[busy->count++] = other;
  return false;
}

/* A buffer that is used again and again must not gather events. They are kept oldest first. */
bool unipool_pending_record_now(unipool_block *block, const unipool_stream_view *view) {
  unipool_scope scope;
  if (unipool_scope_enter(&scope, view->context->handle)) return false;
  busy_streams busy = {.per_thread_too = true};
  unipool_other_stream **at = &block->other_streams;
  while (*at) {
    if (!(*at)->event || !drop_if_passed(block, at, &busy)) at = &(*at)->next;
  }
  unipool_scope_leave(&scope);
  return add_stream(at, view) && record_event(*at);
}

static unipool_block *reversed(unipool_block *list) {
  unipool_block *result = NULL;
  for (unipool_block *next; list; result = list, list = next) {
    next = list->next;
    list->next = result;
  }
  return result;
}

void unipool_pending_collect(unipool_pending *pending, unipool_heap *heap) {
  unipool_block **at = &pending->oldest;
  while (*at) at = &(*at)->next;
  *at = reversed(atomic_exchange(&pending->newest, NULL));
  busy_streams busy = {0};
  for (at = &pending->oldest; *at;) {
    unipool_block *block = *at;
    while (block->other_streams && drop_if_passed(block, &block->other_streams, &busy)) {
    }
    if (block->other_streams) {
      at = &block->next;
      continue;
    }
    *at = block->next;
    size_t size = block->size;
    unipool_block_detach(block, UNIPOOL_PENDING);
    unipool_heap_put_stamped(heap, block);
    pending->bytes -= size;
  }
}
