#include "lib/core/order/captures.h"

#include <stdlib.h>

#include "lib/core/cuda/graphs.h"
#include "lib/core/heap/cache.h"
#include "lib/core/support/message.h"

typedef struct tie {
  struct tie *next;
  unipool_block *block;
} tie;

/* Recycled and never freed, since a live block may still name it as its home. */
typedef struct unipool_graph_list {
  struct unipool_graph_list *next;
  uint64_t key;
  unipool_stream stream;
  uint32_t epoch;
  unipool_free_list list;
} graph_list;

typedef struct unipool_capture {
  struct unipool_capture *next;
  unipool_captures *among;
  uint64_t id;
  CUevent inside; /* recorded in the capture, to tell later whether that has ended */
  const unipool_context *context;
  uint64_t context_id;
  bool open;
  int askers; /* threads that are using `inside` outside the lock */
  atomic_bool dead;
  tie *ties;
  graph_list *lists;
} capture;

static void lock(unipool_captures *captures) {
  unipool_lock(&captures->lock, UNIPOOL_RANK_CAPTURES);
}
static void unlock(unipool_captures *captures) {
  unipool_unlock(&captures->lock, UNIPOOL_RANK_CAPTURES);
}

void unipool_captures_init(unipool_captures *captures, unipool_heap *heap) {
  pthread_mutex_init(&captures->lock, NULL);
  captures->heap = heap;
}

static capture *find(const unipool_captures *captures, uint64_t id) {
  capture *each = captures->all;
  while (each && each->id != id) each = each->next;
  return each;
}

static void note_death(void *argument) {
  capture *dying = argument;
  unipool_captures *among = dying->among;
  dying->dead = true;
  among->deaths++;
}

/* Two threads may each add a record of one capture, which does no harm. */
static unipool_status add(unipool_captures *captures, const unipool_stream_view *view,
                          uint64_t id) {
  capture *added = calloc(1, sizeof *added);
  if (!added) return unipool_fail_host_memory();
  unipool_heap_note_capture(captures->heap);
  added->among = captures;
  added->context = view->context;
  added->context_id = view->context->id;
  /* An event of any other context could be destroyed with it. */
  added->open = !view->context->serial && !unipool_cuda.event_create(&added->inside, 0) &&
                !unipool_cuda.event_record(added->inside, view->stream);
  CUresult result = unipool_graph_watch(view->stream, id, note_death, added);
  if (!result) added->id = id;
  lock(captures);
  added->next = captures->all;
  captures->all = added;
  captures->open += added->open;
  captures->deaths += added->dead; /* its death may have been collected before it was listed */
  unlock(captures);
  return unipool_driver_status(result, "following a stream capture");
}

unipool_status unipool_captures_follow(unipool_captures *captures, const unipool_stream_view *view,
                                       uint64_t *id) {
  unipool_scope scope;
  UNIPOOL_TRY(unipool_driver_status(unipool_scope_enter(&scope, view->context->handle),
                                    "entering a stream's context"));
  unipool_status status =
      unipool_driver_status(unipool_capture_id(view->stream, id), "identifying a stream capture");
  if (!status && *id) {
    lock(captures);
    bool known = find(captures, *id);
    unlock(captures);
    if (!known) status = add(captures, view, *id);
  }
  unipool_scope_leave(&scope);
  return status;
}

static graph_list *add_list(unipool_captures *captures, capture *to, unipool_stream stream,
                            uint64_t key) {
  graph_list *added = captures->spare_lists;
  if (added) {
    captures->spare_lists = added->next;
  } else if ((added = calloc(1, sizeof *added))) {
    added->list.kind = UNIPOOL_FOR_A_GRAPH;
  } else {
    return NULL;
  }
  added->key = key;
  added->stream = stream;
  added->next = to->lists;
  return to->lists = added;
}

unipool_status unipool_captures_list(unipool_captures *captures, uint64_t id,
                                     const unipool_stream_view *view, uint64_t key,
                                     unipool_lookup *lookup) {
  lock(captures);
  capture *found = id ? find(captures, id) : NULL;
  graph_list *own = found ? found->lists : NULL;
  while (own && own->key != key) own = own->next;
  if (found && !own) own = add_list(captures, found, view->stream, key);
  if (own) {
    lookup->home = &own->list;
    lookup->epoch = own->epoch;
  }
  unlock(captures);
  return found && !own ? unipool_fail_host_memory() : UNIPOOL_OK;
}

static const graph_list *home_in(const capture *of, const unipool_block *block) {
  const graph_list *each = of ? of->lists : NULL;
  while (each && &each->list != block->home) each = each->next;
  return each && each->epoch == block->epoch ? each : NULL;
}

bool unipool_captures_allocated(unipool_captures *captures, uint64_t id, const unipool_block *block,
                                uint64_t key) {
  lock(captures);
  const graph_list *home = home_in(id ? find(captures, id) : NULL, block);
  bool allocated = home && (!key || key == unipool_key_without_region(home->key));
  unlock(captures);
  return allocated;
}

static bool is_tied(const capture *to, const unipool_block *block) {
  const tie *each = block->graphs ? to->ties : NULL;
  while (each && each->block != block) each = each->next;
  return each;
}

unipool_status unipool_captures_tie(unipool_captures *captures, uint64_t id, unipool_block *block) {
  tie *added = malloc(sizeof *added);
  if (!added) return unipool_fail_host_memory();
  block->needs_marker = block->used_by_graph = true;
  lock(captures);
  capture *found = id ? find(captures, id) : NULL;
  bool ties = found && !is_tied(found, block);
  if (ties) {
    *added = (tie){found->ties, block};
    found->ties = added;
    block->graphs++;
  }
  unlock(captures);
  if (!ties) free(added);
  return UNIPOOL_OK;
}

unipool_status unipool_captures_withhold(unipool_captures *captures, unipool_block *block) {
  lock(captures);
  const capture *each = captures->all;
  while (each && !home_in(each, block)) each = each->next;
  uint64_t id = each ? each->id : 0;
  unlock(captures);
  return id ? unipool_captures_tie(captures, id, block) : UNIPOOL_OK;
}

static bool event_exists(const capture *of) {
  return of->inside && unipool_context_unchanged(of->context, of->context_id);
}

/* cuEventElapsedTime is the one query of a captured event that does not break the capture. */
static bool is_open(const capture *each) {
  float elapsed;
  unipool_scope scope;
  if (!event_exists(each)) return false;
  if (unipool_scope_enter(&scope, each->context->handle)) return true;
  bool open =
      unipool_cuda.event_elapsed(&elapsed, each->inside, each->inside) == CUDA_ERROR_CAPTURED_EVENT;
  unipool_scope_leave(&scope);
  return open;
}

static void close_capture(unipool_captures *captures, capture *ended) {
  captures->open -= ended->open;
  ended->open = false;
}

uint64_t unipool_captures_open_on(unipool_captures *captures, unipool_stream stream, uint64_t key) {
  CUcontext current;
  /* In a stream's callback, a capture that ended long ago would pass for an open one. */
  if (unipool_cuda.context_current(&current)) return 0;
  uint64_t id = 0;
  lock(captures);
  for (capture *each = captures->all; each && captures->open; each = each->next) {
    if (!each->open) continue;
    each->askers++;
    unlock(captures);
    bool open = is_open(each);
    lock(captures);
    each->askers--;
    if (!open) close_capture(captures, each);
    for (const graph_list *list = each->lists; list && open; list = list->next) {
      if (unipool_stream_is_default(stream) ? !unipool_key_without_region(list->key ^ key)
                                            : list->stream == stream)
        id = each->id;
    }
  }
  unlock(captures);
  return id;
}

void unipool_captures_free_block(unipool_captures *captures, unipool_block *block) {
  lock(captures);
  if (block->graphs) {
    unipool_block_attach(block, UNIPOOL_IN_GRAPH);
    block->freed_under_graphs = true;
    captures->held += block->size;
  } else {
    unipool_heap_put(captures->heap, block);
  }
  unlock(captures);
}

static void free_graph_memory(unipool_captures *captures, capture *dead) {
  for (tie *each = dead->ties, *next; each; each = next) {
    unipool_block *block = each->block;
    next = each->next;
    free(each);
    if (--block->graphs || !block->freed_under_graphs) continue;
    unipool_block_detach(block, UNIPOOL_IN_GRAPH);
    block->freed_under_graphs = false;
    captures->held -= block->size;
    unipool_heap_put(captures->heap, block);
  }
  for (graph_list *each = dead->lists, *next; each; each = next) {
    next = each->next;
    each->epoch = unipool_heap_defer_list(captures->heap, &each->list);
    each->next = captures->spare_lists;
    captures->spare_lists = each;
  }
  close_capture(captures, dead);
}

void unipool_captures_collect(unipool_captures *captures) {
  if (!UNIPOOL_PEEK(captures->deaths) || !atomic_exchange(&captures->deaths, 0)) return;
  capture *gone = NULL;
  lock(captures);
  for (capture **at = &captures->all; *at;) {
    capture *each = *at;
    bool dead = each->dead;
    if (dead && !each->askers) {
      *at = each->next;
      free_graph_memory(captures, each);
      each->next = gone;
      gone = each;
    } else {
      captures->deaths += dead;
      at = &each->next;
    }
  }
  unlock(captures);
  for (capture *next; gone; gone = next) {
    next = gone->next;
    if (event_exists(gone)) unipool_cuda.event_destroy(gone->inside);
    free(gone);
  }
}
