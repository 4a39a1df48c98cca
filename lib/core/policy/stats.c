#include "lib/core/policy/stats.h"

#include "lib/core/heap/vacancy.h"
#include "lib/core/policy/features.h"
#include "lib/core/sources/choice.h"
#include "lib/core/support/message.h"

unipool_stats unipool_stats_gather(const unipool_pool_state *pool) {
  unipool_totals totals = unipool_memory_totals(&pool->memory);
  unipool_totals peaks = unipool_memory_peaks(&pool->memory);
  unipool_cache_totals caches = unipool_caches_totals(&pool->caches);
  const _Atomic uint64_t *idle = pool->heap.idle;
  unipool_stats stats = {
      .device_total = pool->memory.total,
      .reserved = totals.reserved,
      .reserved_peak = unipool_max(peaks.reserved, totals.reserved),
      .used = totals.used,
      .used_peak = unipool_max(peaks.used, totals.used),
      .allocated = unipool_counters_live(&pool->counters, UNIPOOL_ALL_OWNERS),
      .allocated_peak = pool->counters.peaks[UNIPOOL_ALL_OWNERS],
      .cached = caches.binned + idle[UNIPOOL_FOR_A_STREAM] + idle[UNIPOOL_FOR_ANYONE],
      .pending = idle[UNIPOOL_FOR_A_GRAPH] + idle[UNIPOOL_FOR_NOBODY] + pool->order.pending.bytes +
                 pool->order.captures.held,
      .outside = unipool_memory_outside(&pool->memory, totals),
      .spilled = pool->memory.spilled,
      .limit = pool->settings.limit,
      .release_threshold = pool->settings.threshold,
      .cache_limit = pool->settings.cache_limit,
      .hits = caches.hits,
      .misses = caches.misses,
      .retries = pool->oom.retries,
      .failures = pool->oom.failures,
      .spills = pool->oom.spills,
      .source = unipool_memory_source_name(&pool->memory),
      .source_reason = pool->memory.why ? pool->memory.why : "",
  };
  stats.rounding = unipool_excess(pool->memory.in_segments + pool->memory.plain + stats.spilled,
                                  stats.allocated + stats.cached + stats.pending);
  return stats;
}

/* What graphs hold looks vacant too, and is left out of `cached`. */
uint64_t unipool_stats_available(unipool_pool_state *pool, const unipool_stats *stats) {
  unipool_vacancy vacancy = unipool_heap_vacancy(&pool->heap);
  if (unipool_memory_is_mapped(&pool->memory)) {
    unipool_slow_path_lock(pool);
    vacancy.stranded += unipool_mapped_stranded(&pool->memory.pages);
    unipool_slow_path_unlock(pool);
  }
  uint64_t reclaimable = stats->cached + pool->order.pending.bytes;
  uint64_t kept = unipool_excess(stats->used, unipool_min(vacancy.whole_segments, reclaimable));
  /* The driver cannot lend the rest of a granule that a kept segment lies in. */
  uint64_t room = unipool_excess(stats->device_free + stats->reserved, kept);
  uint64_t stranded = unipool_max(vacancy.stranded, kept ? UNIPOOL_GRANULE : 0);
  room = unipool_excess(room, stranded) / UNIPOOL_GRANULE * UNIPOOL_GRANULE;
  if (stats->limit) room = unipool_min(room, unipool_excess(stats->limit, kept));
  uint64_t largest = unipool_max(room, unipool_min(vacancy.widest_gap, reclaimable));
  return largest / UNIPOOL_ALIGNMENT * UNIPOOL_ALIGNMENT;
}

static void mention(const char *name, uint64_t bytes, int *mentioned) {
  if (bytes)
    unipool_message_append("%s %s %s", (*mentioned)++ ? "," : "", name, UNIPOOL_BYTES(bytes));
}

void unipool_stats_mention_parts(const unipool_pool_state *pool, const unipool_stats *stats) {
  unipool_message_append(" %s:", UNIPOOL_BYTES(stats->reserved));
  int mentioned = 0;
  for (int owner = 0; owner < unipool_owner_count(); owner++) {
    mention(unipool_owner_name(owner), unipool_counters_live(&pool->counters, owner), &mentioned);
  }
  mention(unipool_unrouted_label().text, stats->outside, &mentioned);
  mention("cached in pieces too small or still busy", stats->cached, &mentioned);
  mention("held for graphs or running work", stats->pending, &mentioned);
  mention("idle in the driver's pool", stats->reserved - stats->used, &mentioned);
  unipool_message_append("%s.", mentioned ? "" : " nothing");
}

static void count_spilled(const unipool_block *block, void *by_owner) {
  if (block->segment->source->spills && unipool_block_is_live(block))
    ((uint64_t *)by_owner)[UNIPOOL_PEEK(block->owner)] += UNIPOOL_PEEK(block->requested);
}

uint64_t unipool_stats_spilled(unipool_pool_state *pool, unipool_owner owner) {
  uint64_t by_owner[UNIPOOL_MAX_OWNERS] = {0};
  if (pool->memory.spilled) unipool_heap_visit(&pool->heap, count_spilled, by_owner);
  return by_owner[owner];
}

void unipool_stats_explain_oom(unipool_pool_state *pool, const unipool_request *request) {
  unipool_stats stats = unipool_stats_gather(pool);
  size_t free_bytes = 0;
  size_t total = 0;
  unipool_cuda.memory_info(&free_bytes, &total);
  /* Libraries recognise the first two sentences as a framework's own. */
  unipool_message_set(
      "CUDA out of memory. Tried to allocate %s. GPU %d has a total capacity of %s of which %s is "
      "free.",
      UNIPOOL_BYTES(request->size), pool->device->ordinal, UNIPOOL_BYTES(stats.device_total),
      UNIPOOL_BYTES(free_bytes));
  unipool_message_append(" The shared pool holds");
  unipool_stats_mention_parts(pool, &stats);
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
