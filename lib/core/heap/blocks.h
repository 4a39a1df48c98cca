/* A block is the memory that serves one request. This is its record and its life cycle. */
#ifndef UNIPOOL_CORE_HEAP_BLOCKS_H_
#define UNIPOOL_CORE_HEAP_BLOCKS_H_

#include "lib/core/sources/source.h"

/* A block's states, which a build with UNIPOOL_DEBUG asserts.
 *
 *   driver -> IDLE -> LIVE -+-> BINNED -> LIVE or IDLE     small, and used on its own stream only
 *               ^           +-> PENDING -> IDLE            until other streams' events have passed
 *               |           +-> IN_GRAPH -> IDLE           until the graphs that use it have died
 *               +-----------+
 *
 * A live block is the program's. An idle one is on a free list, which says who may have it next.
 * Between two states a block is detached, and belongs to one thread. To claim a live block is to
 * detach it, and to publish it is to make it live. */
typedef enum unipool_block_state {
  UNIPOOL_DETACHED,
  UNIPOOL_IDLE,
  UNIPOOL_LIVE,
  UNIPOOL_BINNED,
  UNIPOOL_PENDING,
  UNIPOOL_IN_GRAPH
} unipool_block_state;

typedef struct unipool_block {
  /* The address and whether it is live share a word, so that one exchange checks both. A record
   * fills one pair of cache lines, so that two threads' records never share one. */
  _Alignas(128) _Atomic uintptr_t word;
  _Atomic(struct unipool_block *) same_bucket;
  size_t size;
  _Atomic size_t requested;
  union {
    struct unipool_stream_cache *cache; /* counts it */
    uint64_t freed_at;                  /* a stamp (see marker.h), once pending or idle */
  };
  union {
    struct {
      struct unipool_block *next;                 /* in a bin, or among the pending */
      struct unipool_other_stream *other_streams; /* that use it, besides its own */
    };
    struct {
      struct unipool_block *smaller; /* on its free list */
      struct unipool_block *larger;
    };
  };
  uint32_t epoch; /* of `home` when the block left it */
  int8_t device;  /* or UNIPOOL_HOST */
  _Atomic uint8_t owner;
  uint8_t bin;       /* UNIPOOL_BINS if it has none */
  bool needs_marker; /* events cannot cover all of its uses */

  struct unipool_free_list *home; /* where it returns once freed; NULL if it has no stream */
  _Atomic(unipool_stream) stream;
  uint32_t graphs; /* that hold it; with `freed_under_graphs`, guarded by the captures' lock */
  bool freed_under_graphs;
  bool used_by_graph; /* it was allocated or used in a capture */
  uint8_t state;
  atomic_bool sent;      /* from a region to another process; it then needs a marker too */
  _Atomic uint32_t site; /* where it was allocated, and under which tag; 0 if unknown */
  uint32_t entry;        /* in the pool's profile, whose lock guards it; 0 for none */

  /* Guarded by the heap's lock. */
  unipool_segment *segment;
  struct unipool_block *before; /* the adjacent blocks in the segment */
  struct unipool_block *after;
  struct unipool_free_list *list; /* NULL unless it is idle */
} unipool_block;

enum { UNIPOOL_WORD_LIVE = 1, UNIPOOL_WORD_CLAIMED = 2, UNIPOOL_WORD_STATE = 3 };

#ifdef UNIPOOL_DEBUG
static inline void unipool_block_move(unipool_block *block, unipool_block_state from,
                                      unipool_block_state to) {
  UNIPOOL_ASSERT(block->state == from);
  block->state = (uint8_t)to;
}
#else
#define unipool_block_move(block, from, to) ((void)0)
#endif
#define unipool_block_attach(block, state) unipool_block_move(block, UNIPOOL_DETACHED, state)
#define unipool_block_detach(block, state) unipool_block_move(block, state, UNIPOOL_DETACHED)

static inline uintptr_t unipool_block_address(const unipool_block *block) {
  return UNIPOOL_PEEK(block->word) & ~(uintptr_t)UNIPOOL_WORD_STATE;
}

/* A claimed block counts as live. */
static inline bool unipool_block_is_live(const unipool_block *block) {
  return block->word & UNIPOOL_WORD_STATE;
}

/* Makes a new or claimed block live. */
static inline void *unipool_block_publish(unipool_block *block) {
  uintptr_t address = unipool_block_address(block);
  unipool_block_attach(block, UNIPOOL_LIVE);
  atomic_store_explicit(&block->word, address | UNIPOOL_WORD_LIVE, memory_order_release);
  return (void *)address;
}

/* Ends a claim. The block is freed, and stays detached. */
static inline void unipool_block_mark_free(unipool_block *block) {
  atomic_store_explicit(&block->word, unipool_block_address(block), memory_order_release);
}

static inline unipool_block_info unipool_block_describe(const unipool_block *block) {
  return (unipool_block_info){(void *)unipool_block_address(block), UNIPOOL_PEEK(block->requested),
                              block->device, UNIPOOL_PEEK(block->stream)};
}

#endif /* UNIPOOL_CORE_HEAP_BLOCKS_H_ */
