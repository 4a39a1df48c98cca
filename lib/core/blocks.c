#include "lib/core/blocks.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "lib/core/driver.h"
#include "lib/core/message.h"

enum { FIRST_BITS = 12, SLAB_BLOCKS = 255, UNLOCKED_STEPS = 16 };

typedef _Atomic(unipool_block *) link;

/* An outgrown table stays allocated for readers still in it. Together they are under twice the size
 * of the newest. */
typedef struct table {
  struct table *outgrown;
  int bits;
  link *buckets;
} table;

typedef struct slab {
  struct slab *next;
  unipool_block blocks[SLAB_BLOCKS];
} slab;

static link first_buckets[1 << FIRST_BITS];
static table first_table = {NULL, FIRST_BITS, first_buckets};
static _Atomic(table *) current = &first_table;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static size_t listed;
static slab *slabs;
static unipool_block *spare;

static link *bucket(const table *in, uintptr_t address) {
  return &in->buckets[unipool_hash(address >> 8, in->bits)];
}

static unipool_block *follow(link *from) {
  return atomic_load_explicit(from, memory_order_acquire);
}

static void set(link *at, unipool_block *block) {
  atomic_store_explicit(at, block, memory_order_release);
}

static inline unipool_block *search(uintptr_t address, size_t steps) {
  unipool_block *block =
      follow(bucket(atomic_load_explicit(&current, memory_order_acquire), address));
  for (; block && steps; steps--, block = follow(&block->chain)) {
    if (unipool_block_address(block) == address) return block;
  }
  return NULL;
}

/* A writer can lead an unlocked search astray, so only a search under the lock proves absence. */
static unipool_block *search_locked(uintptr_t address) {
  pthread_mutex_lock(&lock);
  unipool_block *block = search(address, SIZE_MAX);
  pthread_mutex_unlock(&lock);
  return block;
}

static inline uintptr_t try_claim(unipool_block *block, uintptr_t address) {
  uintptr_t tag = address | UNIPOOL_TAG_LIVE;
  atomic_compare_exchange_strong(&block->tag, &tag, address | UNIPOOL_TAG_CLAIMED);
  return tag ^ address;
}

unipool_block *unipool_block_claim(const void *ptr) {
  uintptr_t address = (uintptr_t)ptr;
  unipool_block *block = search(address, UNLOCKED_STEPS);
  if (block && try_claim(block, address) == UNIPOOL_TAG_LIVE) return block;
  while ((block = search_locked(address))) {
    uintptr_t state = try_claim(block, address);
    if (state == UNIPOOL_TAG_LIVE) return block;
    if (state != UNIPOOL_TAG_CLAIMED) break;
    sched_yield();
  }
  return NULL;
}

unipool_status unipool_block_refuse(const void *ptr, const char *action) {
  return unipool_fail(UNIPOOL_INVALID_POINTER, "cannot %s %p: %s", action, ptr,
                      search_locked((uintptr_t)ptr)
                          ? "it was freed already"
                          : "it was not allocated by unipool, or was freed already");
}

static void insert(table *into, unipool_block *block) {
  link *head = bucket(into, unipool_block_address(block));
  set(&block->chain, follow(head));
  set(head, block);
}

/* If there is no host memory for a larger table, chains just get longer. */
static void grow(table *old) {
  table *larger = calloc(1, sizeof(table) + (sizeof(link) << (old->bits + 1)));
  if (!larger) return;
  *larger = (table){old, old->bits + 1, (link *)(larger + 1)};
  for (size_t i = 0; i < (size_t)1 << old->bits; i++) {
    for (unipool_block *block = follow(&old->buckets[i]), *next; block; block = next) {
      next = follow(&block->chain);
      insert(larger, block);
    }
  }
  current = larger;
}

void unipool_block_list(unipool_block *block, uintptr_t address) {
  UNIPOOL_POKE(block->tag, address);
  pthread_mutex_lock(&lock);
  table *now = current;
  if (++listed > (size_t)1 << (now->bits - 1)) grow(now);
  insert(current, block);
  pthread_mutex_unlock(&lock);
}

void unipool_block_unlist(unipool_block *block) {
  pthread_mutex_lock(&lock);
  link *at = bucket(current, unipool_block_address(block));
  while (follow(at) && follow(at) != block) at = &follow(at)->chain;
  if (follow(at)) {
    set(at, follow(&block->chain));
    listed--;
  }
  pthread_mutex_unlock(&lock);
}

unipool_block *unipool_block_new(size_t size) {
  pthread_mutex_lock(&lock);
  slab *fresh = spare ? NULL : aligned_alloc(_Alignof(slab), sizeof(slab));
  if (fresh) {
    memset(fresh, 0, sizeof *fresh);
    fresh->next = slabs;
    slabs = fresh;
    for (int i = 0; i < SLAB_BLOCKS - 1; i++) fresh->blocks[i].next = &fresh->blocks[i + 1];
    spare = fresh->blocks;
  }
  unipool_block *block = spare;
  if (block) {
    spare = block->next;
    block->size = size;
  }
  pthread_mutex_unlock(&lock);
  return block;
}

void unipool_block_recycle(unipool_block *block) {
  UNIPOOL_POKE(block->tag, 0);
  block->fences = block->born_in = block->epoch = block->stream_id = 0;
  block->released = false;
  pthread_mutex_lock(&lock);
  block->next = spare;
  spare = block;
  pthread_mutex_unlock(&lock);
}

void unipool_block_forget_uses(unipool_block *block) {
  while (block->uses) {
    unipool_use *use = block->uses;
    block->uses = use->next;
    free(use);
  }
}

bool unipool_adapter_find(void *ptr, unipool_block_info *info) {
  unipool_block *block = unipool_forked ? NULL : unipool_block_claim(ptr);
  if (!block) return false;
  *info = unipool_block_describe(block);
  unipool_block_publish(block);
  return true;
}

void unipool_adapter_visit(unipool_owner owner, void (*visit)(const unipool_block_info *, void *),
                           void *argument) {
  pthread_mutex_lock(&lock);
  for (slab *in = slabs; in; in = in->next) {
    for (unipool_block *block = in->blocks; block < in->blocks + SLAB_BLOCKS; block++) {
      if (!(block->tag & UNIPOOL_TAG_STATE) || UNIPOOL_PEEK(block->owner) != owner) continue;
      unipool_block_info info = unipool_block_describe(block);
      visit(&info, argument);
    }
  }
  pthread_mutex_unlock(&lock);
}
