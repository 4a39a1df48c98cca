/* CuPy's allocator, as a Python extension: malloc(size) -> cupy.cuda.MemoryPointer. It uses the C
 * functions that CuPy's modules export to each other, so no Python code runs on the way. */
#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include "lib/core/adapter.h"

/* cupy.cuda.BaseMemory, and after it our own fields. connect() checks the layout. */
typedef struct memory {
  PyObject head;
  intptr_t ptr;
  size_t size;
  int device_id;
  PyObject *stream; /* keeps the allocating stream alive */
} memory;

enum { CUPY_ROUNDING = 512, LAST_DEFAULT_STREAM = 2 };

static struct {
  int (*device)(int skip_dispatch);
  intptr_t (*stream_of)(int device);
  PyObject *current_stream;
  PyObject *owning_stream_type;
  PyObject *pointer_type;
  PyTypeObject *memory_type;
  PyObject *pool; /* has _prepare(device) and _recover(size, status, message, attempt) */
  PyObject *zero;
  unipool_owner owner;
  uint64_t prepared; /* a bit per device */
} cupy;

/* The current stream counts as a user too, which also shows if the array is dropped in a capture.
 */
static void release(memory *self) {
  intptr_t current = cupy.stream_of(self->device_id);
  unipool_stream stream = PyErr_Occurred() ? UNIPOOL_NO_STREAM : (unipool_stream)current;
  if (unipool_adapter_try_free((void *)self->ptr, stream)) return;
  PyThreadState *thread = PyEval_SaveThread();
  unipool_status status = unipool_adapter_free((void *)self->ptr, stream, NULL);
  PyEval_RestoreThread(thread);
  if (status) PySys_FormatStderr("unipool: %s\n", unipool_last_error());
}

static void memory_dealloc(PyObject *object) {
  memory *self = (memory *)object;
  if (self->ptr) {
    PyObject *type;
    PyObject *value;
    PyObject *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    release(self);
    PyErr_Restore(type, value, traceback);
  }
  Py_XDECREF(self->stream);
  PyObject_Free(self);
  Py_DECREF(cupy.memory_type);
}

static int succeeded(PyObject *result) {
  Py_XDECREF(result);
  return result != NULL;
}

static int describe_stream(memory *self, unipool_request *request) {
  intptr_t handle = cupy.stream_of(request->device);
  if (PyErr_Occurred()) return 0;
  request->stream = (unipool_stream)handle;
  if (handle <= LAST_DEFAULT_STREAM) return 1;
  self->stream = PyObject_CallNoArgs(cupy.current_stream);
  if (!self->stream) return 0;
  /* Holding an ExternalStream does not keep its stream alive. */
  if (PyObject_TypeCheck(self->stream, (PyTypeObject *)cupy.owning_stream_type)) {
    request->lifetime = UNIPOOL_HELD;
  }
  return 1;
}

static int take(memory *self) {
  unipool_request request = {self->size, self->device_id, NULL, UNIPOOL_MORTAL, cupy.owner};
  if (!describe_stream(self, &request)) return 0;
  uint64_t device_bit = UINT64_C(1) << (request.device % UNIPOOL_MAX_DEVICES);
  if (!(cupy.prepared & device_bit)) {
    if (!succeeded(PyObject_CallMethod(cupy.pool, "_prepare", "i", request.device))) return 0;
    cupy.prepared |= device_bit;
  }
  void *ptr = unipool_adapter_try_alloc(&request);
  for (int attempt = 0; !ptr; attempt++) {
    PyThreadState *thread = PyEval_SaveThread();
    unipool_status status = unipool_adapter_alloc(&ptr, &request);
    PyEval_RestoreThread(thread);
    if (status && !succeeded(PyObject_CallMethod(cupy.pool, "_recover", "Kisi",
                                                 (unsigned long long)request.size, (int)status,
                                                 unipool_last_error(), attempt))) {
      return 0;
    }
  }
  self->ptr = (intptr_t)ptr;
  return 1;
}

static PyObject *cupy_malloc(PyObject *module, PyObject *argument) {
  (void)module;
  PyObject *index = PyNumber_Index(argument);
  if (!index) return NULL;
  size_t size = PyLong_AsSize_t(index);
  Py_DECREF(index);
  int device = PyErr_Occurred() ? -1 : cupy.device(0);
  memory *self = device < 0 ? NULL : (memory *)PyType_GenericAlloc(cupy.memory_type, 0);
  if (!self) return NULL;
  self->size =
      size > SIZE_MAX / 2 ? size : (size + CUPY_ROUNDING - 1) / CUPY_ROUNDING * CUPY_ROUNDING;
  self->device_id = device;
  PyObject *pointer = !size || take(self)
                          ? PyObject_CallFunctionObjArgs(cupy.pointer_type, self, cupy.zero, NULL)
                          : NULL;
  Py_DECREF(self);
  return pointer;
}

static int field_is(PyObject *object, const char *name, long expected) {
  PyObject *value = PyObject_GetAttrString(object, name);
  int same = value && PyLong_AsLong(value) == expected;
  Py_XDECREF(value);
  return same;
}

static int layout_fits(PyObject *base) {
  if (!field_is(base, "__basicsize__", offsetof(memory, stream)) ||
      PyType_GetFlags(cupy.memory_type) & Py_TPFLAGS_HAVE_GC) {
    return 0;
  }
  memory *sample = (memory *)PyType_GenericAlloc(cupy.memory_type, 0);
  if (!sample) return 0;
  *sample = (memory){sample->head, 1, 2, 3, NULL};
  int fits = field_is(&sample->head, "ptr", 1) && field_is(&sample->head, "size", 2) &&
             field_is(&sample->head, "device_id", 3);
  sample->ptr = 0;
  Py_DECREF(sample);
  return fits;
}

/* A capsule's name is its function's signature, so a change in CuPy is refused here. */
static int borrow(void *function, PyObject *capsule, const char *signature) {
  void *address = PyCapsule_GetPointer(capsule, signature);
  memcpy(function, &address, sizeof address);
  return address != NULL;
}

static PyObject *connect_cupy(PyObject *module, PyObject *arguments) {
  (void)module;
  PyObject *base;
  PyObject *device;
  PyObject *stream_of;
  if (!PyArg_ParseTuple(arguments, "OiOOOOOO", &cupy.pool, &cupy.owner, &base, &cupy.pointer_type,
                        &cupy.owning_stream_type, &cupy.current_stream, &device, &stream_of) ||
      !borrow(&cupy.device, device, "int (int __pyx_skip_dispatch)") ||
      !borrow(&cupy.stream_of, stream_of, "intptr_t (int)")) {
    return NULL;
  }
  Py_INCREF(arguments); /* kept for good, and with it all that is borrowed above */
  static PyType_Slot slots[] = {{Py_tp_dealloc, memory_dealloc}, {0, NULL}};
  static PyType_Spec spec = {"unipool.CuPyMemory", sizeof(memory), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  cupy.zero = PyLong_FromLong(0);
  cupy.memory_type = (PyTypeObject *)PyType_FromSpecWithBases(&spec, base);
  if (!cupy.memory_type) return NULL;
  if (layout_fits(base)) Py_RETURN_NONE;
  PyErr_SetString(PyExc_TypeError, "cupy.cuda.BaseMemory has an unknown layout");
  return NULL;
}

static PyMethodDef methods[] = {
    {"connect", connect_cupy, METH_VARARGS, "Gives the allocator the parts of CuPy that it needs."},
    {"malloc", cupy_malloc, METH_O, "Allocates from the shared pool, on CuPy's current stream."},
    {NULL, NULL, 0, NULL}};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_cupy_allocator",
                                        .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__cupy_allocator(void) { return PyModule_Create(&definition); }
