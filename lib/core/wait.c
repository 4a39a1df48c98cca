#include "lib/core/wait.h"

#include <signal.h>
#include <stdlib.h>
#include <time.h>

#include "lib/core/options.h"

enum { BUSY_ROUNDS = 64, LONGEST_PAUSE = 200000 };

uint64_t unipool_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (uint64_t)now.tv_sec * UNIPOOL_SECOND + (uint64_t)now.tv_nsec;
}

uint64_t unipool_deadline(uint64_t longest) {
  /* Even with wait=0, an idle device needs a moment to answer. */
  const uint64_t shortest = UNIPOOL_SECOND / 20;
  uint64_t wait = unipool_option_value(UNIPOOL_OPTION_WAIT);
  if (wait > longest) wait = longest;
  return unipool_now() + (wait > shortest ? wait : shortest);
}

bool unipool_wait_pause(uint64_t deadline, unsigned *round) {
  if (unipool_now() >= deadline) return false;
  if (++*round < BUSY_ROUNDS) {
    sched_yield();
  } else {
    long pause = *round * 100L;
    nanosleep(&(struct timespec){.tv_nsec = pause < LONGEST_PAUSE ? pause : LONGEST_PAUSE}, NULL);
  }
  return true;
}

static CUresult poll_event(CUevent event, uint64_t deadline) {
  CUresult result;
  unsigned round = 0;
  do {
    result = unipool_cuda.event_query(event);
  } while (result == CUDA_ERROR_NOT_READY && unipool_wait_pause(deadline, &round));
  return result;
}

CUresult unipool_wait_stream(unipool_stream stream, uint64_t deadline) {
  CUevent event;
  CUresult result = unipool_cuda.event_create(&event, CU_EVENT_DISABLE_TIMING);
  if (result) return result;
  result = unipool_cuda.event_record(event, stream);
  if (!result) result = poll_event(event, deadline);
  /* The driver counts a synchronization as having seen the frees, and a query not. */
  if (!result) result = unipool_cuda.event_sync(event);
  unipool_cuda.event_destroy(event);
  return result;
}

bool unipool_thread_start(void *(*run)(void *), void *argument) {
  sigset_t all;
  sigset_t before;
  pthread_t thread;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  bool started = !pthread_create(&thread, NULL, run, argument);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (started) pthread_detach(thread);
  return started;
}

/* cuCtxSynchronize has no time limit, so it runs on a thread that the waiter can walk away from. */
typedef struct errand {
  CUcontext context;
  _Atomic CUresult result;
  atomic_int holders;
} errand;

static void let_go(errand *job) {
  if (--job->holders == 0) free(job);
}

static void *synchronize(void *argument) {
  errand *job = argument;
  unipool_scope scope;
  CUresult result = unipool_scope_enter(&scope, job->context);
  if (!result) {
    result = unipool_cuda.context_sync();
    unipool_scope_leave(&scope);
  }
  job->result = result;
  let_go(job);
  return NULL;
}

/* Polling first means that a stuck device leaves no thread behind in the driver. */
static CUresult poll_context(CUcontext context, uint64_t deadline) {
  CUevent event;
  CUresult result = unipool_cuda.event_create(&event, CU_EVENT_DISABLE_TIMING);
  if (result) return result;
  result = unipool_cuda.context_record(context, event);
  if (!result) result = poll_event(event, deadline);
  unipool_cuda.event_destroy(event);
  return result;
}

CUresult unipool_wait_context(CUcontext context, uint64_t deadline) {
  CUresult result = unipool_cuda.context_record ? poll_context(context, deadline) : CUDA_SUCCESS;
  if (result) return result;
  errand *job = malloc(sizeof *job);
  if (!job) return CUDA_ERROR_NOT_READY;
  *job = (errand){context, CUDA_ERROR_NOT_READY, 2};
  if (!unipool_thread_start(synchronize, job)) job->holders = 1;
  unsigned round = 0;
  while (job->holders == 2 && unipool_wait_pause(deadline, &round)) {
  }
  result = job->result;
  let_go(job);
  return result;
}
