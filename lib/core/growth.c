#include "lib/core/growth.h"

#include "lib/core/cache.h"
#include "lib/core/options.h"
#include "lib/core/source.h"
#include "lib/core/wait.h"

enum { FAMILIAR = 7 };

/* How often `size` has been asked for before, up to FAMILIAR. Sizes that collide forget each other.
 */
static unsigned count_request(unipool_device *device, size_t size) {
  uint64_t hash = unipool_hash(size, UNIPOOL_SIZE_BITS + 32);
  _Atomic uint32_t *entry = &device->large_sizes[hash >> 32];
  uint32_t tag = (uint32_t)hash & ~(uint32_t)FAMILIAR;
  uint32_t count = UNIPOOL_PEEK(*entry) ^ tag;
  if (count > FAMILIAR) count = 0;
  UNIPOOL_POKE(*entry, tag | (count + (count < FAMILIAR)));
  return count;
}

void unipool_growth_forestall(unipool_device *device, const unipool_binding *own, size_t size) {
  if (size <= UNIPOOL_LARGEST_CLASS || !device->pool) return;
  unipool_cache_drop_large(device, own);
  unsigned seen = count_request(device, size);
  unipool_totals totals = unipool_source_totals(device);
  uint64_t needed = totals.used + size;
  /* A small pool may as well grow: emptying the cache at each step's peak would cost its hits. */
  if (needed <= device->total / 8 && totals.reserved <= device->total / 8) return;

  /* A new size means new shapes, and cached blocks of the old ones would split the holes. */
  bool stale = !seen && unipool_cache_bytes(device) >= 2 * UNIPOOL_GRANULE;
  if (stale || needed > totals.reserved) {
    unipool_cache_empty(device, own, UNIPOOL_LIVE_LANES);
    totals = unipool_source_totals(device);
  }

  /* The driver joins holes by remapping only once their frees have run, and grows otherwise. A
   * loop with fixed shapes soon stops waiting here, because its sizes become familiar. */
  uint64_t idle = totals.reserved - totals.used;
  bool tight = idle >= 2 * UNIPOOL_GRANULE && idle / 2 < size && size >= totals.reserved / 64;
  if (tight && seen < FAMILIAR && own->stream != UNIPOOL_NO_STREAM) {
    unipool_wait_stream(own->stream, unipool_deadline(UNIPOOL_SECOND / 4));
  }
}

uint64_t unipool_growth_headroom(const unipool_device *device) {
  const uint64_t least = 1536 * UNIPOOL_MIB;
  uint64_t share = device->total / 25;
  if (share >= least) return share;
  return least < device->total / 4 ? least : device->total / 4;
}

void unipool_growth_note(unipool_device *device) {
  size_t free_bytes = 0;
  size_t total = 0;
  if (unipool_cuda.memory_info(&free_bytes, &total)) return;
  device->crowded = free_bytes < unipool_growth_headroom(device) / 2 &&
                    unipool_option_value(UNIPOOL_OPTION_RELEASE_THRESHOLD) == UNIPOOL_AUTO;
}

/* Until a synchronization, the driver lends none of the freed memory to cudaMalloc. A loop that
 * keeps its weights alive never comes this low, so it is not made to wait. */
void unipool_growth_note_free(unipool_device *device, unipool_stream stream) {
  if (!UNIPOOL_PEEK(device->crowded)) return;
  unipool_totals totals = unipool_source_totals(device);
  if (totals.used > totals.reserved / 8 || !atomic_exchange(&device->crowded, false)) return;
  unipool_wait_stream(stream, unipool_deadline(UNIPOOL_SECOND));
  device->last_reserved = 0;
}
