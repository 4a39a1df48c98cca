#include "lib/core/api/headroom.h"

#include "lib/core/policy/hand_back.h"
#include "lib/core/policy/monitor.h"

void unipool_keep_headroom(unipool_pool_state *pool) {
  if (unipool_hand_back_due(pool, 0) != UNIPOOL_IF_SHORT) return;
  if (unipool_hand_back_decide(pool, 0) == UNIPOOL_OVER_BOUND)
    unipool_hand_back(pool, UNIPOOL_OVER_BOUND);
  unipool_monitor_start();
}

void unipool_adapter_note_taken(uint64_t bytes) {
  for (uint64_t left = unipool_forked ? 0 : unipool_devices_in_use(); left; left &= left - 1) {
    unipool_pool_state *pool = unipool_pool_started(__builtin_ctzll(left));
    if (!pool) continue;
    unipool_headroom_spend(pool, bytes);
    unipool_keep_headroom(pool);
  }
}
