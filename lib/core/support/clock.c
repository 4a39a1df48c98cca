#include "lib/core/support/clock.h"

#include <time.h>

#include "lib/core/adapter.h"
#include "lib/core/support/locks.h"
#include "lib/core/support/options.h"

#ifdef UNIPOOL_DEBUG
_Thread_local unsigned unipool_ranks_held;
#endif

uint64_t unipool_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (uint64_t)now.tv_sec * UNIPOOL_SECOND + (uint64_t)now.tv_nsec;
}

uint64_t unipool_deadline(uint64_t longest) {
  uint64_t wait = unipool_max(unipool_option_value(UNIPOOL_OPTION_WAIT), UNIPOOL_SHORTEST_WAIT);
  uint64_t now = unipool_now();
  return now + unipool_min(unipool_min(wait, longest), UINT64_MAX - now);
}

void unipool_sleep_for(uint64_t nanoseconds) {
  UNIPOOL_ASSERT_MAY_WAIT();
  nanosleep(&(struct timespec){(time_t)(nanoseconds / UNIPOOL_SECOND),
                               (long)(nanoseconds % UNIPOOL_SECOND)},
            NULL);
}

/* Pauses grow with the wait, so that a long one makes few polls and still ends promptly. */
bool unipool_pause(uint64_t start, uint64_t deadline) {
  UNIPOOL_ASSERT_MAY_WAIT();
  uint64_t now = unipool_now();
  if (now >= deadline) return false;
  uint64_t waited = now - start;
  if (waited < 2 * UNIPOOL_SHORTEST_SLEEP) {
    while (unipool_now() < now + 2 * UNIPOOL_MICROSECOND + waited / 4) {
    }
  } else {
    uint64_t pause = unipool_max(unipool_min(waited / 256, UNIPOOL_TICK), UNIPOOL_SHORTEST_SLEEP);
    unipool_sleep_for(unipool_min(pause, deadline - now));
  }
  return true;
}

uint64_t unipool_adapter_deadline(uint64_t longest) { return unipool_deadline(longest); }
