/* Calls Python before SIGTERM ends the process. A handler in Python would wait for the main thread,
 * which may be stuck in a collective, and libraries would take it for the program's own. */
#include "lib/python/native/parts.h"

#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

/* torchrun and Slurm wait 30 s before they kill. */
enum { LONGEST_SECONDS = 10 };

static PyObject *callback;
static sem_t signalled;
static pid_t watched; /* a forked child has the handler, but not the thread */

static void terminate(void) {
  signal(SIGTERM, SIG_DFL);
  kill(getpid(), SIGTERM);
}

static bool is_handled_by(void (*handler)(int)) {
  struct sigaction now;
  return !sigaction(SIGTERM, NULL, &now) && now.sa_handler == handler;
}

static void on_signal(int number) {
  (void)number;
  int interrupted = errno;
  /* A later handler may pass the signal on to this one, where it would not have to the default. */
  if (is_handled_by(on_signal)) {
    if (getpid() == watched) {
      sem_post(&signalled);
    } else {
      terminate();
    }
  }
  errno = interrupted;
}

static void *call(void *unused) {
  if (!gate_enter()) return unused;
  PyGILState_STATE state = PyGILState_Ensure();
  gate_leave();
  PyObject *result = PyObject_CallNoArgs(callback);
  if (!result) PyErr_WriteUnraisable(callback);
  terminate(); /* with the GIL, so that the program cannot end in another way first */
  PyGILState_Release(state);
  return unused;
}

static void *watch(void *unused) {
  while (sem_wait(&signalled)) {
  }
  pthread_t caller;
  struct timespec deadline = {time(NULL) + LONGEST_SECONDS, 0};
  if (!pthread_create(&caller, NULL, call, NULL)) pthread_timedjoin_np(caller, NULL, &deadline);
  terminate();
  return unused;
}

PyObject *termination_watch(PyObject *module, PyObject *function) {
  (void)module;
  if (callback || !is_handled_by(SIG_DFL)) Py_RETURN_NONE;
  callback = Py_NewRef(function);
  watched = getpid();
  sem_init(&signalled, 0, 0);
  /* The thread must take no signal that is meant for the program. */
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t watcher;
  errno = pthread_create(&watcher, NULL, watch, NULL);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (errno) return PyErr_SetFromErrno(PyExc_OSError);
  pthread_detach(watcher);
  sigaction(SIGTERM, &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_RESTART}, NULL);
  Py_RETURN_NONE;
}
