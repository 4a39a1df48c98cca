#include "lib/core/policy/background.h"

#include <signal.h>
#include <stdlib.h>

#include "lib/core/support/clock.h"

static atomic_bool exiting;
static atomic_int working;

/* Registered after the driver started, so it runs before the driver shuts down. */
static void stop(void) {
  if (atomic_exchange(&exiting, true)) return;
  uint64_t start = unipool_now();
  while (working && !unipool_forked && unipool_pause(start, start + UNIPOOL_SECOND)) {
  }
}

bool unipool_background_start(const char *name, void *(*run)(void *), void *argument) {
  sigset_t all;
  sigset_t before;
  pthread_t thread;
  if (atexit(stop)) return false;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  bool started = !pthread_create(&thread, NULL, run, argument);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (!started) return false;
  pthread_setname_np(thread, name);
  pthread_detach(thread);
  return true;
}

bool unipool_background_begin(void) {
  working++;
  if (!exiting) return true;
  working--;
  return false;
}

void unipool_background_end(void) { working--; }

bool unipool_background_enter(const unipool_pool_state *pool, unipool_scope *scope) {
  const unipool_context *primary = &pool->device->primary;
  unipool_cuda.swap_capture_mode(&(CUstreamCaptureMode){CU_STREAM_CAPTURE_MODE_RELAXED});
  return unipool_context_unchanged(primary, primary->id) && unipool_context_lives(primary) &&
         !unipool_pool_enter(pool, scope);
}
