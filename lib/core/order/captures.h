/* Keeps memory that a captured graph may use out of reuse until the graph is destroyed. See
 * "Graphs" in docs/design.md. */
#ifndef UNIPOOL_CORE_ORDER_CAPTURES_H_
#define UNIPOOL_CORE_ORDER_CAPTURES_H_

#include "lib/core/cuda/streams.h"
#include "lib/core/heap/heap.h"

typedef struct unipool_captures {
  atomic_int open; /* not yet known to have ended */
  atomic_int deaths;
  _Atomic uint64_t held; /* bytes of freed blocks */
  unipool_heap *heap;
  pthread_mutex_t lock;
  struct unipool_capture *all;
  struct unipool_graph_list *spare_lists;
} unipool_captures;

void unipool_captures_init(unipool_captures *captures, unipool_heap *heap);

/* Starts to follow the capture on the stream, and gives its id, or 0 if it has just ended. */
unipool_status unipool_captures_follow(unipool_captures *captures, const unipool_stream_view *view,
                                       uint64_t *id);

/* Points `lookup` at the capture's own free list for a stream cache's key. */
unipool_status unipool_captures_list(unipool_captures *captures, uint64_t id,
                                     const unipool_stream_view *view, uint64_t key,
                                     unipool_lookup *lookup);

/* Whether the capture allocated the block, under this key or with 0 under any. */
bool unipool_captures_allocated(unipool_captures *captures, uint64_t id, const unipool_block *block,
                                uint64_t key);

/* Keeps a detached block from reuse until the capture's graph is destroyed. */
unipool_status unipool_captures_tie(unipool_captures *captures, uint64_t id, unipool_block *block);

/* If a capture allocated the block, keeps that capture from having it again. */
unipool_status unipool_captures_withhold(unipool_captures *captures, unipool_block *block);

/* The id of an open capture that has allocated on `stream`, or 0. It does not touch the stream. A
 * default stream's handle does not say which is meant, so that goes by the stream cache's `key`. */
uint64_t unipool_captures_open_on(unipool_captures *captures, unipool_stream stream, uint64_t key);

/* Puts a freed block on a free list, once no graph is tied to it. */
void unipool_captures_free_block(unipool_captures *captures, unipool_block *block);

/* Turns the blocks that only destroyed graphs held into deferred frees. Needs a scope. */
void unipool_captures_collect(unipool_captures *captures);

#endif /* UNIPOOL_CORE_ORDER_CAPTURES_H_ */
