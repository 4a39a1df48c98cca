#include "lib/core/heap/table.h"

#include <stdlib.h>

#include "lib/core/support/message.h"

enum { FIRST_BITS = 12, UNLOCKED_STEPS = 16 };

typedef _Atomic(unipool_block *) link;

/* An outgrown table stays allocated for readers still in it. Together they are under twice the size
 * of the newest. */
typedef struct table {
  struct table *outgrown;
  int bits;
  link *buckets;
} table;

static link first_buckets[1 << FIRST_BITS];
static table first_table = {NULL, FIRST_BITS, first_buckets};
static _Atomic(table *) current = &first_table;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static size_t entries;

static link *bucket(const table *in, uintptr_t address) {
  return &in->buckets[unipool_hash(address >> 8, in->bits)];
}

static unipool_block *follow(link *from) {
  return atomic_load_explicit(from, memory_order_acquire);
}

static void set(link *at, unipool_block *block) {
  atomic_store_explicit(at, block, memory_order_release);
}

static inline unipool_block *search(uintptr_t address, bool on_host, size_t steps) {
  unipool_block *block =
      follow(bucket(atomic_load_explicit(&current, memory_order_acquire), address));
  for (; block && steps; steps--, block = follow(&block->same_bucket)) {
    if (unipool_block_address(block) == address && (block->device < 0) == on_host) return block;
  }
  return NULL;
}

/* An unlocked search can miss during a write, so only a locked one proves absence. */
static unipool_block *search_locked(uintptr_t address, bool on_host) {
  unipool_lock(&lock, UNIPOOL_RANK_TABLE);
  unipool_block *block = search(address, on_host, SIZE_MAX);
  unipool_unlock(&lock, UNIPOOL_RANK_TABLE);
  return block;
}

static inline uintptr_t try_claim(unipool_block *block, uintptr_t address) {
  uintptr_t word = address | UNIPOOL_WORD_LIVE;
  if (atomic_compare_exchange_strong(&block->word, &word, address | UNIPOOL_WORD_CLAIMED)) {
    unipool_block_detach(block, UNIPOOL_LIVE);
  }
  return word ^ address;
}

static inline unipool_block *claim(const void *ptr, bool on_host) {
  uintptr_t address = (uintptr_t)ptr;
  unipool_block *block = search(address, on_host, UNLOCKED_STEPS);
  if (block && try_claim(block, address) == UNIPOOL_WORD_LIVE) return block;
  while ((block = search_locked(address, on_host))) {
    uintptr_t state = try_claim(block, address);
    if (state == UNIPOOL_WORD_LIVE) return block;
    if (state != UNIPOOL_WORD_CLAIMED) break;
    sched_yield();
  }
  return NULL;
}

unipool_block *unipool_table_claim(const void *ptr) { return claim(ptr, false); }

unipool_block *unipool_table_claim_on_host(const void *ptr) { return claim(ptr, true); }

bool unipool_table_contains(const void *ptr) {
  return search((uintptr_t)ptr, true, SIZE_MAX) || search((uintptr_t)ptr, false, SIZE_MAX);
}

void unipool_table_lock(void) { unipool_lock(&lock, UNIPOOL_RANK_TABLE); }
void unipool_table_unlock(void) { unipool_unlock(&lock, UNIPOOL_RANK_TABLE); }

unipool_status unipool_table_refuse(const void *ptr, const char *action) {
  const char *why = "it was not allocated by unipool, or was freed already";
  const unipool_block *block = search_locked((uintptr_t)ptr, false);
  if (!block) block = search_locked((uintptr_t)ptr, true);
  if (block && !unipool_block_is_live(block)) {
    why = "it was freed already";
  } else if (block) {
    why = block->device < 0 ? "it is from unipool_host_alloc" : "it is a device's memory";
  }
  return unipool_fail(UNIPOOL_INVALID_POINTER, "cannot %s %p: %s", action, ptr, why);
}

static void insert(table *into, unipool_block *block) {
  link *head = bucket(into, unipool_block_address(block));
  set(&block->same_bucket, follow(head));
  set(head, block);
}

/* If there is no host memory for a larger table, chains just get longer. */
static void grow(table *old) {
  table *larger = calloc(1, sizeof(table) + (sizeof(link) << (old->bits + 1)));
  if (!larger) return;
  *larger = (table){old, old->bits + 1, (link *)(larger + 1)};
  for (size_t i = 0; i < (size_t)1 << old->bits; i++) {
    for (unipool_block *block = follow(&old->buckets[i]), *next; block; block = next) {
      next = follow(&block->same_bucket);
      insert(larger, block);
    }
  }
  current = larger;
}

void unipool_table_add(unipool_block *block) {
  unipool_lock(&lock, UNIPOOL_RANK_TABLE);
  table *now = current;
  if (++entries > (size_t)1 << (now->bits - 1)) grow(now);
  insert(current, block);
  unipool_unlock(&lock, UNIPOOL_RANK_TABLE);
}

void unipool_table_remove(unipool_block *block) {
  unipool_lock(&lock, UNIPOOL_RANK_TABLE);
  link *at = bucket(current, unipool_block_address(block));
  while (follow(at) != block) at = &follow(at)->same_bucket;
  set(at, follow(&block->same_bucket));
  entries--;
  unipool_unlock(&lock, UNIPOOL_RANK_TABLE);
}
