#include "lib/core/policy/stats.h"

#include "lib/core/heap/vacancy.h"
#include "lib/core/sources/choice.h"

typedef struct asleep_count {
  const unipool_memory *memory;
  unipool_asleep found;
} asleep_count;

static void count_asleep(const unipool_block *block, void *argument) {
  asleep_count *count = argument;
  if (!unipool_memory_sleeps(count->memory, block->segment->region)) return;
  if (unipool_block_is_live(block)) {
    count->found.live += UNIPOOL_PEEK(block->requested);
  } else if (block->list && block->list->kind == UNIPOOL_FOR_A_GRAPH) {
    count->found.in_graphs += block->size;
  } else {
    count->found.idle += block->size;
  }
}

unipool_asleep unipool_stats_asleep(const unipool_pool_state *pool) {
  asleep_count count = {&pool->memory};
  int region = pool->memory.last_region;
  while (region && !unipool_memory_sleeps(&pool->memory, region)) region--;
  if (region) unipool_heap_visit((unipool_heap *)&pool->heap, count_asleep, &count);
  return count.found;
}

uint64_t unipool_stats_idle(const unipool_pool_state *pool, unipool_totals totals,
                            unipool_asleep asleep) {
  uint64_t freed = unipool_excess(unipool_pool_idle(pool) + pool->order.pending.bytes, asleep.idle);
  return totals.reserved - unipool_excess(totals.used, freed);
}

unipool_stats unipool_stats_gather(const unipool_pool_state *pool) {
  unipool_totals totals = unipool_memory_totals(&pool->memory);
  unipool_totals peaks = unipool_memory_peaks(&pool->memory);
  unipool_cache_totals caches = unipool_caches_totals(&pool->caches);
  unipool_asleep asleep = unipool_stats_asleep(pool);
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
      .idle = unipool_stats_idle(pool, totals, asleep),
      .asleep = asleep.live,
      .source = unipool_memory_source_name(&pool->memory),
      .source_reason = pool->memory.why ? pool->memory.why : "",
  };
  stats.pending =
      unipool_excess(stats.pending, asleep.in_graphs + unipool_excess(asleep.idle, stats.cached));
  stats.cached = unipool_excess(stats.cached, asleep.idle);
  stats.rounding = unipool_excess(unipool_memory_ours(&pool->memory) + stats.spilled + stats.asleep,
                                  stats.allocated + stats.cached + stats.pending);
  return stats;
}

static uint64_t stranded_in_pages(unipool_pool_state *pool) {
  if (!unipool_memory_is_mapped(&pool->memory)) return 0;
  unipool_slow_path_lock(pool);
  uint64_t stranded = unipool_mapped_stranded(&pool->memory.pages);
  unipool_slow_path_unlock(pool);
  return stranded;
}

uint64_t unipool_stats_stranded(unipool_pool_state *pool) {
  return unipool_heap_stranded(&pool->heap) + stranded_in_pages(pool);
}

/* What graphs hold looks vacant too, and is left out of `cached`. */
uint64_t unipool_stats_available(unipool_pool_state *pool, const unipool_stats *stats) {
  unipool_vacancy vacancy = unipool_heap_vacancy(&pool->heap);
  vacancy.stranded += stranded_in_pages(pool);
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

static void count_spilled(const unipool_block *block, void *by_owner) {
  if (block->segment->source->spills && unipool_block_is_live(block))
    ((uint64_t *)by_owner)[UNIPOOL_PEEK(block->owner)] += UNIPOOL_PEEK(block->requested);
}

uint64_t unipool_stats_spilled(unipool_pool_state *pool, unipool_owner owner) {
  uint64_t by_owner[UNIPOOL_MAX_OWNERS] = {0};
  if (pool->memory.spilled) unipool_heap_visit(&pool->heap, count_spilled, by_owner);
  return by_owner[owner];
}
