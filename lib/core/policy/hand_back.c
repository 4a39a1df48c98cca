#include "lib/core/policy/hand_back.h"

#include "lib/core/base/clock.h"
#include "lib/core/policy/reclaim.h"

/* A low release threshold makes the headroom short on a card that has room for gaps. Without a
 * pool, a refused chunk could not go back while the device is busy. */
static bool is_too_full_for_gaps(const unipool_pool_state *pool) {
  const unipool_backing *backing = &pool->backing;
  return backing->pool && unipool_headroom_is_at_stake(pool) && unipool_headroom_in_doubt(pool) &&
         unipool_backing_room(backing) <
             unipool_max(backing->on_card / UNIPOOL_WASTED_PART, pool->settings.small_cache_limit);
}

bool unipool_hand_back_within(unipool_pool_state *pool, uint64_t longest) {
  unipool_fence_plan plan = {unipool_deadline(longest), UNIPOOL_IF_QUIET, false};
  if (unipool_reclaim_needs_fence(pool) && unipool_reclaim_fence(pool, plan)) return false;
  if (!unipool_reclaim_await_giving(pool, plan.deadline)) return false;
  if (is_too_full_for_gaps(pool)) pool->heap.profile.snug_misses = UNIPOOL_SNUG_MISSES;
  unipool_reclaim_to_driver(pool, UINT64_MAX, plan.deadline);
  return true;
}

bool unipool_hand_back_hangs_on_headroom(unipool_pool_state *pool) {
  return unipool_headroom_in_doubt(pool) && unipool_headroom_is_at_stake(pool) &&
         unipool_hand_back_due(pool, unipool_lanes_totals(&pool->lanes).binned) == UNIPOOL_IF_SHORT;
}

unipool_hand_back_reason unipool_hand_back_decide(unipool_pool_state *pool, uint64_t more) {
  unipool_scope scope;
  if (unipool_pool_enter(pool, &scope)) return UNIPOOL_NOT_DUE;
  unipool_headroom_measure(pool);
  unipool_scope_leave(&scope);
  unipool_hand_back_reason reason = unipool_hand_back_due(pool, more);
  return reason == UNIPOOL_IF_SHORT ? UNIPOOL_OVER_BOUND : reason;
}

/* A loop that keeps finishing soon uses up the allowance, and stops waiting. A bound is waited for
 * every time, unless the device has failed to answer. */
bool unipool_hand_back(unipool_pool_state *pool, unipool_hand_back_reason reason) {
  unipool_hand_back_state *state = &pool->hand_back;
  unipool_allowance *allowance =
      reason == UNIPOOL_FINISHED ? &state->for_finishing : &state->for_bound;
  unipool_scope scope;
  bool done = false;
  if (!unipool_pool_enter(pool, &scope)) {
    uint64_t start = unipool_now();
    uint64_t left = unipool_allowance_left(allowance, UNIPOOL_LONGEST_WAIT_IN_FREE);
    done = unipool_hand_back_within(pool, unipool_max(left, UNIPOOL_GLANCE));
    if (!done || reason == UNIPOOL_FINISHED) {
      unipool_allowance_spend(allowance, UNIPOOL_LONGEST_WAIT_IN_FREE,
                              unipool_min(unipool_now() - start, left));
    }
    unipool_scope_leave(&scope);
  }
  state->owed = !done;
  return done;
}
