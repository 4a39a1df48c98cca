#include "lib/features/interop/lent.h"

#include "lib/core/api/inspect.h"
#include "lib/core/heap/table.h"

/* A loop lends few addresses. When the table fills, its live blocks will need a marker. */
enum { SLOT_BITS = 12, SLOTS = 1 << SLOT_BITS, MOST_ENTRIES = SLOTS / 2 };

/* A freed lent block holds up its lender's stream only once newer ones add up to this much, so that
 * lender and borrower still overlap. The pool grows by no less anyway. */
#define LEFT_TO_EVENTS UNIPOOL_GRANULE

/* A free does not remove its address. A later block there is only ordered more strictly. */
static uintptr_t addresses[SLOTS];
static int entries;

static uintptr_t *slot_of(const unipool_block *block) {
  uintptr_t address = unipool_block_address(block);
  size_t index = unipool_hash(address >> 8, SLOT_BITS);
  while (addresses[index] && addresses[index] != address) index = (index + 1) % SLOTS;
  return &addresses[index];
}

void unipool_lent_require_markers(void) {
  for (uintptr_t *slot = addresses; entries; slot++) {
    if (!*slot) continue;
    unipool_block *block = unipool_table_claim((void *)*slot);
    if (block) {
      block->needs_marker = true;
      unipool_block_publish(block);
    }
    *slot = 0;
    entries--;
  }
}

unipool_block *unipool_lent_open(const void *address) {
  if (entries == MOST_ENTRIES) unipool_lent_require_markers();
  unipool_block *block = unipool_claim_around(address);
  if (!block) return NULL;
  if (block->needs_marker) {
    unipool_block_publish(block);
    return NULL;
  }
  uintptr_t *slot = slot_of(block);
  entries += !*slot;
  *slot = unipool_block_address(block);
  return block;
}

bool unipool_lent_has_backlog(const unipool_pool_state *pool) {
  return UNIPOOL_PEEK(pool->order.pending.bytes) > LEFT_TO_EVENTS;
}

static bool wait_for(const unipool_block *freed, unipool_stream stream) {
  for (const unipool_other_stream *other = freed->other_streams; other; other = other->next) {
    if (!unipool_context_unchanged(other->context, other->context_id) ||
        unipool_cuda.stream_wait(stream, other->event, 0))
      return false;
  }
  return true;
}

static bool was_lent_from_same_cache(const unipool_block *freed, const unipool_block *block) {
  return freed->home == block->home && freed->epoch == block->epoch && *slot_of(freed);
}

static void reclaim(unipool_pool_state *pool, const unipool_block *block, unipool_stream stream) {
  unipool_pending *pending = &pool->order.pending;
  unipool_pending_collect(pending, &pool->heap);
  uint64_t newer = 0;
  for (const unipool_block *freed = pending->oldest; freed; freed = freed->next) {
    if (was_lent_from_same_cache(freed, block)) newer += freed->size;
  }
  bool any = false;
  for (unipool_block *freed = pending->oldest; freed; freed = freed->next) {
    if (!was_lent_from_same_cache(freed, block)) continue;
    newer -= freed->size;
    if (newer < LEFT_TO_EVENTS || !wait_for(freed, stream)) break;
    unipool_pending_forget_streams(freed);
    any = true;
  }
  if (any) unipool_pending_collect(pending, &pool->heap);
}

void unipool_lent_reclaim(unipool_pool_state *pool, const unipool_block *block,
                          const unipool_stream_view *own) {
  unipool_scope scope;
  unipool_capturing capturing;
  if (unipool_scope_enter(&scope, own->context->handle)) return;
  if (!unipool_stream_capturing(own->stream, &capturing) && !capturing &&
      unipool_slow_path_try_lock(pool)) {
    reclaim(pool, block, own->stream);
    unipool_slow_path_unlock(pool);
  }
  unipool_scope_leave(&scope);
}
