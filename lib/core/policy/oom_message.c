#include "lib/core/policy/oom_message.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/core/policy/features.h"
#include "lib/core/policy/stats.h"
#include "lib/core/support/message.h"

/* Less than this part of the pool is not why it is full, and gets no remedy. */
enum { WORTH_A_REMEDY = 32 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
  char *note; /* for the next message */
  char *message;
  size_t size;
} failures[UNIPOOL_MAX_DEVICES];

static void mention(const char *name, uint64_t bytes, int *mentioned) {
  if (bytes)
    unipool_message_append("%s %s %s", (*mentioned)++ ? "," : "", name, UNIPOOL_BYTES(bytes));
}

static uint64_t held_for_graphs(const unipool_pool_state *pool) {
  return unipool_excess(pool->heap.idle[UNIPOOL_FOR_A_GRAPH] + pool->order.captures.held,
                        unipool_stats_asleep(pool).in_graphs);
}

void unipool_oom_mention_parts(const unipool_pool_state *pool, const unipool_stats *stats) {
  unipool_message_append(" %s:", UNIPOOL_BYTES(stats->reserved));
  int mentioned = 0;
  for (int owner = 0; owner < unipool_owner_count(); owner++) {
    mention(unipool_owner_name(owner), unipool_counters_live(&pool->counters, owner), &mentioned);
  }
  mention(unipool_unrouted_label().text, stats->outside, &mentioned);
  mention("held for graphs", held_for_graphs(pool), &mentioned);
  mention("idle", stats->idle, &mentioned);
  unipool_message_append("%s.", mentioned ? "" : " nothing");
  if (stats->asleep)
    unipool_message_append(" Of that, %s is asleep and off the device.",
                           UNIPOOL_BYTES(stats->asleep));
}

/* After recovery, whatever a wait could have freed and has not is still busy. */
static uint64_t still_busy(unipool_pool_state *pool, const unipool_stats *stats) {
  unipool_heap *heap = &pool->heap;
  uint64_t busy =
      pool->order.pending.bytes + unipool_max(heap->releasable, heap->idle[UNIPOOL_FOR_NOBODY]);
  if (pool->memory.confining)
    busy += unipool_excess(stats->reserved - stats->used, unipool_stats_stranded(pool));
  return unipool_min(busy, stats->idle);
}

static void explain_freed_memory(unipool_pool_state *pool, const unipool_stats *stats,
                                 size_t size) {
  uint64_t room = stats->device_free + stats->idle;
  if (stats->limit)
    room = unipool_min(room, unipool_excess(stats->limit + stats->idle, stats->reserved));
  uint64_t notable = stats->reserved / WORTH_A_REMEDY;
  uint64_t busy = still_busy(pool, stats);
  uint64_t gaps = stats->idle - busy;
  if (gaps) {
    unipool_message_append(" %s of the idle memory lies in gaps between live blocks",
                           UNIPOOL_BYTES(gaps));
    if (size <= room && gaps >= notable) {
      bool can_map = !strcmp(stats->source, "pool");
      unipool_message_append(": %sallocate long-lived arrays first",
                             can_map ? "try UNIPOOL_POOL=mapped, or " : "");
    }
    unipool_message_append(".");
  }
  if (busy) {
    unipool_message_append(" %s of the idle memory is still busy with queued work%s.",
                           UNIPOOL_BYTES(busy),
                           size <= room ? ": synchronize first, or raise UNIPOOL_WAIT" : "");
  }
  if (held_for_graphs(pool) > notable)
    unipool_message_append(" A graph keeps what it has captured until it is destroyed.");
}

static char *exchange_note(int device, char *note) {
  pthread_mutex_lock(&lock);
  char *before = failures[device].note;
  failures[device].note = note;
  pthread_mutex_unlock(&lock);
  return before;
}

void unipool_adapter_note_shortage(int device, const char *note) {
  if (unipool_pool_started(device)) free(exchange_note(device, *note ? strdup(note) : NULL));
}

void unipool_oom_explain(unipool_pool_state *pool, const unipool_request *request) {
  unipool_stats stats = unipool_stats_gather(pool);
  size_t free_bytes = 0;
  size_t total = 0;
  unipool_cuda.memory_info(&free_bytes, &total);
  stats.device_free = free_bytes;
  /* Libraries recognise the first two sentences as a framework's own. */
  unipool_message_set(
      "CUDA out of memory. Tried to allocate %s. GPU %d has a total capacity of %s of which %s is "
      "free.",
      UNIPOOL_BYTES(request->size), pool->device->ordinal, UNIPOOL_BYTES(stats.device_total),
      UNIPOOL_BYTES(free_bytes));
  unipool_message_append(" The shared pool holds");
  unipool_oom_mention_parts(pool, &stats);
  char *note = exchange_note(pool->device->ordinal, NULL);
  /* Otherwise nothing was reclaimed, because nothing could have helped. */
  if (request->size <= (stats.limit ? stats.limit : stats.device_total)) {
    if (unipool_counters_allow(&pool->counters, request->owner, request->size))
      explain_freed_memory(pool, &stats, request->size);
    if (note) unipool_message_append(" %s", note);
  }
  free(note);
  unipool_message_append(
      " Contexts, other allocators and other processes hold %s.",
      UNIPOOL_BYTES(unipool_excess(stats.device_total, stats.reserved + free_bytes)));
  if (unipool_features.neighbours.explain) unipool_features.neighbours.explain(pool);
  if (stats.limit) unipool_message_append(" UNIPOOL_LIMIT is %s.", UNIPOOL_BYTES(stats.limit));
  if (stats.spilled)
    unipool_message_append(" %s is spilled to the host.", UNIPOOL_BYTES(stats.spilled));
  uint64_t own_limit = pool->counters.limits[request->owner];
  if (own_limit) {
    unipool_message_append(" %s is limited to %s.", unipool_owner_name(request->owner),
                           UNIPOOL_BYTES(own_limit));
  }
}

void unipool_oom_remember(const unipool_pool_state *pool, size_t size) {
  if (pool->memory.on_the_host) return;
  int device = pool->device->ordinal;
  pthread_mutex_lock(&lock);
  free(failures[device].message);
  failures[device].message = strdup(unipool_last_error());
  failures[device].size = size;
  pthread_mutex_unlock(&lock);
}

size_t unipool_adapter_last_failure(int device, char *message, size_t capacity) {
  if (!unipool_pool_started(device)) return 0;
  pthread_mutex_lock(&lock);
  snprintf(message, capacity, "%s", failures[device].message ? failures[device].message : "");
  size_t size = failures[device].size;
  pthread_mutex_unlock(&lock);
  return size;
}
