#include "lib/core/api/start.h"

#include "lib/core/base/message.h"
#include "lib/core/base/options.h"
#include "lib/core/base/trace.h"
#include "lib/core/cuda/marker.h"
#include "lib/core/memory/choice.h"
#include "lib/core/policy/host.h"
#include "lib/core/policy/monitor.h"
#include "lib/core/policy/neighbours.h"
#include "lib/core/policy/neighbours_listener.h"
#include "lib/core/policy/peers.h"
#include "lib/core/policy/settings.h"

/* The room that a newcomer wants on a small card, where UNIPOOL_ROOM_TO_START would be much of it.
 */
enum { NEWCOMERS_PART = 16 };

static pthread_mutex_t start_lock = PTHREAD_MUTEX_INITIALIZER;

/* A start that fails keeps its state here, so that the next try does not make a second pool. */
static unipool_pool_state *starting[UNIPOOL_MAX_DEVICES];

unipool_status unipool_adapter_load_options(void) {
  UNIPOOL_TRY(unipool_options_load());
  return unipool_trace_follow_option();
}

unipool_status unipool_apply_options(unipool_pool_state *pool) {
  if (pool->backing.on_the_host) return unipool_host_apply_options(pool);
  UNIPOOL_TRY(unipool_settings_apply(pool));
  unipool_listener_start(pool);
  return unipool_monitor_start();
}

static unipool_status start_device(unipool_device **device, int ordinal, unipool_plea *plea) {
  unipool_status status = unipool_device_start(device, ordinal);
  bool again = status == UNIPOOL_OUT_OF_MEMORY && unipool_neighbours_ask_for_context(ordinal, plea);
  return again ? unipool_device_start(device, ordinal) : status;
}

/* The libraries that a program starts next take plain memory, and cannot ask for it. */
static void make_room(const unipool_pool_state *pool, unipool_plea *plea) {
  uint64_t total = pool->device->total;
  uint64_t reserve = unipool_option_bytes(UNIPOOL_OPTION_RESERVE, total);
  uint64_t size = unipool_max(reserve, unipool_min(UNIPOOL_ROOM_TO_START, total / NEWCOMERS_PART));
  if (unipool_neighbours_could_help(pool, reserve)) unipool_neighbours_ask(pool, size, plea);
}

static unipool_status start(int ordinal) {
  unipool_device *device;
  UNIPOOL_TRY(unipool_adapter_load_options());
  unipool_plea plea = {0};
  UNIPOOL_TRY(start_device(&device, ordinal, &plea));
  if (!starting[ordinal]) starting[ordinal] = unipool_pool_new(device, ordinal);
  unipool_pool_state *pool = starting[ordinal];
  if (!pool) return unipool_fail_host_memory();

  unipool_scope scope;
  UNIPOOL_TRY(unipool_pool_enter(pool, &scope));
  unipool_status status = unipool_backing_open(&pool->backing, device);
  if (!status) status = unipool_apply_options(pool);
  if (!status) {
    make_room(pool, &plea);
    unipool_backing_test_confinement(&pool->backing);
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
  unipool_lock(&start_lock, UNIPOOL_RANK_POOL_START);
  unipool_status status = unipool_pools[ordinal] ? UNIPOOL_OK : start(ordinal);
  unipool_unlock(&start_lock, UNIPOOL_RANK_POOL_START);
  *pool = unipool_pools[ordinal];
  return status;
}

/* It creates a context only in a process that has none. */
static unipool_status start_nearest_device(unipool_device **device, int otherwise) {
  UNIPOOL_TRY(unipool_driver_start());
  CUcontext current = NULL;
  uint64_t in_use = unipool_devices_in_use();
  int ordinal = in_use ? __builtin_ctzll(in_use) : otherwise;
  if (!unipool_cuda.context_current(&current) && current) unipool_cuda.context_device(&ordinal);
  return unipool_device_start(device, ordinal);
}

static unipool_status start_host(unipool_device *device) {
  static unipool_pool_state *pool;
  if (!pool && !(pool = unipool_pool_new(device, UNIPOOL_HOST))) return unipool_fail_host_memory();
  unipool_scope scope;
  UNIPOOL_TRY(unipool_pool_enter(pool, &scope));
  unipool_status status = unipool_host_open(pool);
  unipool_marker_test(device);
  unipool_scope_leave(&scope);
  if (!status) status = unipool_monitor_start();
  if (!status) unipool_host_pool = pool;
  return status;
}

unipool_status unipool_start_host(unipool_pool_state **pool, int otherwise) {
  unipool_device *device;
  if (!unipool_host_pool) UNIPOOL_TRY(unipool_adapter_load_options());
  UNIPOOL_TRY(start_nearest_device(&device, otherwise));
  if (!unipool_host_pool) {
    unipool_lock(&start_lock, UNIPOOL_RANK_POOL_START);
    unipool_status status = unipool_host_pool ? UNIPOOL_OK : start_host(device);
    unipool_unlock(&start_lock, UNIPOOL_RANK_POOL_START);
    UNIPOOL_TRY(status);
  }
  *pool = unipool_host_pool;
  return UNIPOOL_OK;
}

unipool_status unipool_start_numbered(unipool_pool_state **pool, int number) {
  return number == UNIPOOL_HOST ? unipool_start_host(pool, 0) : unipool_start(pool, number);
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

unipool_status unipool_get_pool(unipool_pool *handle, int ordinal) {
  if (!handle) return unipool_fail(UNIPOOL_INVALID_ARGUMENT, "the place for the pool is NULL");
  *handle = NULL;
  unipool_pool_state *pool;
  UNIPOOL_TRY(unipool_start(&pool, ordinal));
  unipool_peers_open_all();
  *handle = pool->backing.pool;
  if (*handle) return UNIPOOL_OK;
  return unipool_fail(UNIPOOL_UNSUPPORTED, "device %d is served without a memory pool", ordinal);
}

unipool_status unipool_adapter_open_to_peer(int ordinal, int peer) {
  unipool_pool_state *pool;
  UNIPOOL_TRY(unipool_start(&pool, ordinal));
  return unipool_peers_open(pool, peer);
}
