/* All that the core keeps for one pool: each module's own state, side by side. */
#ifndef UNIPOOL_CORE_POLICY_POOL_H_
#define UNIPOOL_CORE_POLICY_POOL_H_

#include "lib/core/cache/counters.h"
#include "lib/core/memory/backing.h"
#include "lib/core/order/order.h"

/* The options, in this pool's terms: settings.c. */
typedef struct unipool_settings {
  _Atomic uint64_t limit;
  _Atomic uint64_t threshold;
  _Atomic uint64_t most_held; /* the chunks that the threshold allows, whatever the limit */
  _Atomic uint64_t cache_limit;
  _Atomic uint64_t small_cache_limit; /* beside outsiders, and while the headroom is short */
  atomic_bool has_outsider; /* one that nobody named has been seen to hold much of the pool */
  atomic_bool watched;      /* poison or a trace must see every call */
} unipool_settings;

/* growth.c and reclaim.c. */
typedef struct unipool_supply_state {
  pthread_mutex_t lock;
  _Atomic uint64_t given_back;    /* to the driver's pool, and not yet taken again or trimmed */
  _Atomic uint64_t card_free;     /* after the pool last grew */
  _Atomic uint64_t owed_to_small; /* small blocks' chunks that went back for a larger request */
  _Atomic uint64_t repayments;    /* how many of those they have needed again */
} unipool_supply_state;

/* Time that may be spent waiting. It is earned as time passes, up to a bound. */
typedef struct unipool_allowance {
  _Atomic int64_t spent_until;
} unipool_allowance;

/* patience.c. */
typedef struct unipool_patience {
  unipool_allowance for_other_lanes;
  unipool_allowance for_same_stream;
  _Atomic uint64_t allocations_at_last_wait;
  _Atomic uint64_t orphans_at_last_timeout;
  _Atomic uint64_t most_live; /* at any miss since the last trim */
} unipool_patience;

/* headroom.c. It is known to be enough until that much has been spent. */
typedef struct unipool_headroom {
  _Atomic uint64_t spent;
  _Atomic uint64_t lasts_until;
} unipool_headroom;

/* hand_back.c. */
typedef struct unipool_hand_back_state {
  unipool_allowance for_bound;
  unipool_allowance for_finishing;
  atomic_bool owed;
} unipool_hand_back_state;

/* recovery.c. */
typedef struct unipool_shortages {
  _Atomic uint64_t retries;
  _Atomic uint64_t failures;
  _Atomic uint64_t spills;
} unipool_shortages;

typedef struct unipool_pool_state {
  unipool_device *device;
  unipool_settings settings;
  unipool_counters counters;
  unipool_order order;
  _Alignas(128) unipool_heap heap;
  unipool_backing backing;
  unipool_supply_state supply;
  unipool_patience patience;
  unipool_headroom headroom;
  unipool_hand_back_state hand_back;
  unipool_shortages shortages;
  unipool_lanes lanes;
  /* Idle bytes that have earned their rounding: on the fenced shelf, then in each size class. */
  _Atomic uint64_t outgrown[64];
} unipool_pool_state;

extern _Atomic(unipool_pool_state *) unipool_pools[UNIPOOL_MAX_DEVICES];

/* NULL unless the device's pool is in use. */
static inline unipool_pool_state *unipool_pool_started(int ordinal) {
  if ((unsigned)ordinal >= UNIPOOL_MAX_DEVICES) return NULL;
  return atomic_load_explicit(&unipool_pools[ordinal], memory_order_acquire);
}

/* NULL until it is in use. Its `device` is the one whose context and stream carry its calls. */
extern _Atomic(unipool_pool_state *) unipool_host_pool;

/* The same for a number that may be UNIPOOL_HOST. */
static inline unipool_pool_state *unipool_pool_numbered(int number) {
  return number == UNIPOOL_HOST ? unipool_host_pool : unipool_pool_started(number);
}

/* For a walk over all pools, which starts at UNIPOOL_HOST and ends at UNIPOOL_MAX_DEVICES. */
static inline int unipool_next_number(int number) { return number < 0 ? 0 : number + 1; }

/* NULL if the host is out of memory. A pool is never torn down. */
unipool_pool_state *unipool_pool_new(unipool_device *device, int number);

/* Enters the scope that the rest of this layer needs, unless it says otherwise. */
unipool_status unipool_pool_enter(const unipool_pool_state *pool, unipool_scope *scope);

/* Freed or unused bytes in our chunks that no graph or event holds, not counting the bins. */
static inline uint64_t unipool_pool_shelved(const unipool_pool_state *pool) {
  const _Atomic uint64_t *idle = pool->heap.idle;
  return UNIPOOL_PEEK(idle[UNIPOOL_FOR_ANYONE]) + UNIPOOL_PEEK(idle[UNIPOOL_FOR_A_STREAM]) +
         UNIPOOL_PEEK(idle[UNIPOOL_FOR_NOBODY]);
}

static inline uint64_t unipool_pool_idle(const unipool_pool_state *pool) {
  return unipool_pool_shelved(pool) + unipool_lanes_totals(&pool->lanes).binned;
}

uint64_t unipool_allowance_left(const unipool_allowance *allowance, uint64_t most);
void unipool_allowance_spend(unipool_allowance *allowance, uint64_t most, uint64_t spent);

#endif /* UNIPOOL_CORE_POLICY_POOL_H_ */
