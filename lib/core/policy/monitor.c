#include "lib/core/policy/monitor.h"

#include "lib/core/base/clock.h"
#include "lib/core/base/message.h"
#include "lib/core/base/trace.h"
#include "lib/core/policy/background.h"
#include "lib/core/policy/hand_back.h"
#include "lib/core/policy/idle_release.h"
#include "lib/core/policy/reclaim.h"
#include "lib/core/policy/stats.h"

typedef struct watch {
  unipool_stats seen;
  uint64_t quiet_since;
  uint64_t next_try;
  unipool_idle_watch idle;
} watch;

static atomic_bool running;

static void note_activity(watch *state, const unipool_stats *now) {
  const unipool_stats *seen = &state->seen;
  if (now->outside != seen->outside || now->reserved > seen->reserved || now->hits != seen->hits ||
      now->misses != seen->misses || now->allocated != seen->allocated || !state->quiet_since) {
    state->quiet_since = unipool_now();
    state->next_try = 0;
  }
  state->seen = *now;
}

static bool return_orphans(unipool_pool_state *pool) {
  unipool_fence_plan plan = {unipool_deadline(UNIPOOL_QUIET), UNIPOOL_IF_QUIET,
                             .only_orphans = true};
  if (unipool_reclaim_fence(pool, plan)) return false;
  unipool_reclaim_to_driver(pool, UINT64_MAX, plan.deadline);
  return true;
}

/* Returns false if the device was busy. */
static bool do_chores(unipool_pool_state *pool, bool is_short) {
  if (unipool_hand_back_may_be_hidden(pool)) unipool_lanes_empty_all_bins(&pool->lanes);
  if (is_short || pool->hand_back.owed || unipool_hand_back_due(pool, 0)) {
    if (!unipool_hand_back_within(pool, UNIPOOL_QUIET)) return false;
    pool->hand_back.owed = false;
  }
  return !pool->heap.idle[UNIPOOL_FOR_NOBODY] || return_orphans(pool);
}

/* Chores set no fence while the program allocates, which then finds the memory by itself. The
 * driver cannot, so a short headroom is the exception. */
static void tick(unipool_pool_state *pool, watch *state) {
  if (unipool_trace_is_on()) unipool_stats_sample(pool);
  unipool_reclaim_finished(pool, false);
  unipool_idle_release_look(pool, &state->idle);
  /* Another process can fill the card at any time. */
  if (unipool_headroom_is_at_stake(pool)) unipool_headroom_measure(pool);
  bool is_short = unipool_hand_back_hangs_on_headroom(pool);
  unipool_stats stats = unipool_stats_gather(pool);
  note_activity(state, &stats);
  uint64_t now = unipool_now();
  uint64_t quiet_for = now - state->quiet_since;
  bool disturbs = quiet_for < UNIPOOL_TICK / 2 && !is_short;
  if (disturbs || now < state->next_try || do_chores(pool, is_short)) return;
  state->next_try = now + unipool_min(quiet_for / 4, UNIPOOL_LONGEST_RETRY);
}

static void *run(void *unused) {
  static watch watches[UNIPOOL_MAX_DEVICES + 1];
  while (unipool_background_begin()) {
    for (int number = UNIPOOL_HOST; number < unipool_cuda.devices;
         number = unipool_next_number(number)) {
      unipool_pool_state *pool = unipool_pool_numbered(number);
      unipool_scope scope;
      if (!pool || !unipool_background_enter(pool, &scope)) continue;
      tick(pool, &watches[unipool_next_number(number)]);
      unipool_scope_leave(&scope);
    }
    unipool_trace_flush();
    unipool_background_end();
    unipool_sleep(unipool_trace_is_on() ? UNIPOOL_TRACING_TICK : UNIPOOL_TICK);
  }
  return unused;
}

unipool_status unipool_monitor_start(void) {
  if (UNIPOOL_PEEK(running) || atomic_exchange(&running, true)) return UNIPOOL_OK;
  if (unipool_background_start("unipool-monitor", run, NULL)) return UNIPOOL_OK;
  running = false;
  return unipool_fail(UNIPOOL_OUT_OF_HOST_MEMORY, "cannot start the background thread");
}
