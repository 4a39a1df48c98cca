/* A lane is what a device keeps for one stream: its cached blocks and its share of the counters. */
#ifndef UNIPOOL_CORE_LANE_H_
#define UNIPOOL_CORE_LANE_H_

#include <sched.h>

#include "lib/core/blocks.h"

enum {
  UNIPOOL_MAX_OWNERS = 16,
  UNIPOOL_ALL_OWNERS = UNIPOOL_MAX_OWNERS, /* the index of the gauge for their sum */
  UNIPOOL_GAUGES,
  UNIPOOL_LARGE_BIN = 192,
  UNIPOOL_BINS,
  UNIPOOL_LANES = 256, /* PyTorch alone has up to 129 streams on a device */
  UNIPOOL_HINT_BITS = 12
};

/* See "Counters" in docs/design.md. */
typedef struct unipool_tally {
  _Atomic uint64_t live;
  _Atomic uint64_t ceiling;
} unipool_tally;

/* Fields change under `locked`. The atomic ones are also read without it. */
typedef struct unipool_lane {
  _Alignas(128) atomic_bool locked;
  bool kept;    /* its stream can be used at any time */
  bool caches;  /* a change of stream behind its handle can be detected */
  bool covered; /* `last_free` comes after the free of every cached block */
  bool active;  /* allocated from since the last sweep */
  uint8_t stream_device;
  uintptr_t key;
  uint64_t id;
  uint64_t epoch;     /* changes whenever the lane passes to another stream */
  uint64_t allowance; /* its part of the cache's bound */
  _Atomic uint64_t cached;
  _Atomic uint64_t hits;
  _Atomic uint64_t misses;
  unipool_stream stream;
  CUevent last_free;
  uint64_t refused; /* weight of the frees that found no room since the last sweep */
  unipool_tally tallies[UNIPOOL_GAUGES];
  bool wanted[UNIPOOL_BINS]; /* asked for since the last sweep */
  unipool_block *bins[UNIPOOL_BINS];
} unipool_lane;

/* For a field with one writer at a time, where an atomic addition would only cost time. */
#define UNIPOOL_BUMP(field, amount) UNIPOOL_POKE(field, UNIPOOL_PEEK(field) + (amount))

/* A spin lock: it is held for a few instructions, and a mutex costs twice the atomic operations. */
static inline void unipool_lane_lock(unipool_lane *lane) {
  while (atomic_exchange_explicit(&lane->locked, true, memory_order_acquire)) sched_yield();
}

static inline void unipool_lane_unlock(unipool_lane *lane) {
  atomic_store_explicit(&lane->locked, false, memory_order_release);
}

#endif /* UNIPOOL_CORE_LANE_H_ */
