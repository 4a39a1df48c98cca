#include "lib/core/policy/peers.h"

#include "lib/core/support/message.h"

static atomic_bool all_wanted;
static _Atomic uint64_t attempted[UNIPOOL_MAX_DEVICES];

unipool_status unipool_peers_open(unipool_pool_state *pool, int peer) {
  unipool_device *device;
  UNIPOOL_TRY(unipool_device_start(&device, peer));
  unipool_scope scope;
  UNIPOOL_TRY(unipool_pool_enter(pool, &scope));
  int possible = 0;
  CUresult result = unipool_cuda.can_access_peer(&possible, peer, pool->device->ordinal);
  unipool_order_note_device(&pool->order, peer); /* a copy needs no access */
  unipool_slow_path_lock(pool);
  if (!result && possible) result = unipool_memory_open_to_peer(&pool->memory, peer);
  unipool_slow_path_unlock(pool);
  unipool_scope_leave(&scope);
  return unipool_driver_status(result, "opening a pool to another device");
}

/* Two threads may both open a pair, since neither may go on before it is open. */
void unipool_peers_note_start(void) {
  for (int holder = 0; all_wanted && holder < unipool_cuda.devices; holder++) {
    for (int peer = 0; unipool_pool_started(holder) && peer < unipool_cuda.devices; peer++) {
      if (peer == holder || !unipool_pool_started(peer) ||
          attempted[holder] & unipool_device_bit(peer))
        continue;
      if (unipool_peers_open(unipool_pool_started(holder), peer)) {
        unipool_warn("kernels on device %d cannot reach the pool of device %d: %s", peer, holder,
                     unipool_last_error());
      }
      attempted[holder] |= unipool_device_bit(peer);
    }
  }
}

void unipool_peers_open_all(void) {
  static atomic_bool opened;
  if (opened) return;
  all_wanted = true;
  unipool_peers_note_start();
  opened = true;
}
