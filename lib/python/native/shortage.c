/* Python's callbacks run on a thread of their own, for which the request waits a bounded time. The
 * requesting thread may hold a lock that the GIL's holder or the callback needs, so that calling
 * into Python there could hang it for good. */
#include "lib/python/native/parts.h"

#include <pthread.h>
#include <time.h>

#include "lib/core/adapter.h"

#define SECOND UINT64_C(1000000000)

#define LONGEST (30 * SECOND)

/* XLA holds its allocator's lock while it asks, so a callback that frees one of XLA's own arrays
 * stops until the request has failed. This is time enough to drop another framework's. */
#define LONGEST_FOR_XLA (2 * SECOND)

static PyObject *callbacks; /* a list */

/* One run at a time, so that callbacks need not be thread-safe among themselves. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed;
static struct {
  int device;
  size_t size;
  uint64_t started;
  uint64_t finished;
  bool overdue; /* so later requests do not each wait as long again */
} runs;
static _Thread_local bool is_runner;

static void reset(void) {
  pthread_condattr_t monotonic;
  pthread_condattr_init(&monotonic);
  pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
  pthread_cond_init(&changed, &monotonic);
  pthread_mutex_init(&lock, NULL);
  memset(&runs, 0, sizeof runs);
}

static void call_each(void) {
  PyObject *listed = PySequence_Tuple(callbacks);
  for (Py_ssize_t index = 0; listed && index < PyTuple_Size(listed); index++) {
    PyObject *callback = PyTuple_GetItem(listed, index);
    PyObject *result =
        PyObject_CallFunction(callback, "iK", runs.device, (unsigned long long)runs.size);
    if (!result) PyErr_WriteUnraisable(callback);
    Py_XDECREF(result);
  }
  if (!listed) PyErr_WriteUnraisable(callbacks);
  Py_XDECREF(listed);
}

static void *run(void *unused) {
  is_runner = true;
  if (gate_enter()) {
    PyGILState_STATE state = PyGILState_Ensure();
    gate_leave(); /* from here on it is like any daemon thread */
    call_each();
    PyGILState_Release(state);
  }
  pthread_mutex_lock(&lock);
  runs.finished++;
  runs.overdue = false;
  pthread_cond_broadcast(&changed);
  pthread_mutex_unlock(&lock);
  return unused;
}

static bool await_change(uint64_t deadline) {
  struct timespec until = {(time_t)(deadline / SECOND), (long)(deadline % SECOND)};
  return !runs.overdue && !pthread_cond_timedwait(&changed, &lock, &until);
}

static void run_and_wait(int device, size_t size) {
  bool for_xla = waiting_is_for("jax") || waiting_is_for("tensorflow");
  uint64_t deadline = unipool_adapter_deadline(for_xla ? LONGEST_FOR_XLA : LONGEST);
  pthread_t runner;
  pthread_mutex_lock(&lock);
  while (runs.finished < runs.started && await_change(deadline)) {
  }
  if (runs.finished == runs.started) {
    runs.device = device;
    runs.size = size;
    if (!pthread_create(&runner, NULL, run, NULL)) {
      pthread_detach(runner);
      uint64_t own = ++runs.started;
      while (runs.finished < own && await_change(deadline)) {
      }
      if (runs.finished < own) {
        runs.overdue = true;
        fputs("unipool: a request gave up waiting for an on_shortage callback\n", stderr);
      }
    }
  }
  pthread_mutex_unlock(&lock);
}

static void on_shortage(int device, size_t size, void *unused) {
  (void)unused;
  if (is_runner || !gate_enter()) return;
  gate_leave();
  PyThreadState *released = waiting_release_gil();
  if (!waiting_holds_gil()) run_and_wait(device, size);
  if (released) PyEval_RestoreThread(released);
}

PyObject *shortage_watch(PyObject *module, PyObject *list) {
  (void)module;
  if (!callbacks) {
    reset();
    pthread_atfork(NULL, NULL, reset);
    callbacks = Py_NewRef(list);
  }
  /* With no callback left, running out of memory starts no thread. */
  if (!PyObject_IsTrue(callbacks)) {
    unipool_remove_on_shortage(on_shortage, NULL);
  } else if (unipool_on_shortage(on_shortage, NULL)) {
    return PyErr_NoMemory();
  }
  Py_RETURN_NONE;
}
