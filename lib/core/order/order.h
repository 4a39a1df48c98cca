/* Decides what must finish before a freed block is reused. Every block here is detached. */
#ifndef UNIPOOL_CORE_ORDER_ORDER_H_
#define UNIPOOL_CORE_ORDER_ORDER_H_

#include "lib/core/order/captures.h"
#include "lib/core/order/pending.h"

typedef struct unipool_order {
  unipool_captures captures;
  _Atomic uint64_t devices; /* whose work may use the pool's memory, and so what a marker covers */
  _Alignas(128) unipool_pending pending;
} unipool_order;

typedef enum unipool_ordering {
  UNIPOOL_AFTER_SAME_STREAM,   /* its own stream may have it at once */
  UNIPOOL_AFTER_OTHER_STREAMS, /* the same, once events on the other streams have passed */
  UNIPOOL_AFTER_MARKER,        /* a deferred free */
  UNIPOOL_AFTER_GRAPH
} unipool_ordering;

static inline void unipool_order_note_device(unipool_order *order, int ordinal) {
  if (!(UNIPOOL_PEEK(order->devices) & unipool_device_bit(ordinal)))
    order->devices |= unipool_device_bit(ordinal);
}

/* The program says that it uses the block on this stream. A failure changes nothing. */
unipool_status unipool_order_note_use(unipool_order *order, unipool_block *block,
                                      const unipool_stream_view *view, bool usable_at_free);

/* The block is dropped while `current` is the thread's stream: see unipool_adapter_drop. */
void unipool_order_note_drop(unipool_order *order, unipool_device *device, unipool_block *block,
                             unipool_stream current, unipool_lifetime lifetime);

/* Call it at the free. It records any events needed, or falls back on a marker. */
unipool_ordering unipool_order_decide(unipool_block *block);

#endif /* UNIPOOL_CORE_ORDER_ORDER_H_ */
