/* Freed blocks that other streams may still be using, each behind an event on every such stream. */
#ifndef UNIPOOL_CORE_ORDER_PENDING_H_
#define UNIPOOL_CORE_ORDER_PENDING_H_

#include "lib/core/cuda/streams.h"
#include "lib/core/heap/heap.h"

/* A stream of a primary context, which lives until the block is freed. */
typedef struct unipool_other_stream {
  struct unipool_other_stream *next;
  unipool_stream stream;
  const unipool_context *context;
  uint64_t context_id;
  CUevent event;
} unipool_other_stream;

typedef struct unipool_pending {
  _Atomic(unipool_block *) newest; /* added without a lock */
  unipool_block *oldest;           /* the collector's list */
  _Atomic uint64_t bytes;
} unipool_pending;

/* False if the host is out of memory. */
bool unipool_pending_note_stream(unipool_block *block, const unipool_stream_view *view);

/* Records an event on each of the block's other streams. False if one of them cannot have one. */
bool unipool_pending_record_events(unipool_block *block);

/* Records an event now. It covers only the work queued so far, but the stream may then die. */
bool unipool_pending_record_now(unipool_block *block, const unipool_stream_view *view);

void unipool_pending_forget_streams(unipool_block *block);

void unipool_pending_add(unipool_pending *pending, unipool_block *block);

/* Moves blocks whose events have passed to free lists. Needs a scope, and one caller at a time. */
void unipool_pending_collect(unipool_pending *pending, unipool_heap *heap);

#endif /* UNIPOOL_CORE_ORDER_PENDING_H_ */
