/* The table of every block that unipool holds. Looking one up takes no lock. */
#ifndef UNIPOOL_CORE_BLOCKS_H_
#define UNIPOOL_CORE_BLOCKS_H_

#include <stdatomic.h>

#include "lib/core/adapter.h"
#include "lib/core/cuda_abi.h"

typedef enum unipool_kind {
  UNIPOOL_FROM_POOL,
  UNIPOOL_FROM_PLAIN, /* cuMemAlloc, on a device without pools */
  UNIPOOL_FROM_MANAGED,
  UNIPOOL_FROM_HOST
} unipool_kind;

/* A stream, besides its own, that a block is used on and that lives until the block is freed. */
typedef struct unipool_use {
  struct unipool_use *next;
  unipool_stream stream;
  int device;
} unipool_use;

typedef struct unipool_block {
  /* The address and its state share a word, so that one exchange checks both. A record fills one
   * pair of cache lines, so that two threads' records never share one. */
  _Alignas(128) _Atomic uintptr_t tag;
  _Atomic(struct unipool_block *) chain;
  struct unipool_block *next; /* in whichever list holds the block while it is free */
  struct unipool_lane *lane;  /* counts the block, and caches it if `epoch` is still the lane's */
  uint64_t epoch;
  uintptr_t stream_key; /* of the stream that allocated it */
  _Atomic size_t requested;
  size_t size;
  unipool_use *uses;
  uint64_t fences;    /* devices whose whole queued work must precede its reuse */
  uint64_t stream_id; /* 0 if unknown */
  uint64_t born_in;   /* the capture that allocated it, or 0 */
  _Atomic(unipool_stream) stream;
  uint32_t pins; /* graphs that may use it; with `released`, under the capture lock */
  bool released;
  uint8_t device;
  uint8_t stream_device;
  _Atomic uint8_t owner;
  uint8_t bin; /* UNIPOOL_BINS if it is never cached */
  uint8_t kind;
  uint8_t lifetime;
} unipool_block;

enum { UNIPOOL_TAG_LIVE = 1, UNIPOOL_TAG_CLAIMED = 2, UNIPOOL_TAG_STATE = 3 };

#define UNIPOOL_PEEK(field) atomic_load_explicit(&(field), memory_order_relaxed)
#define UNIPOOL_POKE(field, value) atomic_store_explicit(&(field), value, memory_order_relaxed)

/* The top `bits` bits of a multiplicative hash. */
static inline uint64_t unipool_hash(uint64_t value, int bits) {
  return value * UINT64_C(0x9E3779B97F4A7C15) >> (64 - bits);
}

static inline uintptr_t unipool_block_address(const unipool_block *block) {
  return UNIPOOL_PEEK(block->tag) & ~(uintptr_t)UNIPOOL_TAG_STATE;
}

/* Hands a block to its user, or back to them after a claim. */
static inline void *unipool_block_publish(unipool_block *block) {
  uintptr_t address = unipool_block_address(block);
  atomic_store_explicit(&block->tag, address | UNIPOOL_TAG_LIVE, memory_order_release);
  return (void *)address;
}

/* Ends a claim with the block freed. */
static inline void unipool_block_mark_free(unipool_block *block) {
  atomic_store_explicit(&block->tag, unipool_block_address(block), memory_order_release);
}

static inline unipool_block_info unipool_block_describe(const unipool_block *block) {
  return (unipool_block_info){(void *)unipool_block_address(block), UNIPOOL_PEEK(block->requested),
                              block->device, UNIPOOL_PEEK(block->stream)};
}

/* Gives the caller sole access to the live block at `ptr`, or NULL if there is none. */
unipool_block *unipool_block_claim(const void *ptr);

/* The status and message for a pointer that could not be claimed. */
unipool_status unipool_block_refuse(const void *ptr, const char *action);

/* A blank record, or NULL. Records are recycled and never freed, since readers hold no lock. */
unipool_block *unipool_block_new(size_t size);
void unipool_block_recycle(unipool_block *block);

void unipool_block_list(unipool_block *block, uintptr_t address);
/* Does nothing for a block that is not listed. */
void unipool_block_unlist(unipool_block *block);

void unipool_block_forget_uses(unipool_block *block);

#endif /* UNIPOOL_CORE_BLOCKS_H_ */
