#include "lib/core/api/headroom.h"

#include "lib/core/policy/hand_back.h"
#include "lib/core/policy/monitor.h"

void unipool_keep_headroom(unipool_pool_state *pool) {
  unipool_scope scope;
  if (!unipool_hand_back_hangs_on_headroom(pool)) return;
  unipool_monitor_start();
  if (unipool_pool_enter(pool, &scope)) return;
  unipool_headroom_measure(pool);
  if (unipool_headroom_in_doubt(pool)) unipool_hand_back(pool, UNIPOOL_OVER_BOUND);
  unipool_scope_leave(&scope);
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
