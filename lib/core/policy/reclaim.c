#include "lib/core/policy/reclaim.h"

#include "lib/core/base/clock.h"

static void unlock(unipool_pool_state *pool) {
  unipool_unlock(&pool->supply.lock, UNIPOOL_RANK_SUPPLY);
}

/* With UINT64_MAX it waits its turn. A free gives a deadline, since the holder may be waiting. */
static bool lock_by(unipool_pool_state *pool, uint64_t deadline) {
  if (deadline == UINT64_MAX) {
    unipool_lock(&pool->supply.lock, UNIPOOL_RANK_SUPPLY);
    return true;
  }
  for (uint64_t start = 0; !unipool_try_lock(&pool->supply.lock, UNIPOOL_RANK_SUPPLY);) {
    if (!start) start = unipool_now();
    if (!unipool_pause(start, deadline)) return false;
  }
  return true;
}

void unipool_reclaim_finished(unipool_pool_state *pool, bool surely) {
  unipool_captures_collect(&pool->order.captures);
  if (!UNIPOOL_PEEK(pool->order.pending.bytes) || !lock_by(pool, surely ? UINT64_MAX : 0)) return;
  unipool_pending_collect(&pool->order.pending, &pool->heap);
  unlock(pool);
}

/* Work that is queued while we wait for the lock would hold up the fence's second half. */
static CUresult await_and_lock(unipool_pool_state *pool, unipool_fence_plan plan) {
  CUresult result = unipool_fence_await(pool->order.devices, plan.deadline, plan.urgency);
  if (result || lock_by(pool, 0)) return result;
  if (!lock_by(pool, plan.urgency == UNIPOOL_INSIST ? UINT64_MAX : plan.deadline))
    return CUDA_ERROR_NOT_READY;
  if (plan.urgency == UNIPOOL_INSIST) return CUDA_SUCCESS;
  result = unipool_fence_await(pool->order.devices, unipool_deadline(UNIPOOL_GLANCE), plan.urgency);
  if (result) unlock(pool);
  return result;
}

CUresult unipool_reclaim_fence(unipool_pool_state *pool, unipool_fence_plan plan) {
  if (pool->backing.on_the_host) pool->order.devices |= unipool_devices_in_use();
  CUresult result = await_and_lock(pool, plan);
  if (result) return result;
  unipool_captures_collect(&pool->order.captures);
  unipool_pending_collect(&pool->order.pending, &pool->heap);
  if (!plan.only_orphans) unipool_lanes_empty_all_bins(&pool->lanes);
  /* Set aside first, so that a block freed during the fence cannot pass as one freed before it. */
  unipool_shelf aside;
  unipool_heap_set_aside(&pool->heap, &aside, !plan.only_orphans);
  result = unipool_fence_confirm(pool->order.devices);
  unipool_heap_reopen(&pool->heap, &aside, !result);
  unlock(pool);
  return result;
}

bool unipool_reclaim_await_giving(unipool_pool_state *pool, uint64_t deadline) {
  const unipool_backing *backing = &pool->backing;
  bool all_from_pool = backing->pool && !(backing->on_the_host && backing->plain);
  return all_from_pool || !pool->heap.idle[UNIPOOL_FOR_ANYONE] ||
         !unipool_fence_await(pool->order.devices, deadline, UNIPOOL_IF_QUIET);
}

static void give_chunks(unipool_pool_state *pool, bool exported_too) {
  for (unipool_block *whole; (whole = unipool_heap_take_chunk(&pool->heap, exported_too));) {
    if (unipool_backing_give(&pool->backing, whole->chunk)) {
      unipool_heap_restore_chunk(&pool->heap, whole);
      return;
    }
    if (whole->chunk->kind != UNIPOOL_SPILLED) pool->supply.given_back += whole->size;
    if (whole->chunk->tier == UNIPOOL_SMALL) pool->supply.owed_to_small += whole->size;
    unipool_heap_forget_chunk(&pool->heap, whole);
  }
}

void unipool_reclaim_chunks(unipool_pool_state *pool) { give_chunks(pool, false); }

void unipool_reclaim_exported_chunks(unipool_pool_state *pool) { give_chunks(pool, true); }

unipool_status unipool_reclaim_to_driver(unipool_pool_state *pool, uint64_t keep,
                                         uint64_t deadline) {
  if (!lock_by(pool, deadline)) return UNIPOOL_OK;
  unipool_reclaim_chunks(pool);
  unipool_status status = UNIPOOL_OK;
  if (keep == UINT64_MAX) {
    unipool_backing_settle(&pool->backing);
  } else {
    status = unipool_backing_trim(&pool->backing, keep);
    pool->supply.card_free = unipool_backing_room(&pool->backing);
    unipool_heap_forget_profile(&pool->heap);
    pool->patience.most_live = 0;
  }
  pool->supply.given_back = pool->supply.owed_to_small = pool->supply.repayments = 0;
  unlock(pool);
  return status;
}

bool unipool_reclaim_needs_fence(unipool_pool_state *pool) {
  unipool_lanes_empty_all_bins(&pool->lanes);
  return pool->order.pending.bytes || unipool_heap_has_idle_chunk(&pool->heap);
}
