#include "lib/core/api/start.h"

#include "lib/core/cuda/marker.h"
#include "lib/core/policy/features.h"
#include "lib/core/policy/monitor.h"
#include "lib/core/policy/peers.h"
#include "lib/core/policy/pool.h"
#include "lib/core/sources/choice.h"
#include "lib/core/support/message.h"
#include "lib/core/support/options.h"

pthread_mutex_t unipool_start_lock = PTHREAD_MUTEX_INITIALIZER;

/* A start that fails keeps its state here, so that the next try does not make a second pool. */
static unipool_pool_state *starting[UNIPOOL_MAX_DEVICES];

unipool_status unipool_start_trace(void) {
  return unipool_features.profiler.apply_options ? unipool_features.profiler.apply_options()
                                                 : UNIPOOL_OK;
}

unipool_status unipool_adapter_load_options(void) {
  UNIPOOL_TRY(unipool_options_load());
  return unipool_start_trace();
}

unipool_status unipool_apply_options(unipool_pool_state *pool) {
  if (pool->memory.on_the_host) return unipool_features.pinned.apply_options(pool);
  UNIPOOL_TRY(unipool_settings_apply(pool));
  if (unipool_features.neighbours.apply_options) unipool_features.neighbours.apply_options(pool);
  return unipool_monitor_start();
}

static bool make_room(const unipool_pool_state *pool, int ordinal,
                      unipool_neighbour_request *request) {
  return unipool_features.neighbours.make_room &&
         unipool_features.neighbours.make_room(pool, ordinal, request);
}

static unipool_status start_device(unipool_device **device, int ordinal,
                                   unipool_neighbour_request *request) {
  unipool_status status = unipool_device_start(device, ordinal);
  bool again = status == UNIPOOL_OUT_OF_MEMORY && make_room(NULL, ordinal, request);
  return again ? unipool_device_start(device, ordinal) : status;
}

static unipool_status start(int ordinal) {
  unipool_device *device;
  UNIPOOL_TRY(unipool_adapter_load_options());
  unipool_neighbour_request request = {0};
  UNIPOOL_TRY(start_device(&device, ordinal, &request));
  if (!starting[ordinal]) starting[ordinal] = unipool_pool_new(device, ordinal);
  unipool_pool_state *pool = starting[ordinal];
  if (!pool) return unipool_fail_host_memory();

  unipool_scope scope;
  UNIPOOL_TRY(unipool_pool_enter(pool, &scope));
  unipool_status status = unipool_memory_open(&pool->memory, device);
  if (!status) status = unipool_apply_options(pool);
  if (!status) {
    make_room(pool, ordinal, &request);
    unipool_memory_test_confinement(&pool->memory);
    unipool_marker_test(device);
  }
  if (!status) status = unipool_settings_reserve(pool);
  unipool_scope_leave(&scope);
  UNIPOOL_TRY(status);
  unipool_pools[ordinal] = pool;
  unipool_peers_note_start();
  return UNIPOOL_OK;
}

unipool_status unipool_start(unipool_pool_state **pool, int ordinal) {
  unipool_device *device;
  *pool = unipool_pool_started(ordinal);
  if (*pool) return unipool_device_start(&device, ordinal);
  UNIPOOL_TRY(unipool_device_check(ordinal));
  unipool_lock(&unipool_start_lock, UNIPOOL_RANK_POOL_START);
  unipool_status status = unipool_pools[ordinal] ? UNIPOOL_OK : start(ordinal);
  unipool_unlock(&unipool_start_lock, UNIPOOL_RANK_POOL_START);
  *pool = unipool_pools[ordinal];
  return status;
}

unipool_status unipool_start_numbered(unipool_pool_state **pool, int number) {
  return number == UNIPOOL_HOST && unipool_features.pinned.start
             ? unipool_features.pinned.start(pool)
             : unipool_start(pool, number);
}

unipool_status unipool_start_and_enter(unipool_pool_state **pool, int ordinal,
                                       unipool_scope *scope) {
  UNIPOOL_TRY(unipool_start_numbered(pool, ordinal));
  return unipool_pool_enter(*pool, scope);
}

unipool_status unipool_adapter_start(int ordinal) {
  unipool_pool_state *pool;
  return unipool_start(&pool, ordinal);
}

bool unipool_adapter_has_started(int ordinal) { return unipool_pool_started(ordinal) != NULL; }

unipool_status unipool_get_pool(unipool_pool *handle, int ordinal) {
  if (!handle) return unipool_fail(UNIPOOL_INVALID_ARGUMENT, "the place for the pool is NULL");
  *handle = NULL;
  unipool_pool_state *pool;
  UNIPOOL_TRY(unipool_start(&pool, ordinal));
  unipool_peers_open_all();
  *handle = pool->memory.pool ? pool->memory.pool : pool->memory.default_pool;
  if (*handle) return UNIPOOL_OK;
  return unipool_fail(UNIPOOL_UNSUPPORTED, "device %d is served without a memory pool", ordinal);
}

unipool_status unipool_adapter_open_to_peer(int ordinal, int peer) {
  unipool_pool_state *pool;
  UNIPOOL_TRY(unipool_start(&pool, ordinal));
  return unipool_peers_open(pool, peer);
}
