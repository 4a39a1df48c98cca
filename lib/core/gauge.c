#include "lib/core/gauge.h"

uint64_t unipool_gauge_read(const unipool_device *device, int gauge) {
  uint64_t sum = 0;
  for (int index = 0, count = device->lanes_in_use; index < count; index++) {
    sum += UNIPOOL_PEEK(device->lanes[index].tallies[gauge].live);
  }
  return sum;
}

uint64_t unipool_peak_raise(_Atomic uint64_t *peak, uint64_t value) {
  uint64_t seen = UNIPOOL_PEEK(*peak);
  while (seen < value && !atomic_compare_exchange_weak(peak, &seen, value)) {
  }
  return seen < value ? value : seen;
}

/* Keeps the sum of the ceilings within the peak. The other lanes keep what room they have as far as
 * it goes, and this one gets the rest. */
static void settle(unipool_device *device, unipool_tally *own, int gauge) {
  if (UNIPOOL_PEEK(own->live) <= UNIPOOL_PEEK(own->ceiling)) return;
  uint64_t sum = unipool_gauge_read(device, gauge);
  uint64_t room = unipool_peak_raise(&device->peaks[gauge], sum) - sum;
  /* Giving up costs only another visit here, so no stream ever waits for another. */
  if (atomic_exchange(&device->sharing_peak, true)) return;
  uint64_t left = UNIPOOL_PEEK(device->peaks[gauge]);
  for (int index = 0, count = device->lanes_in_use; index < count; index++) {
    unipool_tally *other = &device->lanes[index].tallies[gauge];
    if (other == own) continue;
    uint64_t live = UNIPOOL_PEEK(other->live);
    uint64_t ceiling = UNIPOOL_PEEK(other->ceiling);
    if (ceiling > live + room) UNIPOOL_POKE(other->ceiling, ceiling = live + room);
    if (ceiling > live) room -= ceiling - live;
    uint64_t claimed = ceiling > live ? ceiling : live;
    left -= claimed < left ? claimed : left;
  }
  UNIPOOL_POKE(own->ceiling, left);
  atomic_store_explicit(&device->sharing_peak, false, memory_order_release);
}

void unipool_gauge_settle(unipool_device *device, unipool_lane *lane, unipool_owner owner) {
  settle(device, &lane->tallies[owner], owner);
  settle(device, &lane->tallies[UNIPOOL_ALL_OWNERS], UNIPOOL_ALL_OWNERS);
}

void unipool_gauge_reset_peaks(unipool_device *device) {
  while (atomic_exchange(&device->sharing_peak, true)) sched_yield();
  for (int gauge = 0; gauge < UNIPOOL_GAUGES; gauge++) {
    for (int index = 0, count = device->lanes_in_use; index < count; index++) {
      unipool_tally *tally = &device->lanes[index].tallies[gauge];
      UNIPOOL_POKE(tally->ceiling, UNIPOOL_PEEK(tally->live));
    }
    device->peaks[gauge] = unipool_gauge_read(device, gauge);
  }
  device->sharing_peak = false;
}
