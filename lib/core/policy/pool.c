#include "lib/core/policy/pool.h"

#include <stdlib.h>
#include <string.h>

_Atomic(unipool_pool_state *) unipool_pools[UNIPOOL_MAX_DEVICES];
_Atomic(unipool_pool_state *) unipool_host_pool;

unipool_pool_state *unipool_pool_new(unipool_device *device, int number) {
  unipool_pool_state *pool = aligned_alloc(_Alignof(unipool_pool_state), sizeof *pool);
  if (!pool) return NULL;
  memset(pool, 0, sizeof *pool);
  pool->device = device;
  pool->counters.lanes = &pool->lanes;
  pool->order.devices = unipool_device_bit(device->ordinal);
  pthread_mutex_init(&pool->supply.lock, NULL);
  unipool_heap_init(&pool->heap, number);
  unipool_lanes_init(&pool->lanes, &pool->heap);
  unipool_captures_init(&pool->order.captures, &pool->heap);
  return pool;
}

unipool_status unipool_pool_enter(const unipool_pool_state *pool, unipool_scope *scope) {
  return unipool_device_enter(pool->device->ordinal, scope);
}
