#include "lib/core/policy/headroom.h"

#include "lib/core/memory/vacancy.h"

/* The driver lends only whole granules of its pool. */
static uint64_t lendable(unipool_pool_state *pool) {
  unipool_totals totals = unipool_backing_totals(&pool->backing);
  uint64_t idle = totals.reserved - totals.used;
  return idle ? unipool_excess(idle, unipool_heap_stranded(&pool->heap)) : 0;
}

static uint64_t spare_on_card(unipool_pool_state *pool) {
  if (pool->backing.managed) return UINT64_MAX; /* the driver evicts it */
  uint64_t wanted = pool->settings.small_cache_limit;
  uint64_t room = unipool_backing_room(&pool->backing);
  return unipool_excess(room > wanted ? room : room + lendable(pool), wanted);
}

/* What another thread spends meanwhile may not be in the driver's answer, so it is spent again. */
void unipool_headroom_measure(unipool_pool_state *pool) {
  uint64_t spent = pool->headroom.spent;
  /* The threshold cannot release what the cache keeps from the driver. */
  uint64_t spare = unipool_excess(pool->settings.most_held, pool->backing.on_card);
  if (spare) spare = unipool_min(spare, spare_on_card(pool));
  pool->headroom.lasts_until = spent + unipool_min(spare, pool->backing.total);
}

void unipool_headroom_spend(unipool_pool_state *pool, uint64_t bytes) {
  pool->headroom.spent += unipool_min(bytes, pool->backing.total);
}
