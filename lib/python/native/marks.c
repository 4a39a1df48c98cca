/* Gives the core each allocation's mark, which is its site and tag. A framework's own thread has
 * neither, and is unknown to Python, so it takes those of the Python thread that it works for. */
#include "lib/python/native/parts.h"

/* The marks of the threads that are in backward(), and the latest of them. */
static PyObject *backward_marks;
static _Atomic uint32_t backward_mark;

/* These run work on threads that may serve any caller, so the latest caller is the best guess. */
static struct {
  const char *owner;
  _Atomic uint32_t site;
} latest[] = {{"jax", 0}, {"tensorflow", 0}};
static _Atomic uint32_t latest_tag;

static _Atomic uint32_t *latest_site_of(const char *owner) {
  for (size_t index = 0; owner && index < sizeof latest / sizeof *latest; index++) {
    if (!strcmp(owner, latest[index].owner)) return &latest[index].site;
  }
  return NULL;
}

/* Adds "(or later)" to the function's name, so that a guess does not look exact. */
static uint32_t as_guess(uint32_t number) {
  static _Thread_local uint32_t original;
  static _Thread_local uint32_t guess;
  const unipool_site *site = unipool_adapter_site(number);
  if (!site) return 0;
  if (number != original) {
    char function[UNIPOOL_FUNCTION_CAPACITY + 16];
    snprintf(function, sizeof function, "%s (or later)", site->function);
    guess = unipool_adapter_add_site(0, site->file, site->line, function);
    original = number;
  }
  return guess;
}

static uint32_t find_mark(const char *owner, bool with_site) {
  if (!gate_enter()) return 0;
  const PyThreadState *thread = PyGILState_GetThisThreadState();
  uint32_t site = thread && with_site ? lines_site(thread) : 0;
  uint32_t tag = thread ? labels_tag(thread) : 0;
  gate_leave();

  uint32_t callers = backward_mark;
  if (callers && stack_is_autograds()) {
    return unipool_mark(site || !with_site ? site : unipool_mark_site(callers),
                        tag ? tag : unipool_mark_tag(callers));
  }
  _Atomic uint32_t *latest_site = latest_site_of(owner);
  if (latest_site && !thread)
    return unipool_mark(with_site ? as_guess(*latest_site) : 0, latest_tag);
  if (latest_site) {
    atomic_store_explicit(latest_site, site, memory_order_release);
    UNIPOOL_POKE(latest_tag, tag);
  }
  return unipool_mark(site, tag);
}

PyObject *marks_start(PyObject *module, PyObject *unused) {
  (void)module;
  (void)unused;
  unipool_adapter_set_mark_provider(find_mark);
  Py_RETURN_NONE;
}

PyObject *marks_note_tag(PyObject *module, PyObject *unused) {
  (void)module;
  (void)unused;
  latest_tag = labels_tag(PyThreadState_Get());
  Py_RETURN_NONE;
}

static void note_latest_backward(void) {
  Py_ssize_t count = PyList_Size(backward_marks);
  backward_mark =
      count ? (uint32_t)PyLong_AsUnsignedLong(PyList_GetItem(backward_marks, count - 1)) : 0;
}

static PyObject *call_backward(PyObject *function, PyObject *arguments, PyObject *keywords) {
  PyObject *mark = PyLong_FromUnsignedLong(find_mark(NULL, true));
  PyObject *result = NULL;
  if (mark && !PyList_Append(backward_marks, mark)) {
    note_latest_backward();
    modules_begin_backward();
    result = PyObject_Call(function, arguments, keywords);
    Py_ssize_t index = PyList_Size(backward_marks) - 1;
    while (PyList_GetItem(backward_marks, index) != mark) index--;
    PySequence_DelItem(backward_marks, index);
    note_latest_backward();
    if (!PyList_Size(backward_marks)) result = modules_end_backward(result);
  }
  Py_XDECREF(mark);
  return result;
}

/* A wrapper in Python would be one more frame for torch.compile to trace. */
PyObject *marks_wrap_backward(PyObject *module, PyObject *function) {
  (void)module;
  static PyMethodDef wrapper = {"run_backward", (PyCFunction)(void (*)(void))call_backward,
                                METH_VARARGS | METH_KEYWORDS, NULL};
  if (!backward_marks && !(backward_marks = PyList_New(0))) return NULL;
  return PyCFunction_New(&wrapper, function);
}
