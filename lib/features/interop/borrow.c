/* Tracks the streams that a borrower may use, and records them on each lent block. */
#include "lib/features/interop/borrow.h"

#include <stdlib.h>

#include "lib/features/interop/lent.h"

/* Each costs an event at every free of a lent block. This allows for one whole pool of streams. */
enum { MOST_EVENTS = 40 };

typedef struct known_stream {
  struct known_stream *next;
  unipool_stream_view view; /* it has no context until a block is lent */
  uint64_t context_id;
  uint32_t users; /* a bit for each owner */
  int wrappers;
  bool made; /* so it is alive */
  bool apart;
} known_stream;

/* Taken before any block is claimed, and before every other lock. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static known_stream *streams;
static uint32_t lasting_owners;
static bool incomplete; /* the host had no memory to note a stream */

static uint32_t bit_of(unipool_owner owner) { return 1U << (unsigned)owner % UNIPOOL_MAX_OWNERS; }

static bool enter(void) { return !unipool_forked && !pthread_mutex_lock(&lock); }
static void leave(void) { pthread_mutex_unlock(&lock); }

static known_stream **place_of(unipool_stream stream) {
  known_stream **at = &streams;
  while (*at && (*at)->view.stream != stream) at = &(*at)->next;
  return at;
}

static bool is_made(unipool_stream stream) {
  const known_stream *known = *place_of(stream);
  return known && known->made;
}

typedef enum stream_change { MADE, MADE_APART, ENDS, WRAPPED, UNWRAPPED } stream_change;

/* Returns whether the streams recorded on lent blocks no longer cover their uses. */
static bool update(known_stream *known, stream_change what, uint32_t user) {
  const known_stream was = *known;
  known->users |= user;
  switch (what) {
    case MADE:
    case MADE_APART:
      known->made = true;
      known->apart = what == MADE_APART;
      return known->apart && (!was.apart || known->users != was.users);
    case ENDS:
      known->made = known->apart = false;
      known->view.context = NULL;
      return was.apart;
    case WRAPPED:
      known->wrappers++;
      return !known->made || (known->apart && known->users != was.users);
    case UNWRAPPED:
      known->wrappers -= known->wrappers > 0;
  }
  return false;
}

static void note_change(unipool_stream stream, stream_change what, uint32_t user) {
  if (unipool_stream_is_default(stream) || !enter()) return;
  known_stream **at = place_of(stream);
  if (!*at && (*at = calloc(1, sizeof **at))) (*at)->view.stream = stream;
  known_stream *known = *at;
  incomplete |= !known;
  if (!known || update(known, what, user)) unipool_lent_require_markers();
  if (known && !known->made && !known->wrappers) {
    *at = known->next;
    free(known);
  }
  leave();
}

void unipool_adapter_stream_made(unipool_stream stream, unipool_owner owner, bool apart) {
  note_change(stream, apart ? MADE_APART : MADE, bit_of(owner));
}

void unipool_adapter_stream_ends(unipool_stream stream) { note_change(stream, ENDS, 0); }

void unipool_adapter_stream_wrapped(unipool_stream stream, unipool_owner owner) {
  note_change(stream, WRAPPED, bit_of(owner));
}

void unipool_adapter_stream_unwrapped(unipool_stream stream) { note_change(stream, UNWRAPPED, 0); }

void unipool_adapter_streams_last(unipool_owner owner, bool last) {
  if (!enter()) return;
  lasting_owners = last ? lasting_owners | bit_of(owner) : lasting_owners & ~bit_of(owner);
  if (!last) unipool_lent_require_markers();
  leave();
}

/* A capture that is open now says nothing of this block, and the free looks for one again. */
static bool examine(unipool_stream_view *view, unipool_pool_state *pool, unipool_stream stream) {
  unipool_stream_view examined;
  if (unipool_stream_examine(&examined, pool->device, stream)) return false;
  *view = examined;
  view->capturing = UNIPOOL_NOT_CAPTURING;
  return true;
}

static bool cover(unipool_pool_state *pool, unipool_block *block, unipool_stream stream) {
  unipool_stream_view view;
  return examine(&view, pool, stream) && !unipool_order_note_use(&pool->order, block, &view, true);
}

static bool find_context(known_stream *known, unipool_pool_state *pool) {
  if (!known->view.context) {
    if (!examine(&known->view, pool, known->view.stream)) return false;
    known->context_id = known->view.context->id;
  }
  return known->context_id == known->view.context->id;
}

/* The legacy stream covers every blocking one. The lender records its own streams itself. */
static bool cover_known(unipool_pool_state *pool, unipool_block *block, unipool_stream named,
                        unipool_owner lender) {
  bool names = named != UNIPOOL_NO_STREAM && !unipool_stream_is_default(named);
  if (incomplete || (names && !is_made(named)) || !cover(pool, block, NULL)) return false;
  uint32_t others = ~bit_of(lender < 0 ? UNIPOOL_PEEK(block->owner) : lender);
  int events = 0;
  for (known_stream *each = streams; each; each = each->next) {
    if (!each->made) return false;
    bool is_named = each->view.stream == named;
    if (!each->apart || !(is_named || each->users & others)) continue;
    if (!find_context(each, pool)) return false;
    if (!is_named && each->view.context->device != block->device) continue;
    if (++events > MOST_EVENTS || unipool_order_note_use(&pool->order, block, &each->view, true))
      return false;
  }
  return true;
}

static bool cover_caches(unipool_pool_state *pool, unipool_block *block, unipool_owner borrower) {
  bool found = false;
  for (int index = 1, count = pool->caches.in_use; index < count; index++) {
    /* With this owner's part taken out, what is left of its own key is the stream's handle. */
    uint64_t key = unipool_cache_key(
        unipool_key_without_region(UNIPOOL_PEEK(pool->caches.keys[index])), borrower);
    if (key >= unipool_cache_key(0, 1)) continue;
    if (!key || key % 2 || !cover(pool, block, (unipool_stream)key)) return false;
    found = true;
  }
  return found;
}

/* The block's own stream, if that is known to be alive and to be the same to every thread. */
static bool find_own(unipool_stream_view *own, unipool_pool_state *pool, unipool_block *block) {
  unipool_stream stream = UNIPOOL_PEEK(block->stream);
  unipool_stream_cache *cache = block->cache;
  unipool_cache_lock(cache);
  bool permanent = cache->permanent && cache->epoch == block->epoch;
  uint64_t key = unipool_key_without_region(cache->key);
  unipool_cache_unlock(cache);
  unipool_owner owner = UNIPOOL_PEEK(block->owner);
  return stream != CU_STREAM_PER_THREAD &&
         (permanent || lasting_owners & bit_of(owner) || is_made(stream)) &&
         examine(own, pool, stream) && key == unipool_cache_key(own->key, owner);
}

static void end_lending(unipool_pool_state *pool, unipool_block *block, bool covered) {
  unipool_stream_view own;
  block->needs_marker |= !covered;
  if (unipool_lent_has_backlog(pool) && find_own(&own, pool, block))
    unipool_lent_reclaim(pool, block, &own);
  unipool_block_publish(block);
}

void unipool_adapter_lend(const void *address, unipool_stream named, unipool_owner lender) {
  if (!enter()) return;
  unipool_block *block = unipool_lent_open(address);
  if (block) {
    unipool_pool_state *pool = unipool_pool_started(block->device);
    end_lending(pool, block, cover_known(pool, block, named, lender));
  }
  leave();
}

void unipool_adapter_lend_to(const void *address, unipool_owner borrower) {
  if (!enter()) return;
  unipool_block *block = unipool_lent_open(address);
  if (block) {
    unipool_pool_state *pool = unipool_pool_started(block->device);
    block->needs_marker |=
        !(lasting_owners & bit_of(borrower) && cover_caches(pool, block, borrower));
    unipool_block_publish(block);
  }
  leave();
}

void unipool_adapter_lend_blindly(const void *address) {
  if (!enter()) return;
  unipool_block *block = unipool_lent_open(address);
  if (block) end_lending(unipool_pool_started(block->device), block, false);
  leave();
}
