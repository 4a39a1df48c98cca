#include "lib/core/policy/patience.h"

#include "lib/core/base/clock.h"
#include "lib/core/policy/reclaim.h"

static uint64_t wait_for_own(unipool_patience *patience, uint64_t allocations) {
  uint64_t since = allocations - atomic_exchange(&patience->allocations_at_last_wait, allocations);
  return UNIPOOL_GLANCE +
         unipool_min(since, UNIPOOL_LONGEST_WAIT_FOR_OWN / UNIPOOL_WAIT_PER_ALLOCATION) *
             UNIPOOL_WAIT_PER_ALLOCATION;
}

static uint64_t wait_for_others(const unipool_pool_state *pool, uint64_t gain, size_t size) {
  uint64_t worth = pool->backing.on_the_host
                       ? unipool_min(gain, size) / UNIPOOL_MIB * UNIPOOL_WAIT_PER_PINNED_GIB / 1024
                       : unipool_min(gain / UNIPOOL_MIB * UNIPOOL_WAIT_PER_GIB / 1024,
                                     UNIPOOL_LONGEST_WAIT_FOR_OTHERS);
  uint64_t left = unipool_allowance_left(&pool->patience.for_other_lanes, UNIPOOL_FIRST_ALLOWANCE);
  return left < UNIPOOL_GLANCE ? 0 : unipool_min(UNIPOOL_GLANCE + worth, left);
}

/* Our work would queue behind theirs anyway, so this wait may be long. But a fence waits for other
 * streams too, and so a loop must not have it in every lap. */
static uint64_t wait_for_same_stream(const unipool_pool_state *pool, uint64_t gain) {
  if (gain < pool->backing.total / UNIPOOL_HOARDED_PART) return 0;
  uint64_t left =
      unipool_allowance_left(&pool->patience.for_same_stream, UNIPOOL_SAME_STREAM_ALLOWANCE);
  return left < UNIPOOL_GLANCE ? 0 : unipool_min(left, UNIPOOL_LONGEST_WAIT_FOR_OWN);
}

/* After a wait in vain, the next long one comes only when the orphans have doubled. */
static uint64_t wait_for_orphans(const unipool_pool_state *pool, uint64_t orphans) {
  /* Pinning more takes longer than most waits. */
  bool many =
      (pool->backing.on_the_host || orphans >= pool->backing.total / UNIPOOL_HOARDED_PART) &&
      orphans >= 2 * pool->patience.orphans_at_last_timeout;
  return many ? UNIPOOL_LONGEST_WAIT_FOR_OWN : UNIPOOL_GLANCE;
}

static bool has_room_for_overlap(unipool_pool_state *pool, size_t size) {
  unipool_peak_raise(&pool->patience.most_live,
                     unipool_counters_live(&pool->counters, UNIPOOL_ALL_OWNERS) + size);
  uint64_t last = UNIPOOL_PEEK(pool->order.pending.last_added);
  if (!last || pool->backing.on_the_host || unipool_now() - last > UNIPOOL_OVERLAP_REMEMBERED)
    return false;
  uint64_t held = pool->backing.on_card;
  uint64_t most = held + pool->supply.card_free;
  if (pool->settings.limit) most = unipool_min(most, pool->settings.limit);
  return held + size <=
         unipool_min(pool->patience.most_live * UNIPOOL_ROOM_FOR_OVERLAP / 100, most / 2);
}

bool unipool_patience_try_fence(unipool_pool_state *pool, const unipool_lane *lane, size_t size,
                                unipool_gain gain) {
  unipool_patience *patience = &pool->patience;
  unipool_lane_totals lanes = unipool_lanes_totals(&pool->lanes);
  bool small = unipool_tier_of(size) == UNIPOOL_SMALL;
  if (small) gain.other_lanes += unipool_excess(lanes.binned, UNIPOOL_PEEK(lane->binned));
  uint64_t least = unipool_max(pool->backing.on_card / UNIPOOL_WORTHWHILE_PART,
                               UNIPOOL_GRANULE / (small ? 4 : 1));
  if (has_room_for_overlap(pool, size)) gain.own = gain.other_lanes = 0;

  uint64_t for_own = gain.own >= least ? wait_for_own(patience, lanes.hits + lanes.misses) : 0;
  uint64_t for_others =
      gain.other_lanes >= least ? wait_for_others(pool, gain.other_lanes, size) : 0;
  uint64_t for_same_stream = wait_for_same_stream(pool, gain.same_stream);
  uint64_t for_lanes = unipool_max(unipool_max(for_own, for_others), for_same_stream);
  uint64_t for_orphans = gain.orphans >= least ? wait_for_orphans(pool, gain.orphans) : 0;
  uint64_t longest = unipool_max(for_lanes, for_orphans);
  if (!longest) return false;

  uint64_t start = unipool_now();
  unipool_fence_plan plan = {unipool_deadline(longest), UNIPOOL_IF_QUIET,
                             .only_orphans = !for_lanes};
  bool fenced = !unipool_reclaim_fence(pool, plan);
  uint64_t spent = unipool_now() - start;
  if (for_same_stream) {
    /* After a wait in vain nothing is left, since the device is likely to stay busy. */
    unipool_allowance_spend(
        &patience->for_same_stream, UNIPOOL_SAME_STREAM_ALLOWANCE,
        fenced ? spent
               : unipool_allowance_left(&patience->for_same_stream, UNIPOOL_SAME_STREAM_ALLOWANCE));
  }
  if (for_others > for_same_stream && !for_own)
    unipool_allowance_spend(&patience->for_other_lanes, UNIPOOL_FIRST_ALLOWANCE, spent);
  if (fenced || for_orphans > UNIPOOL_GLANCE)
    patience->orphans_at_last_timeout = fenced ? 0 : gain.orphans;
  return fenced;
}
