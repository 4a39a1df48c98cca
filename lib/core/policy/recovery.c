#include "lib/core/policy/recovery.h"

#include "lib/core/base/clock.h"
#include "lib/core/base/sockets.h"
#include "lib/core/policy/callbacks.h"
#include "lib/core/policy/neighbours.h"
#include "lib/core/policy/reclaim.h"

typedef struct shortage {
  unipool_pool_state *pool;
  size_t size;
  uint64_t deadline;
  bool device_answered;
  bool program_gave; /* in this round */
  unipool_plea plea;
} shortage;

static void (*_Atomic adapters_reclaimer)(void);

void unipool_adapter_on_shortage(void (*reclaim)(void)) { adapters_reclaimer = reclaim; }

static void trim_default_pool(unipool_pool_state *pool) {
  unipool_lock(&pool->supply.lock, UNIPOOL_RANK_SUPPLY);
  unipool_backing_trim_beside(&pool->backing);
  unipool_unlock(&pool->supply.lock, UNIPOOL_RANK_SUPPLY);
}

/* Each reclaimer says whether it may have freed anything. */

static bool fence_idle_memory(shortage *now) {
  now->device_answered =
      !unipool_reclaim_fence(now->pool, (unipool_fence_plan){now->deadline, UNIPOOL_INSIST, false});
  if (now->device_answered) {
    trim_default_pool(now->pool);
    return true;
  }
  /* What only this stream or a quicker one was using is there all the same. */
  unipool_reclaim_finished(now->pool, true);
  unipool_lanes_empty_all_bins(&now->pool->lanes);
  return true;
}

/* It may wait for the device with no time limit, so not for one that is stuck. */
static bool ask_adapters(shortage *now) {
  void (*reclaim)(void) = adapters_reclaimer;
  if (!reclaim || !now->device_answered) return false;
  reclaim();
  return true;
}

static bool trim_driver_pool(shortage *now) {
  unipool_reclaim_to_driver(now->pool, 0, UINT64_MAX);
  return true;
}

/* Our own idle memory goes first, and with it what a failed try has left reserved. */
static bool ask_neighbours(shortage *now) {
  if (now->plea.over || !unipool_neighbours_could_help(now->pool, now->size)) return false;
  trim_driver_pool(now);
  return unipool_neighbours_ask(now->pool, now->size, &now->plea);
}

/* A hopeless last try would map the rest of the card only to give it up again. */
static bool ask_neighbours_if_hopeless(shortage *now) {
  const unipool_backing *backing = &now->pool->backing;
  unipool_totals totals = unipool_backing_totals(backing);
  uint64_t idle = unipool_pool_idle(now->pool) + totals.reserved - totals.used;
  return now->size > idle + unipool_backing_room(backing) && ask_neighbours(now);
}

/* What they free is taken in the next round, in which the neighbours' memory may be enough. */
static bool ask_program(shortage *now) {
  const unipool_counters *counters = &now->pool->counters;
  uint64_t before = unipool_counters_live(counters, UNIPOOL_ALL_OWNERS);
  if (!unipool_callbacks_run(now->pool, now->size)) return false;
  now->program_gave = unipool_counters_live(counters, UNIPOOL_ALL_OWNERS) < before;
  if (now->program_gave) now->plea = (unipool_plea){0};
  return true;
}

static const struct {
  bool (*reclaim)(shortage *);
  unipool_effort then;
  bool on_the_host_too;
} reclaimers[] = {
    {fence_idle_memory, UNIPOOL_IF_ROOM, true},
    {ask_adapters, UNIPOOL_IF_ROOM},
    {ask_neighbours_if_hopeless, UNIPOOL_IF_ROOM},
    {trim_driver_pool, UNIPOOL_LAST_TRY, true},
    {ask_neighbours, UNIPOOL_LAST_TRY},
    {ask_program, UNIPOOL_IF_ROOM},
};

/* A last try maps all that it can, and keeps it if it fails. Two at once could each get half of the
 * card and both fail, so processes take turns, and one that fails leaves the next the whole. */
static unipool_status try_again(shortage *now, unipool_effort effort, unipool_retry *retry,
                                void *argument) {
  unipool_pool_state *pool = now->pool;
  if (effort != UNIPOOL_LAST_TRY || pool->backing.on_the_host ||
      !unipool_neighbours_could_help(pool, now->size)) {
    return retry(pool, effort, argument);
  }
  int turn = unipool_neighbours_await_turn(pool, &now->plea);
  unipool_status status = retry(pool, effort, argument);
  if (status == UNIPOOL_OUT_OF_MEMORY) trim_driver_pool(now);
  unipool_socket_close(turn);
  return status;
}

/* A free may have handed its memory straight back, and then only the live bytes show it. */
static bool more_was_freed(unipool_pool_state *pool, uint64_t live_before) {
  return unipool_counters_live(&pool->counters, UNIPOOL_ALL_OWNERS) < live_before ||
         unipool_pool_idle(pool) > pool->heap.idle[UNIPOOL_FOR_ANYONE] ||
         pool->order.pending.bytes || pool->order.captures.deaths;
}

unipool_status unipool_recover(unipool_pool_state *pool, size_t size, unipool_retry *retry,
                               void *argument) {
  pool->shortages.retries++;
  shortage now = {.pool = pool, .size = size, .deadline = unipool_deadline(UINT64_MAX)};
  for (int round = 0; round < UNIPOOL_RECOVERY_ROUNDS; round++) {
    uint64_t live = unipool_counters_live(&pool->counters, UNIPOOL_ALL_OWNERS);
    for (size_t index = 0; index < sizeof reclaimers / sizeof *reclaimers; index++) {
      bool applies = !pool->backing.on_the_host || reclaimers[index].on_the_host_too;
      if (!applies || !reclaimers[index].reclaim(&now)) continue;
      unipool_status status = try_again(&now, reclaimers[index].then, retry, argument);
      if (status != UNIPOOL_OUT_OF_MEMORY) return status;
    }
    /* Another process that was short may have got in between a neighbour's gift and our try. */
    bool outrun = now.plea.helped && !now.plea.over;
    if (!now.device_answered || !(outrun || now.program_gave || more_was_freed(pool, live))) break;
    now.program_gave = false;
  }
  trim_driver_pool(&now);
  return UNIPOOL_OUT_OF_MEMORY;
}

/* The driver trims what another of its users has freed only once that user has synchronized, or
 * once the memory has passed through our stream. Each chunk may strand a granule at either end. */
static void settle_outsiders(unipool_pool_state *pool) {
  unipool_lock(&pool->supply.lock, UNIPOOL_RANK_SUPPLY);
  unipool_totals totals = unipool_backing_totals(&pool->backing);
  uint64_t unsettled =
      unipool_excess(totals.reserved - totals.used, 2 * UNIPOOL_GRANULE * pool->heap.chunk_count);
  if (unsettled >= UNIPOOL_GRANULE) {
    unipool_backing_reserve(&pool->backing, unsettled);
    unipool_backing_trim(&pool->backing, 0);
  }
  unipool_unlock(&pool->supply.lock, UNIPOOL_RANK_SUPPLY);
}

static bool outsiders_have_freed(const unipool_pool_state *pool) {
  unipool_totals totals = unipool_backing_totals(&pool->backing);
  return totals.reserved - totals.used >= (2 * pool->heap.chunk_count + 1) * UNIPOOL_GRANULE;
}

unipool_status unipool_recovery_trim(unipool_pool_state *pool) {
  unipool_fence_plan plan = {unipool_deadline(UINT64_MAX), UNIPOOL_INSIST, false};
  unipool_reclaim_finished(pool, true);
  /* Natively, freeing pinned memory waits for kernels that nobody has recorded. */
  bool fences = unipool_reclaim_needs_fence(pool) ||
                (pool->backing.on_the_host && pool->heap.idle[UNIPOOL_FOR_ANYONE]);
  CUresult result = fences ? unipool_reclaim_fence(pool, plan) : CUDA_SUCCESS;
  bool keeps = result && pool->backing.on_the_host;
  unipool_status status = keeps ? UNIPOOL_OK : unipool_reclaim_to_driver(pool, 0, UINT64_MAX);
  if (!result && !status && outsiders_have_freed(pool) &&
      !(result = unipool_reclaim_fence(pool, plan))) {
    trim_default_pool(pool);
    settle_outsiders(pool);
  }
  return result && result != CUDA_ERROR_NOT_READY
             ? unipool_driver_status(result, "waiting for the device")
             : status;
}
