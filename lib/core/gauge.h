/* Live and peak bytes per owner, with no counter that all streams write. See "Counters" in
 * docs/design.md. */
#ifndef UNIPOOL_CORE_GAUGE_H_
#define UNIPOOL_CORE_GAUGE_H_

#include "lib/core/device.h"

/* Under the lane's lock. If it returns true, call unipool_gauge_settle after unlocking. */
static inline bool unipool_gauge_add(unipool_lane *lane, unipool_owner owner, uint64_t bytes) {
  unipool_tally *own = &lane->tallies[owner];
  unipool_tally *all = &lane->tallies[UNIPOOL_ALL_OWNERS];
  uint64_t own_live = UNIPOOL_PEEK(own->live) + bytes;
  uint64_t all_live = UNIPOOL_PEEK(all->live) + bytes;
  UNIPOOL_POKE(own->live, own_live);
  UNIPOOL_POKE(all->live, all_live);
  return own_live > UNIPOOL_PEEK(own->ceiling) || all_live > UNIPOOL_PEEK(all->ceiling);
}

/* Under the lock of the block's lane. */
static inline void unipool_gauge_remove(const unipool_block *block) {
  uint64_t bytes = UNIPOOL_PEEK(block->requested);
  UNIPOOL_BUMP(block->lane->tallies[UNIPOOL_PEEK(block->owner)].live, -bytes);
  UNIPOOL_BUMP(block->lane->tallies[UNIPOOL_ALL_OWNERS].live, -bytes);
}

void unipool_gauge_settle(unipool_device *device, unipool_lane *lane, unipool_owner owner);
uint64_t unipool_gauge_read(const unipool_device *device, int gauge);
void unipool_gauge_reset_peaks(unipool_device *device);

/* Raises `peak` to `value`, and returns the result. */
uint64_t unipool_peak_raise(_Atomic uint64_t *peak, uint64_t value);

static inline bool unipool_gauge_allows(const unipool_device *device, unipool_owner owner,
                                        uint64_t bytes) {
  uint64_t limit = UNIPOOL_PEEK(device->owner_limits[owner]);
  return !limit || (bytes <= limit && unipool_gauge_read(device, owner) <= limit - bytes);
}

#endif /* UNIPOOL_CORE_GAUGE_H_ */
