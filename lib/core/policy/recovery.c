#include "lib/core/policy/recovery.h"

#include "lib/core/cuda/wait.h"
#include "lib/core/heap/vacancy.h"
#include "lib/core/policy/callbacks.h"
#include "lib/core/policy/release.h"
#include "lib/core/support/clock.h"
#include "lib/core/support/message.h"

typedef struct recovery {
  unipool_pool_state *pool;
  size_t size;
  uint64_t deadline;
  unipool_wait_result waited;
  bool program_freed; /* in this round */
  unipool_neighbour_request request;
} recovery;

static void (*_Atomic adapter_reclaim)(void);

void unipool_adapter_on_shortage(void (*reclaim)(void)) { adapter_reclaim = reclaim; }

/* Whole granules that are idle in the driver's pool, released or not. */
static uint64_t idle_at_the_driver(unipool_pool_state *pool) {
  uint64_t idle = unipool_excess(unipool_memory_idle_in_pools(&pool->memory),
                                 unipool_heap_stranded(&pool->heap));
  return idle / UNIPOOL_GRANULE * UNIPOOL_GRANULE;
}

/* As natively, it waits only if that can free something. `size` is what gaps would have to
 * serve. */
static bool is_worth_a_wait(unipool_pool_state *pool, size_t size) {
  return pool->order.pending.bytes || pool->memory.confining || pool->order.captures.held ||
         pool->heap.idle[UNIPOOL_FOR_A_GRAPH] || unipool_pool_in_free_lists(pool) >= size ||
         unipool_heap_has_empty_segment(&pool->heap) || idle_at_the_driver(pool);
}

static unipool_wait_result wait_and_release(unipool_pool_state *pool, size_t size,
                                            uint64_t deadline) {
  unipool_collect_and_merge(pool);
  if (!is_worth_a_wait(pool, size)) return (unipool_wait_result){0};
  /* Under the lock, so that nothing is still being confined when the wait starts. */
  unipool_slow_path_lock(pool);
  pool->slow_path.waiting++;
  unipool_slow_path_unlock(pool);
  uint64_t devices = unipool_pool_devices(pool);
  unipool_wait_result waited = unipool_wait(devices, deadline);
  unipool_collect(pool, true);
  /* The wait did not cover a device that has joined since. */
  if (devices == unipool_pool_devices(pool))
    unipool_release(pool, waited.passed, UNIPOOL_GRAPH_INPUTS);
  pool->slow_path.waiting--;
  if (waited.result) return waited;
  unipool_slow_path_lock(pool);
  unipool_free_segments(pool, UNIPOOL_PLAIN_TOO);
  unipool_memory_trim_default_pool(&pool->memory);
  unipool_slow_path_unlock(pool);
  return waited;
}

/* Each reclaimer says whether it may have freed anything. */

static bool take_what_has_finished(recovery *now) {
  unipool_release_finished(now->pool);
  return true;
}

static bool wait_for_the_rest(recovery *now) {
  now->waited = wait_and_release(now->pool, now->size, now->deadline);
  return true;
}

/* The adapter may wait for the device without limit, so it is skipped if our own wait failed. */
static bool ask_adapters(recovery *now) {
  void (*reclaim)(void) = adapter_reclaim;
  if (!reclaim || now->waited.result) return false;
  reclaim();
  return true;
}

static bool trim_driver_pool(recovery *now) {
  unipool_trim_to(now->pool, 0);
  return true;
}

static bool ask_neighbours(recovery *now) {
  return unipool_features.neighbours.reclaim &&
         unipool_features.neighbours.reclaim(now->pool, now->size, &now->request);
}

/* What they free is taken in the next round, in which the neighbours' memory may be enough. */
static bool ask_program(recovery *now) {
  const unipool_counters *counters = &now->pool->counters;
  uint64_t before = unipool_counters_live(counters, UNIPOOL_ALL_OWNERS);
  if (!unipool_callbacks_run(now->pool, now->size)) return false;
  now->program_freed = unipool_counters_live(counters, UNIPOOL_ALL_OWNERS) < before;
  if (now->program_freed) now->request = (unipool_neighbour_request){0};
  return true;
}

static const struct {
  bool (*reclaim)(recovery *);
  unipool_effort then;
  bool on_the_host_too;
} reclaimers[] = {
    {take_what_has_finished, UNIPOOL_IF_ROOM, true},
    {wait_for_the_rest, UNIPOOL_IF_ROOM, true},
    {ask_adapters, UNIPOOL_IF_ROOM},
    {trim_driver_pool, UNIPOOL_LAST_TRY, true},
    {ask_neighbours, UNIPOOL_LAST_TRY},
    {ask_program, UNIPOOL_IF_ROOM},
};

static unipool_status try_again(recovery *now, unipool_effort effort, unipool_retry *retry,
                                void *argument) {
  return effort == UNIPOOL_LAST_TRY && unipool_features.neighbours.last_try
             ? unipool_features.neighbours.last_try(now->pool, now->size, &now->request, retry,
                                                    argument)
             : retry(now->pool, effort, argument);
}

/* The live bytes do not show a free that another thread's allocation has made up for. */
static bool more_was_freed(unipool_pool_state *pool, uint64_t live_before) {
  return unipool_counters_live(&pool->counters, UNIPOOL_ALL_OWNERS) < live_before ||
         pool->heap.releasable || pool->memory.confining || pool->order.pending.bytes ||
         pool->order.captures.deaths;
}

unipool_status unipool_recover(unipool_pool_state *pool, size_t size, unipool_retry *retry,
                               void *argument) {
  pool->oom.retries++;
  recovery now = {.pool = pool, .size = size, .deadline = unipool_deadline(UINT64_MAX)};
  for (int round = 0; round < UNIPOOL_RECOVERY_ROUNDS; round++) {
    uint64_t live = unipool_counters_live(&pool->counters, UNIPOOL_ALL_OWNERS);
    for (size_t index = 0; index < sizeof reclaimers / sizeof *reclaimers; index++) {
      bool applies = !pool->memory.on_the_host || reclaimers[index].on_the_host_too;
      if (!applies || !reclaimers[index].reclaim(&now)) continue;
      unipool_status status = try_again(&now, reclaimers[index].then, retry, argument);
      if (status != UNIPOOL_OUT_OF_MEMORY || now.waited.interrupted) return status;
    }
    /* Another process may have taken what a neighbour trimmed before we retried. */
    bool outrun = now.request.helped && !now.request.over;
    if (now.waited.result || !(outrun || now.program_freed || more_was_freed(pool, live))) break;
    now.program_freed = false;
  }
  trim_driver_pool(&now);
  return UNIPOOL_OUT_OF_MEMORY;
}

/* The driver trims what another of its users has freed only once that user has synchronized, or
 * once the memory has passed through our stream. */
static void trim_for_unrouted(unipool_pool_state *pool) {
  unipool_slow_path_lock(pool);
  uint64_t unsettled = pool->memory.confining || !pool->memory.pool ? 0 : idle_at_the_driver(pool);
  if (unsettled) {
    unipool_memory_reserve_in_pool(&pool->memory, unsettled);
    unipool_memory_trim(&pool->memory, 0);
  }
  unipool_slow_path_unlock(pool);
}

unipool_status unipool_recovery_trim(unipool_pool_state *pool, bool *interrupted) {
  unipool_wait_result waited = wait_and_release(pool, SIZE_MAX, unipool_deadline(UINT64_MAX));
  CUresult result = waited.result;
  *interrupted = waited.interrupted;
  UNIPOOL_TRY(unipool_trim_to(pool, 0));
  if (!result) trim_for_unrouted(pool);
  return result == CUDA_ERROR_NOT_READY ? UNIPOOL_OK
                                        : unipool_driver_status(result, "waiting for the device");
}
