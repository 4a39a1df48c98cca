#include "lib/core/policy/neighbours_giving.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "lib/core/base/options.h"
#include "lib/core/policy/background.h"
#include "lib/core/policy/release.h"

static uint64_t reserve_of(const unipool_pool_state *pool) {
  return unipool_option_bytes(UNIPOOL_OPTION_RESERVE, pool->device->total);
}

/* After a reset, the driver cannot be asked, and our chunks are all that is known. */
static unipool_totals totals_of(unipool_pool_state *pool) {
  uint64_t ours = pool->backing.on_card + pool->backing.plain;
  unipool_scope scope;
  if (!unipool_background_enter(pool, &scope)) return (unipool_totals){ours, ours};
  unipool_collect(pool, false);
  unipool_totals totals = unipool_backing_totals(&pool->backing);
  unipool_scope_leave(&scope);
  return totals;
}

void unipool_giving_report(unipool_pool_state *pool, unipool_report *report) {
  unipool_totals totals = totals_of(pool);
  uint64_t cached = unipool_pool_idle(pool) + pool->order.pending.bytes;
  memset(report, 0, sizeof *report);
  report->protocol = UNIPOOL_PROTOCOL;
  report->held = totals.reserved;
  report->idle = totals.reserved - unipool_excess(totals.used, cached);
  report->reserve = reserve_of(pool);
  report->limit = pool->settings.limit;
  snprintf(report->program, UNIPOOL_NAME_SIZE, "%s", program_invocation_short_name);
  for (int owner = 0, count = unipool_owner_count(); owner < count; owner++) {
    snprintf(report->owners[owner].name, UNIPOOL_NAME_SIZE, "%s", unipool_owner_name(owner));
    report->owners[owner].live = unipool_counters_live(&pool->counters, owner);
  }
  snprintf(report->owners[UNIPOOL_MAX_OWNERS].name, UNIPOOL_NAME_SIZE, "%.*s",
           UNIPOOL_NAME_SIZE - 1, unipool_outsiders().text);
  report->owners[UNIPOOL_MAX_OWNERS].live = unipool_backing_outside(&pool->backing, totals);
}

/* What adapters hold outside the pool stays, since they would wait for the device to free it. */
static bool give(unipool_pool_state *pool) {
  unipool_release_finished(pool);
  unipool_trim_to(pool, reserve_of(pool));
  return !pool->backing.pool ||
         !(pool->heap.releasable || pool->backing.confining || pool->order.pending.bytes);
}

bool unipool_giving_try(unipool_pool_state *pool) {
  unipool_scope scope;
  if (!unipool_background_enter(pool, &scope)) return true;
  bool done = unipool_backing_totals(&pool->backing).reserved <= reserve_of(pool) || give(pool);
  unipool_scope_leave(&scope);
  return done;
}
