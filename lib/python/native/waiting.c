/* While the core waits for the GPU, other Python threads run, and Ctrl-C ends the wait. The request
 * then fails, and Python raises KeyboardInterrupt as soon as it runs again. */
#include "lib/python/native/parts.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <time.h>

#include "lib/core/adapter.h"

static PyThreadState *(*attached_thread)(void);

/* The wait may be on one of autograd's threads, which Python tells of no signal. So a handler of
 * ours runs before Python's for as long as anyone waits. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int waiting;
static struct sigaction python_handler;
static atomic_uint interrupts;

static void on_interrupt(int number) {
  interrupts++;
  python_handler.sa_handler(number);
}

static void listen_for_interrupts(int change) {
  struct sigaction now;
  pthread_mutex_lock(&lock);
  waiting += change;
  sigaction(SIGINT, NULL, &now);
  if (now.sa_handler == on_interrupt) {
    if (!waiting) sigaction(SIGINT, &python_handler, NULL);
  } else if (waiting && now.sa_handler != SIG_DFL && now.sa_handler != SIG_IGN &&
             !(now.sa_flags & SA_SIGINFO)) {
    python_handler = now;
    now.sa_handler = on_interrupt;
    sigaction(SIGINT, &now, NULL);
  }
  pthread_mutex_unlock(&lock);
}

bool waiting_is_for(const char *owner) {
  const char *requester = unipool_adapter_requester();
  return requester && !strcmp(requester, owner);
}

bool waiting_holds_gil(void) {
  if (!gate_enter()) return false;
  PyThreadState *thread = PyGILState_GetThisThreadState();
  bool holds = thread && thread == attached_thread();
  gate_leave();
  return holds;
}

/* Taking the GIL back has no time limit, so it is released only where no lock can be held: in
 * PyTorch's requests for pool memory, some of which come with the GIL. Other callers release it
 * themselves. */
PyThreadState *waiting_release_gil(void) {
  return waiting_is_for("torch") && waiting_holds_gil() ? PyEval_SaveThread() : NULL;
}

/* Ctrl-C ends only a wait of over a second or so. A shorter one should not fail, since the
 * program's handler may mean to go on. */
static bool run_wait(bool (*step)(void *), void *argument) {
  unsigned before = interrupts;
  time_t start = time(NULL);
  bool over = false;
  listen_for_interrupts(1);
  PyThreadState *released = waiting_release_gil();
  while (!over && (interrupts == before || time(NULL) - start < 2)) over = step(argument);
  listen_for_interrupts(-1);
  if (released) PyEval_RestoreThread(released);
  return over;
}

bool waiting_prepare(void) {
  attached_thread = dlsym(RTLD_DEFAULT, "PyThreadState_GetUnchecked"); /* from 3.13 */
  if (!attached_thread) attached_thread = dlsym(RTLD_DEFAULT, "_PyThreadState_UncheckedGet");
  if (!attached_thread) {
    PyErr_SetString(PyExc_RuntimeError, "unipool needs CPython");
    return false;
  }
  unipool_adapter_set_waiter(run_wait);
  return true;
}
