#include "lib/core/api/headroom.h"

#include "lib/core/policy/hand_back.h"
#include "lib/core/policy/monitor.h"

void unipool_keep_headroom(unipool_pool_state *pool) {
  if (!unipool_hand_back_hangs_on_headroom(pool)) return;
  unipool_monitor_start();
  uint64_t binned = unipool_lanes_totals(&pool->lanes).binned;
  if (unipool_hand_back_decide(pool, binned) == UNIPOOL_OVER_BOUND)
    unipool_hand_back(pool, UNIPOOL_OVER_BOUND);
}

/* The monitor finds what a stream has taken of another device. */
void unipool_adapter_note_taken(uint64_t bytes) {
  CUdevice ordinal;
  if (unipool_forked || !unipool_devices_in_use() || unipool_cuda.context_device(&ordinal)) return;
  unipool_pool_state *pool = unipool_pool_started(ordinal);
  if (!pool) return;
  unipool_headroom_spend(pool, bytes);
  unipool_keep_headroom(pool);
}
