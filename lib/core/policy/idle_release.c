#include "lib/core/policy/idle_release.h"

#include <string.h>

#include "lib/core/base/clock.h"
#include "lib/core/base/options.h"

/* The most of the driver's pool that has been in use over the period. */
static uint64_t note_use(unipool_idle_watch *watch, uint64_t used, uint64_t period) {
  uint64_t *highs = watch->highs;
  uint64_t now = unipool_now();
  uint64_t parts = (now - watch->part_began) / unipool_max(period / UNIPOOL_PERIOD_PARTS, 1);
  if (parts) watch->part_began = now;
  for (parts = unipool_min(parts, 1 + UNIPOOL_PERIOD_PARTS); parts; parts--) {
    memmove(highs + 1, highs, UNIPOOL_PERIOD_PARTS * sizeof *highs);
    highs[0] = 0;
  }
  highs[0] = unipool_max(highs[0], used);
  for (int part = 0; part <= UNIPOOL_PERIOD_PARTS; part++) used = unipool_max(used, highs[part]);
  return used;
}

/* Gives the period, or 0, and what the pool is to keep. The host pool has a bound of its own. */
static uint64_t find_terms(const unipool_pool_state *pool, unipool_totals totals, uint64_t *keep) {
  uint64_t period = unipool_option_value(UNIPOOL_OPTION_IDLE_RELEASE);
  const unipool_backing *backing = &pool->backing;
  *keep = backing->on_the_host ? 0 : unipool_option_bytes(UNIPOOL_OPTION_RESERVE, backing->total);
  if (!backing->on_the_host || period - 1 < UNIPOOL_HOST_IDLE_PERIOD) return period;
  uint64_t allowed = totals.used + backing->total / UNIPOOL_HOST_IDLE_PART;
  if (totals.reserved <= allowed + UNIPOOL_GRANULE) return period;
  *keep = allowed;
  return UNIPOOL_HOST_IDLE_PERIOD;
}

void unipool_idle_release_look(unipool_pool_state *pool, unipool_idle_watch *watch) {
  unipool_totals totals = unipool_backing_totals(&pool->backing);
  uint64_t used = unipool_max(totals.used, atomic_exchange(&pool->supply.most_used, 0) +
                                               unipool_backing_outside(&pool->backing, totals));
  uint64_t keep;
  uint64_t period = find_terms(pool, totals, &keep);
  if (!period || !watch->part_began) {
    *watch = (unipool_idle_watch){{totals.reserved}, period ? unipool_now() : 0};
    return;
  }
  keep = unipool_max(keep, note_use(watch, used, period));
  if (totals.reserved >= keep + UNIPOOL_GRANULE)
    unipool_backing_trim(&pool->backing, unipool_excess(keep, pool->backing.plain));
}
