/* As Python ends, it frees the frames of daemon threads, which may still be in an operator. So an
 * atexit function closes this gate first. Py_IsInitialized covers a module loaded after that. */
#include "lib/python/native/parts.h"

#include <pthread.h>
#include <sched.h>

static atomic_int inside;
static atomic_bool closed;

static void forget_other_threads(void) { inside = 0; }

__attribute__((constructor)) static void watch_forks(void) {
  pthread_atfork(NULL, NULL, forget_other_threads);
}

bool gate_enter(void) {
  inside++;
  if (!closed && Py_IsInitialized()) return true;
  inside--;
  return false;
}

void gate_leave(void) { inside--; }

static PyObject *close_gate(PyObject *module, PyObject *unused) {
  (void)module;
  (void)unused;
  closed = true;
  PyThreadState *thread = PyEval_SaveThread();
  while (inside) sched_yield();
  PyEval_RestoreThread(thread);
  Py_RETURN_NONE;
}

bool gate_prepare(void) {
  static PyMethodDef closer = {"close_gate", close_gate, METH_NOARGS, NULL};
  PyObject *module = PyImport_ImportModule("atexit");
  PyObject *result =
      module ? PyObject_CallMethod(module, "register", "N", PyCFunction_New(&closer, NULL)) : NULL;
  Py_XDECREF(module);
  Py_XDECREF(result);
  return result != NULL;
}
