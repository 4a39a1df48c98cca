#include "lib/core/policy/monitor.h"

#include "lib/core/base/clock.h"
#include "lib/core/base/message.h"
#include "lib/core/base/options.h"
#include "lib/core/base/trace.h"
#include "lib/core/policy/background.h"
#include "lib/core/policy/idle_release.h"
#include "lib/core/policy/release.h"
#include "lib/core/policy/stats.h"

typedef struct watch {
  uint64_t requests[UNIPOOL_LANES]; /* each lane's count, at the last tick */
  unipool_idle_watch idle;
} watch;

static atomic_bool running;

/* A block in a bin looks used. Merging bins costs a running loop a few slower hits. */
static void merge_bins(unipool_pool_state *pool, watch *state) {
  for (int index = 0, count = pool->lanes.in_use; index < count; index++) {
    unipool_lane *lane = &pool->lanes.all[index];
    uint64_t requests = UNIPOOL_PEEK(lane->hits) + UNIPOOL_PEEK(lane->misses);
    uint64_t left_alone = requests == state->requests[index] ? 0 : UNIPOOL_GRANULE;
    if (UNIPOOL_PEEK(lane->binned) > left_alone) unipool_lanes_empty_bins(&pool->lanes, lane);
    state->requests[index] = requests;
  }
}

static bool has_memory_to_release(const unipool_pool_state *pool) {
  const unipool_heap *heap = &pool->heap;
  return heap->idle[UNIPOOL_FOR_A_STREAM] || heap->idle[UNIPOOL_FOR_NOBODY] ||
         (heap->releasable && pool->backing.pool) || pool->backing.confining ||
         pool->order.pending.bytes || pool->order.captures.deaths;
}

static void release_idle_memory(unipool_pool_state *pool) {
  unipool_collect(pool, false);
  uint64_t passed = unipool_marker_set(unipool_pool_devices(pool));
  unipool_release(pool, passed, UNIPOOL_ORPHANS);
  unipool_release(pool, unipool_min(passed, unipool_now() - UNIPOOL_IDLE_TIME), UNIPOOL_GAPS);
}

/* It calls the driver only if there is something to do. */
static void tick(unipool_pool_state *pool, watch *state, bool only_samples) {
  if (!only_samples) merge_bins(pool, state);
  bool releases = !only_samples && has_memory_to_release(pool);
  bool trims = pool->backing.on_the_host || unipool_option_value(UNIPOOL_OPTION_IDLE_RELEASE);
  if (!trims) state->idle.part_began = 0;
  unipool_scope scope;
  if (!(releases || trims || unipool_trace_is_on()) || !unipool_background_enter(pool, &scope))
    return;
  if (releases) release_idle_memory(pool);
  if (trims && !only_samples) unipool_idle_release_look(pool, &state->idle);
  if (unipool_trace_is_on()) unipool_stats_sample(pool);
  unipool_scope_leave(&scope);
}

static void *run(void *unused) {
  static watch watches[UNIPOOL_MAX_DEVICES + 1];
  for (uint64_t last = 0;;) {
    unipool_sleep(unipool_trace_is_on() ? UNIPOOL_TRACING_TICK : UNIPOOL_TICK);
    if (!unipool_background_begin()) return unused;
    uint64_t now = unipool_stamp_advance();
    bool only_samples = now - last < UNIPOOL_TICK;
    if (!only_samples) last = now;
    for (int number = UNIPOOL_HOST; number < unipool_cuda.devices;
         number = unipool_next_number(number)) {
      unipool_pool_state *pool = unipool_pool_numbered(number);
      if (pool) tick(pool, &watches[unipool_next_number(number)], only_samples);
    }
    unipool_trace_flush();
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
