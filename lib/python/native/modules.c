/* Tells the profile which nn.Module and which phase of a training step each of PyTorch's blocks is
 * for. Both are read from the stack, so a module's call runs no code of ours after its first. */
#include "lib/python/native/parts.h"

enum { ROLE_BITS = 13, MODULE_BITS = 19, COMPILED_MODULE = 1 };

typedef enum role { PLAIN, MODULE, COMPILED, RECOMPUTATION, BACKWARD, OPTIMIZER } role;

/* A text in the file's name, and the function's name or NULL for any. */
static const struct {
  const char *file;
  const char *function;
  role role;
} rules[] = {
    {"torch/nn/modules/module.py", "_wrapped_call_impl", MODULE},
    {"torch/utils/checkpoint.py", "recompute_fn", RECOMPUTATION},
    {"torch/autograd/graph.py", "_engine_run_backward", BACKWARD},
    {"torch/optim/optimizer.py", "wrapper", OPTIMIZER},
    {"torch/_functorch/_aot_autograd/", NULL, COMPILED},
    {"torch/_inductor/", NULL, COMPILED},
    {"<eval_with_key>", NULL, COMPILED},
};

static CACHE(roles, ROLE_BITS);
static CACHE(numbers, MODULE_BITS); /* of modules, by address */
static atomic_bool capturing;

static PyObject *set_eval_frame;
static PyObject *after_backward;

__attribute__((noinline)) static role work_out_role(stack_frame frame, uint64_t hash) {
  stack_line line;
  if (!stack_read_line(frame, &line)) return PLAIN;
  role found = PLAIN;
  for (size_t index = 0; !found && index < sizeof rules / sizeof *rules; index++) {
    const char *function = rules[index].function;
    if (strstr(line.file, rules[index].file) && (!function || !strcmp(line.function, function)))
      found = rules[index].role;
  }
  cache_put(roles, ROLE_BITS, hash, found);
  return found;
}

static role role_of(stack_frame frame) {
  uint64_t hash = stack_code_hash(frame);
  uint32_t found;
  return cache_find(roles, ROLE_BITS, hash, &found) ? (role)found : work_out_role(frame, hash);
}

static uint32_t number_of(const PyObject *module) {
  uint32_t number = 0;
  cache_find(numbers, MODULE_BITS, unipool_hash((uintptr_t)module, 64), &number);
  return number;
}

/* The innermost frame that has a phase decides. Compiled code hides the modules inside it. */
static unipool_purpose read_stack(const PyThreadState *thread, bool in_backward) {
  unipool_phase forward = in_backward ? UNIPOOL_IN_RECOMPUTATION : UNIPOOL_IN_FORWARD;
  unipool_purpose found = {.kind = UNIPOOL_UNSETTLED};
  int depth = thread ? DEEPEST_LOOK : 0;
  for (stack_frame at = depth ? stack_innermost(thread) : (stack_frame){0};
       at.raw && !found.phase && depth--; at = stack_caller(at)) {
    switch (role_of(at)) {
      case PLAIN:
        break;
      case COMPILED:
        found.module = COMPILED_MODULE;
        break;
      case MODULE:
        if (!found.module) found.module = number_of(stack_first_argument(at));
        found.phase = (uint8_t)forward;
        break;
      case RECOMPUTATION:
        found.phase = UNIPOOL_IN_RECOMPUTATION;
        break;
      case BACKWARD:
        found.phase = UNIPOOL_IN_BACKWARD;
        break;
      case OPTIMIZER:
        found.phase = UNIPOOL_IN_OPTIMIZER;
        break;
    }
  }
  if (!found.phase && in_backward) found.phase = UNIPOOL_IN_BACKWARD;
  if (!found.phase && found.module) found.phase = UNIPOOL_IN_FORWARD;
  return found;
}

static unipool_purpose find_purpose(const char *owner, bool has_stream) {
  unipool_purpose purpose = {.kind = UNIPOOL_OTHER};
  if (strcmp(owner, "torch") != 0 || !gate_enter()) return purpose;
  unipool_purpose read = read_stack(PyGILState_GetThisThreadState(), stack_is_autograds());
  gate_leave();
  if (has_stream) return read;
  /* This is a whole segment of a private pool, which many modules share. */
  if (read.module == COMPILED_MODULE) purpose.module = COMPILED_MODULE;
  if (capturing || purpose.module) purpose.kind = UNIPOOL_GRAPHS;
  return purpose;
}

/* torch.compile would trace the function, if this thread is between two of its graphs. An error is
 * printed, and the program goes on. False for Ctrl-C or an exit, which stay raised. */
static bool call_uncompiled(PyObject *function, PyObject *argument) {
  PyObject *tracer = PyObject_CallFunctionObjArgs(set_eval_frame, Py_None, NULL);
  if (!tracer) return false;
  Py_XDECREF(PyObject_CallFunctionObjArgs(function, argument, NULL));
  if (PyErr_ExceptionMatches(PyExc_Exception)) PyErr_WriteUnraisable(function);
  PyObject *error[3];
  PyErr_Fetch(error, error + 1, error + 2);
  Py_XDECREF(PyObject_CallFunctionObjArgs(set_eval_frame, tracer, NULL));
  Py_DECREF(tracer);
  PyErr_Restore(error[0], error[1], error[2]);
  return !error[0];
}

void modules_begin_backward(void) {
  if (after_backward) unipool_adapter_note_backward(false);
}

PyObject *modules_end_backward(PyObject *result) {
  if (!after_backward) return result;
  unipool_adapter_note_backward(result != NULL);
  PyObject *error[3];
  PyErr_Fetch(error, error + 1, error + 2);
  if (call_uncompiled(after_backward, NULL)) {
    PyErr_Restore(error[0], error[1], error[2]);
    return result;
  }
  for (int part = 0; part < 3; part++) Py_XDECREF(error[part]);
  Py_XDECREF(result);
  return NULL;
}

PyObject *modules_call_uncompiled(PyObject *module, PyObject *arguments) {
  (void)module;
  PyObject *function;
  PyObject *argument;
  if (!PyArg_ParseTuple(arguments, "OO", &function, &argument)) return NULL;
  if (!call_uncompiled(function, argument)) return NULL;
  Py_RETURN_NONE;
}

PyObject *modules_watch(PyObject *module, PyObject *arguments) {
  (void)module;
  if (!PyArg_ParseTuple(arguments, "OO", &set_eval_frame, &after_backward)) return NULL;
  Py_INCREF(arguments); /* kept for good, and with it the functions */
  Py_RETURN_NONE;
}

PyObject *modules_start(PyObject *module, PyObject *first_argument) {
  (void)module;
  bool readable = stack_find_first_argument(first_argument);
  unipool_adapter_start_profile(readable ? find_purpose : NULL);
  return PyBool_FromLong(readable);
}

PyObject *modules_number(PyObject *module, PyObject *arguments) {
  (void)module;
  unsigned long long address;
  unsigned number;
  if (!PyArg_ParseTuple(arguments, "KI", &address, &number)) return NULL;
  cache_put(numbers, MODULE_BITS, unipool_hash(address, 64), number < CACHE_VALUES ? number : 0);
  Py_RETURN_NONE;
}

PyObject *modules_classify(PyObject *module, PyObject *arguments) {
  (void)module;
  unsigned long long address;
  unsigned long long size;
  int kind;
  unsigned number;
  if (!PyArg_ParseTuple(arguments, "KKiI", &address, &size, &kind, &number)) return NULL;
  unipool_adapter_classify((void *)(uintptr_t)address, size, (unipool_kind)kind, number);
  Py_RETURN_NONE;
}

/* In Python another thread could run while the list of all objects lives, and it could then not
 * resize a tuple that it is building. */
PyObject *modules_instances(PyObject *module, PyObject *arguments) {
  (void)module;
  PyTypeObject *bases[2];
  if (!PyArg_ParseTuple(arguments, "O!O!", &PyType_Type, bases, &PyType_Type, bases + 1))
    return NULL;
  PyObject *collector = PyImport_ImportModule("gc");
  PyObject *all = collector ? PyObject_CallMethod(collector, "get_objects", NULL) : NULL;
  PyObject *found = all ? PyList_New(0) : NULL;
  for (Py_ssize_t index = 0; found && index < PyList_Size(all); index++) {
    PyObject *each = PyList_GetItem(all, index);
    bool wanted = PyObject_TypeCheck(each, bases[0]) || PyObject_TypeCheck(each, bases[1]);
    if (wanted && PyList_Append(found, each)) Py_CLEAR(found);
  }
  Py_XDECREF(all);
  Py_XDECREF(collector);
  return found;
}

PyObject *modules_note_capture(PyObject *module, PyObject *begins) {
  (void)module;
  capturing = begins == Py_True;
  Py_RETURN_NONE;
}
