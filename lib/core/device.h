/* Per-device state, set up on first use and never torn down. */
#ifndef UNIPOOL_CORE_DEVICE_H_
#define UNIPOOL_CORE_DEVICE_H_

#include <pthread.h>

#include "lib/core/driver.h"
#include "lib/core/lane.h"

#define UNIPOOL_MIB (UINT64_C(1) << 20)
/* The driver reserves and releases in these steps. */
#define UNIPOOL_GRANULE (32 * UNIPOOL_MIB)

enum { UNIPOOL_SIZE_BITS = 10 };

typedef struct unipool_device {
  /* Read by every call, and seldom written. */
  int ordinal;
  unipool_kind kind;
  bool managed;
  uint64_t total;
  CUcontext context;
  _Atomic uint64_t context_id;
  CUmemoryPool pool;
  _Atomic(CUstream) drain; /* carries frees that wait for other streams */
  _Atomic(CUstream) ready; /* carries nothing that waits */
  _Atomic uint64_t limit;
  _Atomic uint64_t threshold;
  _Atomic uint64_t cache_limit;
  atomic_bool watched_frees; /* poison, idle release or a trace must see every free */
  atomic_int announced;      /* captures that an adapter has announced */
  _Atomic uint64_t owner_limits[UNIPOOL_MAX_OWNERS];
  atomic_int lanes_in_use;
  _Atomic uintptr_t lane_keys[UNIPOOL_LANES];
  _Atomic uint8_t lane_hints[1 << UNIPOOL_HINT_BITS];

  _Alignas(128) _Atomic uint64_t peaks[UNIPOOL_GAUGES];
  atomic_bool sharing_peak;

  /* Written on the way to the driver. */
  _Alignas(128) _Atomic uint64_t held; /* in every block taken from the card or the host */
  atomic_int in_transit; /* blocks that the driver counts and `held` does not, or the reverse */
  _Atomic uint64_t held_peak;
  _Atomic uint64_t spilled;
  _Atomic uint64_t granted; /* the sum of the lanes' allowances */
  _Atomic uint64_t pinned;  /* freed, and held for graphs */
  _Atomic uint64_t orphaned;
  _Atomic uint64_t orphan_count;
  _Atomic(unipool_block *) orphans;
  _Atomic uint64_t last_reserved;
  _Atomic uint32_t large_sizes[1 << UNIPOOL_SIZE_BITS]; /* a hash of each, and a count */
  _Atomic uint64_t retries;
  _Atomic uint64_t failures;
  _Atomic uint64_t spills;
  atomic_bool crowded;      /* the pool's last growth left the card almost full */
  atomic_int near_captures; /* fences and pins in flight, which an announcement waits for */
  atomic_int dead_graphs;
  pthread_mutex_t limit_lock;
  pthread_mutex_t binding_lock;
  int next_victim;
  pthread_mutex_t capture_lock;
  struct unipool_capture *captures;

  unipool_lane lanes[UNIPOOL_LANES]; /* lane 0 is the legacy stream's */
} unipool_device;

extern _Atomic(unipool_device *) unipool_devices[UNIPOOL_MAX_DEVICES];

/* NULL unless the device is in use. */
static inline unipool_device *unipool_device_started(int ordinal) {
  if ((unsigned)ordinal >= UNIPOOL_MAX_DEVICES) return NULL;
  return atomic_load_explicit(&unipool_devices[ordinal], memory_order_acquire);
}

static inline uint64_t unipool_device_bit(int ordinal) { return UINT64_C(1) << ordinal; }

/* Starts the driver and checks the ordinal. */
unipool_status unipool_device_check(int ordinal);

unipool_status unipool_device_start(unipool_device **device, int ordinal);

/* Within a scope a context is current, and other threads' captures do not restrict this one. */
typedef struct unipool_scope {
  bool pushed;
  CUstreamCaptureMode capture_mode;
} unipool_scope;

CUresult unipool_scope_enter(unipool_scope *scope, CUcontext context);
void unipool_scope_leave(unipool_scope *scope);

/* Starts the device if need be, and enters a scope in its context. */
unipool_status unipool_device_enter(unipool_device **device, int ordinal, unipool_scope *scope);

#endif /* UNIPOOL_CORE_DEVICE_H_ */
