#include "lib/core/policy/pool.h"

#include <stdlib.h>
#include <string.h>

#include "lib/core/base/clock.h"

_Atomic(unipool_pool_state *) unipool_pools[UNIPOOL_MAX_DEVICES];
_Atomic(unipool_pool_state *) unipool_host_pool;

unipool_pool_state *unipool_pool_new(unipool_device *device, int number) {
  unipool_pool_state *pool = aligned_alloc(_Alignof(unipool_pool_state), sizeof *pool);
  if (!pool) return NULL;
  memset(pool, 0, sizeof *pool);
  pool->device = device;
  pool->counters.lanes = &pool->lanes;
  pool->order.devices = unipool_device_bit(device->ordinal);
  pool->supply.card_free = device->total;
  pool->patience.for_same_stream.spent_until = pool->patience.for_other_lanes.spent_until =
      pool->hand_back.for_bound.spent_until = pool->hand_back.for_finishing.spent_until =
          INT64_MIN / 2;
  pthread_mutex_init(&pool->supply.lock, NULL);
  unipool_heap_init(&pool->heap, number);
  unipool_lanes_init(&pool->lanes, &pool->heap);
  unipool_captures_init(&pool->order.captures, &pool->heap);
  return pool;
}

unipool_status unipool_pool_enter(const unipool_pool_state *pool, unipool_scope *scope) {
  return unipool_device_enter(pool->device->ordinal, scope);
}

uint64_t unipool_allowance_left(const unipool_allowance *allowance, uint64_t most) {
  int64_t earned =
      ((int64_t)unipool_now() - UNIPOOL_PEEK(allowance->spent_until)) / UNIPOOL_WAITING_PART;
  return earned > 0 ? unipool_min((uint64_t)earned, most) : 0;
}

void unipool_allowance_spend(unipool_allowance *allowance, uint64_t most, uint64_t spent) {
  int64_t full = (int64_t)unipool_now() - (int64_t)most * UNIPOOL_WAITING_PART;
  int64_t until = UNIPOOL_PEEK(allowance->spent_until);
  UNIPOOL_POKE(allowance->spent_until,
               (until > full ? until : full) + (int64_t)spent * UNIPOOL_WAITING_PART);
}
