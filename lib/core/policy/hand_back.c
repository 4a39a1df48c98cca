#include "lib/core/policy/hand_back.h"

#include "lib/core/base/clock.h"
#include "lib/core/policy/reclaim.h"

bool unipool_hand_back_within(unipool_pool_state *pool, uint64_t longest) {
  unipool_fence_plan plan = {unipool_deadline(longest), UNIPOOL_IF_QUIET, false};
  if (unipool_reclaim_needs_fence(pool) && unipool_reclaim_fence(pool, plan)) return false;
  if (!unipool_reclaim_await_giving(pool, plan.deadline)) return false;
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
  if (reason != UNIPOOL_IF_SHORT) return reason;
  /* A low release threshold makes the headroom short on a card that has room for gaps. */
  uint64_t gaps = pool->backing.on_card / UNIPOOL_WASTED_PART;
  if (pool->supply.card_free < unipool_max(gaps, pool->settings.small_cache_limit))
    pool->heap.profile.full_until = unipool_now() + UNIPOOL_FULLNESS_REMEMBERED;
  return UNIPOOL_OVER_BOUND;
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
