/* All that the core keeps for one pool: each module's own state, side by side. */
#ifndef UNIPOOL_CORE_POLICY_POOL_H_
#define UNIPOOL_CORE_POLICY_POOL_H_

#include "lib/core/heap/counters.h"
#include "lib/core/order/order.h"
#include "lib/core/sources/confinement.h"

/* The options, in this pool's terms. */
typedef struct unipool_settings {
  _Atomic uint64_t limit;
  _Atomic uint64_t threshold;
  _Atomic uint64_t cache_limit;
  atomic_bool watched; /* poison or a trace is on, so no call takes the fast path */
} unipool_settings;

/* The state of growth.c and release.c. */
typedef struct unipool_slow_path_state {
  pthread_mutex_t lock;
  atomic_int waiting; /* threads that wait for the GPU in order to release memory */
  uint64_t next_poll;
  uint64_t reserved;          /* under a limit, after the pool last grew */
  _Atomic uint64_t most_used; /* by us, since the monitor last looked */
} unipool_slow_path_state;

/* Out-of-memory statistics. */
typedef struct unipool_oom_counts {
  _Atomic uint64_t retries;
  _Atomic uint64_t failures;
  _Atomic uint64_t spills;
} unipool_oom_counts;

typedef struct unipool_pool_state {
  unipool_device *device;
  unipool_settings settings;
  unipool_counters counters;
  unipool_order order;
  _Alignas(128) unipool_heap heap;
  unipool_memory memory;
  unipool_slow_path_state slow_path;
  unipool_oom_counts oom;
  unipool_stream_caches caches;
} unipool_pool_state;

static inline void unipool_slow_path_lock(unipool_pool_state *pool) {
  unipool_lock(&pool->slow_path.lock, UNIPOOL_RANK_SLOW_PATH);
}

static inline bool unipool_slow_path_try_lock(unipool_pool_state *pool) {
  return unipool_try_lock(&pool->slow_path.lock, UNIPOOL_RANK_SLOW_PATH);
}

static inline void unipool_slow_path_unlock(unipool_pool_state *pool) {
  unipool_unlock(&pool->slow_path.lock, UNIPOOL_RANK_SLOW_PATH);
}

extern _Atomic(unipool_pool_state *) unipool_pools[UNIPOOL_MAX_DEVICES];

/* NULL unless the device's pool is in use. */
static inline unipool_pool_state *unipool_pool_started(int ordinal) {
  if ((unsigned)ordinal >= UNIPOOL_MAX_DEVICES) return NULL;
  return atomic_load_explicit(&unipool_pools[ordinal], memory_order_acquire);
}

/* NULL until it is in use. Its `device` is the one whose context and stream carry its calls. */
extern _Atomic(unipool_pool_state *) unipool_host_pool;

/* The pool of a device or of UNIPOOL_HOST, or NULL. */
static inline unipool_pool_state *unipool_pool_numbered(int number) {
  return number == UNIPOOL_HOST ? unipool_host_pool : unipool_pool_started(number);
}

/* For a walk over all pools, which starts at UNIPOOL_HOST and ends at UNIPOOL_MAX_DEVICES. */
static inline int unipool_next_number(int number) { return number < 0 ? 0 : number + 1; }

/* NULL if the host is out of memory. A pool is never torn down. */
unipool_pool_state *unipool_pool_new(unipool_device *device, int number);

/* Enters the scope that the rest of this layer needs, unless it says otherwise. */
unipool_status unipool_pool_enter(const unipool_pool_state *pool, unipool_scope *scope);

/* Bytes on all free lists but the graphs'. */
static inline uint64_t unipool_pool_in_free_lists(const unipool_pool_state *pool) {
  const _Atomic uint64_t *idle = pool->heap.idle;
  return UNIPOOL_PEEK(idle[UNIPOOL_FOR_ANYONE]) + UNIPOOL_PEEK(idle[UNIPOOL_FOR_A_STREAM]) +
         UNIPOOL_PEEK(idle[UNIPOOL_FOR_NOBODY]);
}

static inline uint64_t unipool_pool_idle(const unipool_pool_state *pool) {
  return unipool_pool_in_free_lists(pool) + unipool_caches_totals(&pool->caches).binned;
}

/* The devices whose work may use the pool's memory, which a marker must cover. */
static inline uint64_t unipool_pool_devices(const unipool_pool_state *pool) {
  return pool->order.devices | (pool->memory.on_the_host ? unipool_devices_in_use() : 0);
}

/* Unpinning waits for the GPU, so rising sizes would each leave a segment behind. Unless a limit
 * bounds that, a block that is not small takes a whole segment of a power of two, as natively. */
static inline bool unipool_host_rounds(const unipool_pool_state *pool) {
  return pool->memory.on_the_host && !UNIPOOL_PEEK(pool->settings.limit);
}

/* Synchronizing the primary context releases all confined memory. So nothing is confined if another
 * device or context may use it. No synchronization releases mapped pages. */
static inline bool unipool_pool_confines(const unipool_pool_state *pool) {
  if (unipool_memory_is_mapped(&pool->memory)) return true;
  return pool->memory.confines &&
         pool->order.devices == unipool_device_bit(pool->device->ordinal) &&
         unipool_device_has_one_context(pool->device);
}

static inline bool unipool_pool_may_reuse(const unipool_pool_state *pool,
                                          const unipool_lookup *lookup) {
  return pool->settings.cache_limit && !lookup->source;
}

/* Turns the options into the settings. */
unipool_status unipool_settings_apply(unipool_pool_state *pool);

/* Makes the driver's pool hold what the `reserve` option says. */
unipool_status unipool_settings_reserve(unipool_pool_state *pool);

/* The private stream whose memory a request may have. Small blocks get none: their segments serve
 * every stream cache, and a program may wait for a large block's readers only before its next large
 * one. */
static inline unipool_confined *unipool_confined_for(unipool_memory *memory,
                                                     const unipool_lookup *lookup) {
  return unipool_lookup_is_on_a_stream(lookup) && lookup->size > UNIPOOL_LARGEST_SMALL
             ? unipool_confined_find(memory, lookup->home, lookup->epoch)
             : NULL;
}

#endif /* UNIPOOL_CORE_POLICY_POOL_H_ */
