#include "lib/route/small_cache.h"

#include <stdlib.h>
#include <string.h>

#include "lib/core/base/clock.h"
#include "lib/core/policy/background.h"

static _Atomic(const char *) first_outsider;
static _Atomic uint64_t handing_back_until;

const char *unipool_adapter_first_outsider(void) { return first_outsider; }

static void *hand_back(void *unused) {
  if (unipool_background_begin()) {
    unipool_adapter_expect_outsiders();
    unipool_background_end();
  }
  handing_back_until = 0;
  return unused;
}

/* Another thread may be inside the driver and waiting for the loader's lock, which this one may
 * hold. So the driver is called from a thread that we can stop waiting for. */
void unipool_adapter_keep_cache_small(const char *cause) {
  uint64_t start = unipool_now();
  if (!first_outsider) {
    unipool_outsiders_expect();
    handing_back_until = start + 2 * UNIPOOL_LONGEST_WAIT_IN_FREE;
    if (!unipool_devices_in_use() || !unipool_background_start("unipool-give", hand_back, NULL))
      handing_back_until = 0;
    char *copy = strdup(cause);
    if (!atomic_compare_exchange_strong(&first_outsider, &(const char *){NULL}, copy)) free(copy);
  }
  while (unipool_pause(start, handing_back_until)) {
  }
}
