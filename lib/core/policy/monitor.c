#include "lib/core/policy/monitor.h"

#include <string.h>

#include "lib/core/policy/background.h"
#include "lib/core/policy/features.h"
#include "lib/core/policy/release.h"
#include "lib/core/support/clock.h"
#include "lib/core/support/message.h"
#include "lib/core/support/options.h"

/* The `idle_release` period is tracked in parts, so a trim is at most one part late. */
enum { PERIOD_PARTS = 4 };

/* It starts as zeros. */
typedef struct idle_watch {
  uint64_t highs[1 + PERIOD_PARTS]; /* the most used, in this part and in those before it */
  uint64_t part_began;
} idle_watch;

typedef struct watch {
  uint64_t requests[UNIPOOL_CACHES]; /* each stream cache's count, at the last tick */
  idle_watch idle;
} watch;

static atomic_bool running;

/* The most of the driver's pool that has been in use over the period. */
static uint64_t note_use(idle_watch *idle, uint64_t used, uint64_t period) {
  uint64_t *highs = idle->highs;
  uint64_t now = unipool_now();
  uint64_t parts = (now - idle->part_began) / unipool_max(period / PERIOD_PARTS, 1);
  if (parts) idle->part_began = now;
  for (parts = unipool_min(parts, 1 + PERIOD_PARTS); parts; parts--) {
    memmove(highs + 1, highs, PERIOD_PARTS * sizeof *highs);
    highs[0] = 0;
  }
  highs[0] = unipool_max(highs[0], used);
  for (int part = 0; part <= PERIOD_PARTS; part++) used = unipool_max(used, highs[part]);
  return used;
}

static void trim(unipool_pool_state *pool, uint64_t keep) {
  unipool_slow_path_lock(pool);
  unipool_memory_trim(&pool->memory, unipool_excess(keep, pool->memory.plain));
  unipool_slow_path_unlock(pool);
}

/* Trims the part of the pool that has not been needed for the `idle_release` period. */
static void trim_unneeded(unipool_pool_state *pool, idle_watch *idle) {
  unipool_totals totals = unipool_memory_totals(&pool->memory);
  uint64_t used = unipool_max(totals.used, atomic_exchange(&pool->slow_path.most_used, 0) +
                                               unipool_memory_outside(&pool->memory, totals));
  uint64_t keep = unipool_option_bytes(UNIPOOL_OPTION_RESERVE, pool->memory.total);
  uint64_t period = unipool_option_value(UNIPOOL_OPTION_IDLE_RELEASE);
  if (!period || !idle->part_began) {
    *idle = (idle_watch){{totals.reserved}, period ? unipool_now() : 0};
    return;
  }
  keep = unipool_max(keep, note_use(idle, used, period));
  if (totals.reserved >= keep + unipool_memory_step(&pool->memory)) trim(pool, keep);
}

/* The driver applies `release_threshold` only to its own pools. */
static bool has_pages_over_threshold(const unipool_pool_state *pool) {
  const unipool_pages *pages = &pool->memory.pages;
  return pages->bytes >= unipool_max(pages->in_segments, pool->settings.threshold) + UNIPOOL_PAGE;
}

/* A block in a bin looks used. Merging bins costs a running loop a few slower hits. */
static void merge_bins(unipool_pool_state *pool, watch *state) {
  for (int index = 0, count = pool->caches.in_use; index < count; index++) {
    unipool_stream_cache *cache = &pool->caches.all[index];
    uint64_t requests = UNIPOOL_PEEK(cache->hits) + UNIPOOL_PEEK(cache->misses);
    uint64_t left_alone = requests == state->requests[index] ? 0 : UNIPOOL_GRANULE;
    state->requests[index] = requests;
    if (UNIPOOL_PEEK(cache->binned) <= left_alone) continue;
    /* A trim or a recovery must not miss the blocks that are on their way. */
    unipool_slow_path_lock(pool);
    unipool_caches_empty_bins(&pool->caches, cache);
    unipool_slow_path_unlock(pool);
  }
}

static bool has_memory_to_release(const unipool_pool_state *pool) {
  const unipool_heap *heap = &pool->heap;
  return heap->idle[UNIPOOL_FOR_A_STREAM] || heap->idle[UNIPOOL_FOR_NOBODY] ||
         (heap->releasable && unipool_memory_is_pooled(&pool->memory)) || pool->memory.confining ||
         pool->order.pending.bytes || pool->order.captures.deaths;
}

static void release_idle_memory(unipool_pool_state *pool) {
  unipool_collect(pool, false);
  uint64_t passed = unipool_marker_set(unipool_pool_devices(pool));
  unipool_release(pool, passed, UNIPOOL_DEFERRED);
  unipool_release(pool, unipool_min(passed, unipool_now() - UNIPOOL_IDLE_TIME), UNIPOOL_GAPS);
  if (has_pages_over_threshold(pool)) trim(pool, pool->settings.threshold);
}

static bool is_sampling(void) { return unipool_trace_is_on() || unipool_profile_is_on(); }

/* It calls the driver only if there is something to do. */
static void tick(unipool_pool_state *pool, watch *state, bool only_samples) {
  if (!only_samples) merge_bins(pool, state);
  bool releases = !only_samples && (has_memory_to_release(pool) || has_pages_over_threshold(pool));
  bool trims = unipool_option_value(UNIPOOL_OPTION_IDLE_RELEASE);
  if (!trims) state->idle.part_began = 0;
  unipool_scope scope;
  if (!(releases || trims || is_sampling()) || !unipool_background_enter(pool, &scope)) return;
  if (releases) release_idle_memory(pool);
  if (trims && !only_samples) trim_unneeded(pool, &state->idle);
  if (unipool_trace_is_on()) unipool_features.profiler.sample(pool);
  if (unipool_profile_is_on()) unipool_features.profiler.tick(pool);
  unipool_scope_leave(&scope);
}

static void *run(void *unused) {
  static watch watches[UNIPOOL_MAX_DEVICES + 1];
  for (uint64_t last = 0;;) {
    unipool_sleep_for(is_sampling() ? UNIPOOL_TRACING_TICK : UNIPOOL_TICK);
    if (!unipool_background_begin()) return unused;
    uint64_t now = unipool_stamp_advance();
    bool only_samples = now - last < UNIPOOL_TICK;
    if (!only_samples) last = now;
    for (int number = UNIPOOL_HOST; number < unipool_cuda.devices;
         number = unipool_next_number(number)) {
      unipool_pool_state *pool = unipool_pool_numbered(number);
      if (pool) tick(pool, &watches[unipool_next_number(number)], only_samples);
    }
    if (unipool_trace_is_on()) unipool_features.profiler.flush();
    unipool_background_end();
  }
}

unipool_status unipool_monitor_start(void) {
  if (UNIPOOL_PEEK(running) || atomic_exchange(&running, true)) return UNIPOOL_OK;
  unipool_stamp_advance();
  if (unipool_background_start("unipool-monitor", run, NULL)) return UNIPOOL_OK;
  running = false;
  return unipool_fail(UNIPOOL_OUT_OF_HOST_MEMORY, "cannot start the background thread");
}
