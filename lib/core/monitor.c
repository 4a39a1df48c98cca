#include "lib/core/monitor.h"

#include <stdlib.h>
#include <time.h>

#include "lib/core/cache.h"
#include "lib/core/message.h"
#include "lib/core/options.h"
#include "lib/core/source.h"
#include "lib/core/stats.h"
#include "lib/core/trace.h"
#include "lib/core/wait.h"

enum { TRACING_TICK = 5000000, IDLE_TICK = 100000000 };

typedef struct watch {
  unipool_stats seen;
  uint64_t quiet_since;
  bool released;
} watch;

static atomic_bool running;
static atomic_bool exiting;
static atomic_bool ticking;

/* Touches no user's stream and sets no fence, either of which could break a capture. */
static bool release_idle_memory(unipool_device *device) {
  unipool_scope scope;
  if (unipool_device_enter(&device, device->ordinal, &scope)) return false;
  bool finished = unipool_cache_empty_quietly(device);
  finished &= !unipool_wait_stream(device->drain, unipool_deadline(0));
  unipool_source_trim(device, unipool_option_bytes(UNIPOOL_OPTION_RESERVE, device->total));
  unipool_scope_leave(&scope);
  return finished;
}

static void release_if_idle(unipool_device *device, watch *state) {
  uint64_t idle = unipool_option_value(UNIPOOL_OPTION_IDLE_RELEASE);
  if (!idle) {
    *state = (watch){.quiet_since = unipool_now()};
    return;
  }
  unipool_stats now = unipool_stats_gather(device);
  const unipool_stats *seen = &state->seen;
  bool moved = now.outside != seen->outside || now.reserved > seen->reserved;
  if (moved || now.hits != seen->hits || now.misses != seen->misses ||
      now.allocated != seen->allocated) {
    *state = (watch){.quiet_since = unipool_now()};
  }
  state->seen = now;
  if (!state->released && unipool_now() - state->quiet_since >= idle) {
    state->released = release_idle_memory(device);
  }
}

static void *run(void *unused) {
  static watch watches[UNIPOOL_MAX_DEVICES];
  for (ticking = true; !exiting; ticking = true) {
    /* Or reading the pool's counters would break any other thread's capture. */
    if (unipool_cuda.swap_capture_mode(&(CUstreamCaptureMode){CU_STREAM_CAPTURE_MODE_RELAXED}))
      break;
    for (int ordinal = 0; ordinal < unipool_cuda.devices; ordinal++) {
      unipool_device *device = unipool_device_started(ordinal);
      if (!device) continue;
      if (unipool_trace_is_on()) unipool_trace_sample(device);
      release_if_idle(device, &watches[ordinal]);
    }
    unipool_trace_flush();
    ticking = false;
    nanosleep(&(struct timespec){.tv_nsec = unipool_trace_is_on() ? TRACING_TICK : IDLE_TICK},
              NULL);
  }
  ticking = false;
  return unused;
}

/* Registered after the driver started, so it runs before the driver shuts down. */
static void stop(void) {
  exiting = true;
  uint64_t deadline = unipool_now() + UNIPOOL_SECOND;
  unsigned round = 0;
  while (ticking && !unipool_forked && unipool_wait_pause(deadline, &round)) {
  }
}

unipool_status unipool_monitor_start(void) {
  if (atomic_exchange(&running, true)) return UNIPOOL_OK;
  if (!atexit(stop) && unipool_thread_start(run, NULL)) return UNIPOOL_OK;
  running = false;
  return unipool_fail(UNIPOOL_OUT_OF_HOST_MEMORY,
                      "cannot start the thread for idle release and tracing");
}
