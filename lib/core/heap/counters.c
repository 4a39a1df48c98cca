#include "lib/core/heap/counters.h"

uint64_t unipool_counters_live(const unipool_counters *counters, int which) {
  uint64_t sum = 0;
  for (int index = 0, count = counters->caches->in_use; index < count; index++) {
    sum += UNIPOOL_PEEK(counters->caches->all[index].counts[which].live);
  }
  return sum;
}

/* Raises the peak, and keeps the sum of the ceilings within it. The other caches keep their room as
 * far as it goes, and this one gets the rest. */
static void update_peak(unipool_counters *counters, unipool_count *own, int which) {
  if (UNIPOOL_PEEK(own->live) <= UNIPOOL_PEEK(own->ceiling)) return;
  uint64_t sum = unipool_counters_live(counters, which);
  uint64_t room = unipool_peak_raise(&counters->peaks[which], sum) - sum;
  /* Giving up costs only another visit here, so no stream ever waits for another. */
  if (atomic_exchange(&counters->sharing_peak, true)) return;
  uint64_t left = UNIPOOL_PEEK(counters->peaks[which]);
  for (int index = 0, count = counters->caches->in_use; index < count; index++) {
    unipool_count *other = &counters->caches->all[index].counts[which];
    if (other == own) continue;
    uint64_t live = UNIPOOL_PEEK(other->live);
    uint64_t ceiling = UNIPOOL_PEEK(other->ceiling);
    if (ceiling > live + room) UNIPOOL_POKE(other->ceiling, ceiling = live + room);
    if (ceiling > live) room -= ceiling - live;
    uint64_t claimed = ceiling > live ? ceiling : live;
    left -= claimed < left ? claimed : left;
  }
  UNIPOOL_POKE(own->ceiling, left);
  atomic_store_explicit(&counters->sharing_peak, false, memory_order_release);
}

void unipool_counters_update_peaks(unipool_counters *counters, unipool_stream_cache *cache,
                                   unipool_owner owner) {
  update_peak(counters, &cache->counts[owner], owner);
  update_peak(counters, &cache->counts[UNIPOOL_ALL_OWNERS], UNIPOOL_ALL_OWNERS);
}

void unipool_counters_reset_peaks(unipool_counters *counters) {
  while (atomic_exchange(&counters->sharing_peak, true)) sched_yield();
  for (int which = 0; which < UNIPOOL_COUNTS; which++) {
    for (int index = 0, count = counters->caches->in_use; index < count; index++) {
      unipool_count *each = &counters->caches->all[index].counts[which];
      UNIPOOL_POKE(each->ceiling, UNIPOOL_PEEK(each->live));
    }
    counters->peaks[which] = unipool_counters_live(counters, which);
  }
  counters->sharing_peak = false;
}
