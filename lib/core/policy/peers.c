#include "lib/core/policy/peers.h"

#include "lib/core/support/clock.h"
#include "lib/core/support/message.h"

static atomic_bool all_wanted;
/* For each device's pool, a bit for each peer. */
static _Atomic uint64_t attempted[UNIPOOL_MAX_DEVICES];
static _Atomic uint64_t checked[UNIPOOL_MAX_DEVICES];
static _Atomic uint64_t loses_writes[UNIPOOL_MAX_DEVICES];

enum { CLEARED = 0, WRITTEN = 0xA5 };

/* The check has streams of its own, since our others must run no work. */
static CUstream new_stream(int ordinal) {
  CUstream stream = NULL;
  unipool_scope scope;
  if (unipool_device_enter(ordinal, &scope)) return NULL;
  CUresult result = unipool_cuda.stream_create(&stream, CU_STREAM_NON_BLOCKING);
  unipool_scope_leave(&scope);
  return result ? NULL : stream;
}

/* The driver may queue it behind a kernel of the program's that waits for this thread. */
static bool fills_in_time(CUdeviceptr block, unsigned char value, int ordinal, CUstream stream) {
  unipool_scope scope;
  if (unipool_device_enter(ordinal, &scope)) return false;
  CUresult result = unipool_cuda.fill(block, value, UNIPOOL_ALIGNMENT, stream);
  uint64_t start = unipool_now();
  if (!result) result = unipool_cuda.stream_query(stream);
  while (result == CUDA_ERROR_NOT_READY && unipool_pause(start, start + UNIPOOL_TICK))
    result = unipool_cuda.stream_query(stream);
  unipool_scope_leave(&scope);
  return !result;
}

/* The pool's device clears a new block, the peer fills it, and the first reads it. False also if
 * that cannot be done now. */
static bool write_is_lost(unipool_pool_state *pool, int peer, CUstream near, CUstream far) {
  CUdeviceptr block = 0;
  unipool_slow_path_lock(pool);
  CUresult result = unipool_memory_take_from_pool(&pool->memory, &block, UNIPOOL_ALIGNMENT,
                                                  pool->device->own_stream);
  unipool_slow_path_unlock(pool);
  if (result) return false;
  bool cleared = fills_in_time(block, CLEARED, pool->device->ordinal, near);
  bool written = cleared && fills_in_time(block, WRITTEN, peer, far);
  unsigned char seen = WRITTEN;
  bool read = written && !unipool_cuda.copy_to_host(&seen, block, sizeof seen, near) &&
              !unipool_cuda.stream_sync(near);
  /* The free goes behind whatever may be unfinished. Synchronizing releases the block. */
  unipool_pool_discard(block, cleared && !written ? far : near);
  if (read) unipool_cuda.stream_sync(near);
  return read && seen != WRITTEN;
}

static unipool_status verdict(int holder, uint64_t peers) {
  uint64_t losing = loses_writes[holder] & peers;
  if (!losing) return UNIPOOL_OK;
  return unipool_fail(UNIPOOL_UNSUPPORTED,
                      "the driver loses what device %d writes to the memory pool of device %d "
                      "(NVIDIA bug 6098762); set UNIPOOL_POOL=mapped, or use another driver",
                      __builtin_ctzll(losing), holder);
}

/* Some drivers grant access to a pool, and then report success for writes that never arrive. It
 * warns as well, since a routed caller gets only an error code. */
static void check(unipool_pool_state *pool, int peer) {
  int holder = pool->device->ordinal;
  uint64_t bit = unipool_device_bit(peer);
  if (!pool->memory.pool || pool->memory.managed || checked[holder] & bit) {
    checked[holder] |= bit;
    return;
  }
  CUstream near = new_stream(holder);
  CUstream far = new_stream(peer);
  if (near && far && write_is_lost(pool, peer, near, far)) loses_writes[holder] |= bit;
  if (near) unipool_cuda.stream_destroy(near);
  if (far) unipool_cuda.stream_destroy(far);
  checked[holder] |= bit;
  if (verdict(holder, bit)) unipool_warn("%s", unipool_last_error());
}

static unipool_status open_and_check(unipool_pool_state *pool, int peer) {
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
  if (!result && possible) check(pool, peer);
  unipool_scope_leave(&scope);
  return unipool_driver_status(result, "opening a pool to another device");
}

unipool_status unipool_peers_open(unipool_pool_state *pool, int peer) {
  int holder = pool->device->ordinal;
  if (!(checked[holder] & unipool_device_bit(peer))) UNIPOOL_TRY(open_and_check(pool, peer));
  return verdict(holder, unipool_device_bit(peer));
}

/* Two threads may both open a pair, since neither may go on before it is open. */
static void open_pairs(void) {
  for (int holder = 0; holder < unipool_cuda.devices; holder++) {
    for (int peer = 0; unipool_pool_started(holder) && peer < unipool_cuda.devices; peer++) {
      if (peer == holder || !unipool_pool_started(peer) ||
          attempted[holder] & unipool_device_bit(peer))
        continue;
      if (open_and_check(unipool_pool_started(holder), peer)) {
        unipool_warn("kernels on device %d cannot reach the pool of device %d: %s", peer, holder,
                     unipool_last_error());
      }
      attempted[holder] |= unipool_device_bit(peer);
    }
  }
}

void unipool_peers_note_start(void) {
  if (all_wanted) open_pairs();
}

/* Another thread may have started a pool, and still be opening it. */
unipool_status unipool_peers_open_all(void) {
  if (!all_wanted) all_wanted = true; /* a write by every miss would be slow */
  open_pairs();
  for (int holder = 0; holder < unipool_cuda.devices; holder++)
    UNIPOOL_TRY(verdict(holder, UINT64_MAX));
  return UNIPOOL_OK;
}
