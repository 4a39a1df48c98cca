/* CuPy's allocator, as a Python extension: malloc(size) -> cupy.cuda.MemoryPointer. It uses the C
 * functions that CuPy's modules export to each other, so no Python code runs on the way unless a
 * MemoryHook is set. */
#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include "lib/core/adapter.h"

/* cupy.cuda.BaseMemory and cupy.cuda.MemoryPointer. connect() checks both layouts. */
typedef struct memory {
  PyObject head;
  intptr_t ptr;
  size_t size;
  int device_id;
} memory;

typedef struct pointer {
  PyObject head;
  void *cython_methods;
  intptr_t ptr;
  int device_id;
  PyObject *mem;
} pointer;

/* How Cython passes an optional argument. */
typedef struct optional_device {
  int given;
  int device;
} optional_device;

enum { CUPY_ROUNDING = 512, LAST_DEFAULT_STREAM = 2 };

static struct {
  int (*device)(int skip_dispatch);
  PyObject *(*current_stream)(int skip_dispatch, optional_device *device);
  PyObject *(*hooks)(int skip_dispatch);
  PyObject *(*new_pointer)(PyTypeObject *type, PyObject *arguments, PyObject *keywords);
  PyTypeObject *pointer_type;
  PyTypeObject *memory_type;
  PyObject *null_stream;
  intptr_t null_handle;   /* what stream 0 stands for: itself, or the per-thread stream */
  PyObject *wrapped_name; /* the field of a Stream that wraps another's; None in CuPy 13 */
  PyObject *ptr_name;
  PyObject *no_arguments;
  PyObject *pool; /* has _prepare, _recover and _call_hooks */
  unipool_owner owner;
  uint64_t prepared;   /* a bit per device */
  bool hooks_expected; /* asking for a thread's hooks costs as much as a cache hit */
} cupy;

static bool succeeded(PyObject *result) {
  Py_XDECREF(result);
  return result != NULL;
}

/* Returns a reference to the thread's current stream, or NULL with an exception set. */
static PyObject *current_stream(int device, unipool_stream *handle) {
  PyObject *stream = cupy.current_stream(0, &(optional_device){1, device});
  intptr_t value = 0;
  if (stream && stream != cupy.null_stream) {
    PyObject *number = PyObject_GetAttr(stream, cupy.ptr_name);
    value = number ? PyLong_AsSsize_t(number) : -1;
    Py_XDECREF(number);
    if (value == -1) Py_CLEAR(stream);
  }
  *handle = (unipool_stream)(value ? value : cupy.null_handle);
  return stream;
}

/* A stream that CuPy only wraps may have been destroyed, even while it is the current one. */
static bool is_alive(PyObject *stream, unipool_stream handle) {
  if ((uintptr_t)handle <= LAST_DEFAULT_STREAM) return true;
  if (!PyObject_TypeCheck(stream, Py_TYPE(cupy.null_stream))) return false;
  if (cupy.wrapped_name == Py_None) return true;
  PyObject *wrapped = PyObject_GetAttr(stream, cupy.wrapped_name);
  Py_XDECREF(wrapped);
  return wrapped == Py_None;
}

static bool has_hooks(void) {
  if (!cupy.hooks_expected) return false;
  PyObject *hooks = cupy.hooks(0);
  bool any = hooks && PyObject_Size(hooks) > 0;
  Py_XDECREF(hooks);
  return any;
}

/* Runs as a `finally` clause does: an exception that is already set stays, unless a hook raises. */
static bool call_hooks(const char *event, const memory *self, intptr_t ptr, size_t asked) {
  PyObject *type;
  PyObject *value;
  PyObject *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  bool failed = type != NULL;
  if (succeeded(PyObject_CallMethod(cupy.pool, "_call_hooks", "siKKnn", event, self->device_id,
                                    (unsigned long long)asked, (unsigned long long)self->size, ptr,
                                    (intptr_t)self))) {
    PyErr_Restore(type, value, traceback);
    return !failed;
  }
  Py_XDECREF(type);
  Py_XDECREF(value);
  Py_XDECREF(traceback);
  return false;
}

/* The current stream shows whether the array is dropped in a capture. It may be unknown, as in a
 * stream callback, where CUDA answers no question. */
static void drop(void *ptr, int device) {
  unipool_stream handle;
  PyObject *stream = current_stream(device, &handle);
  if (!stream) handle = UNIPOOL_NO_STREAM;
  unipool_lifetime lifetime =
      stream && is_alive(stream, handle) ? UNIPOOL_STREAM_OUTLIVES_BLOCK : UNIPOOL_STREAM_MAY_DIE;
  PyErr_Clear();
  if (!unipool_adapter_try_drop(ptr, handle, lifetime)) {
    PyThreadState *thread = PyEval_SaveThread();
    unipool_status status = unipool_adapter_drop(ptr, handle, lifetime, NULL);
    PyEval_RestoreThread(thread);
    if (status) PySys_FormatStderr("unipool: %s\n", unipool_last_error());
  }
  Py_XDECREF(stream);
}

/* Fails only if a hook raises, and frees the block even then. */
static bool release(memory *self) {
  intptr_t ptr = self->ptr;
  if (!ptr) return true;
  self->ptr = 0;
  bool hooked = has_hooks();
  if (hooked) call_hooks("free_preprocess", self, ptr, 0);
  PyObject *type;
  PyObject *value;
  PyObject *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  drop((void *)ptr, self->device_id);
  if (!type) return !hooked || call_hooks("free_postprocess", self, ptr, 0);
  PyErr_Restore(type, value, traceback);
  return false;
}

static PyObject *memory_free(PyObject *self, PyObject *unused) {
  (void)unused;
  return release((memory *)self) ? Py_NewRef(Py_None) : NULL;
}

static void memory_dealloc(PyObject *self) {
  PyObject *type;
  PyObject *value;
  PyObject *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  if (!release((memory *)self)) PyErr_WriteUnraisable(cupy.pool);
  PyErr_Restore(type, value, traceback);
  PyObject_Free(self);
  Py_DECREF(cupy.memory_type);
}

static bool take_uncached(memory *self, const unipool_request *request) {
  void *ptr = NULL;
  for (int attempt = 0; !ptr; attempt++) {
    PyThreadState *thread = PyEval_SaveThread();
    unipool_status status = unipool_adapter_alloc(&ptr, request);
    PyEval_RestoreThread(thread);
    if (status && !succeeded(PyObject_CallMethod(cupy.pool, "_recover", "Kisi",
                                                 (unsigned long long)request->size, (int)status,
                                                 unipool_last_error(), attempt))) {
      return false;
    }
  }
  self->ptr = (intptr_t)ptr;
  return true;
}

static bool take(memory *self, bool hooked) {
  unipool_request request = {self->size, self->device_id, NULL, UNIPOOL_STREAM_MAY_DIE, cupy.owner};
  if (!succeeded(current_stream(request.device, &request.stream))) return false;
  uint64_t device_bit = UINT64_C(1) << (request.device % UNIPOOL_MAX_DEVICES);
  if (!(cupy.prepared & device_bit)) {
    if (!succeeded(PyObject_CallMethod(cupy.pool, "_prepare", "i", request.device))) return false;
    cupy.prepared |= device_bit;
  }
  self->ptr = (intptr_t)unipool_adapter_try_alloc(&request);
  if (self->ptr) return true;
  if (hooked && !call_hooks("alloc_preprocess", self, 0, 0)) return false;
  bool taken = take_uncached(self, &request);
  return hooked ? call_hooks("alloc_postprocess", self, self->ptr, 0) : taken;
}

/* Calling MemoryPointer(self, 0) would cost more than the allocation does. */
static PyObject *point_at(memory *self) {
  pointer *made = (pointer *)cupy.new_pointer(cupy.pointer_type, cupy.no_arguments, NULL);
  if (!made) return NULL;
  made->ptr = self->ptr;
  made->device_id = self->device_id;
  Py_DECREF(made->mem); /* None */
  made->mem = Py_NewRef(&self->head);
  return &made->head;
}

/* As CuPy's own, it takes the size by name too, and a number such as 1e9. SIZE_MAX on an error. */
static size_t size_among(PyObject *const *arguments, Py_ssize_t count, PyObject *names) {
  if (count + (names ? PyTuple_Size(names) : 0) != 1 ||
      (!count && PyUnicode_CompareWithASCIIString(PyTuple_GetItem(names, 0), "size"))) {
    PyErr_SetString(PyExc_TypeError, "malloc() takes one argument, size");
    return SIZE_MAX;
  }
  PyObject *given = arguments[0];
  if (PyLong_CheckExact(given)) return PyLong_AsSize_t(given);
  PyObject *whole = PyNumber_Check(given) ? PyNumber_Long(given) : PyNumber_Index(given);
  size_t size = whole ? PyLong_AsSize_t(whole) : SIZE_MAX;
  Py_XDECREF(whole);
  return size;
}

static PyObject *pool_malloc(PyObject *pool, PyObject *const *arguments, Py_ssize_t count,
                             PyObject *names) {
  (void)pool;
  size_t size = size_among(arguments, count, names);
  int device = size == SIZE_MAX && PyErr_Occurred() ? -1 : cupy.device(0);
  memory *self = device < 0 ? NULL : PyObject_New(memory, cupy.memory_type);
  if (!self) return NULL;
  self->ptr = 0;
  self->size =
      size > SIZE_MAX / 2 ? size : (size + CUPY_ROUNDING - 1) / CUPY_ROUNDING * CUPY_ROUNDING;
  self->device_id = device;
  bool hooked = has_hooks();
  bool ready = !hooked || call_hooks("malloc_preprocess", self, 0, size);
  if (ready) {
    ready = !size || take(self, hooked);
    if (hooked) ready = call_hooks("malloc_postprocess", self, self->ptr, size);
  }
  PyObject *result = ready ? point_at(self) : NULL;
  Py_DECREF(self);
  return result;
}

static bool field_is(void *object, const char *name, long expected) {
  PyObject *value = PyObject_GetAttrString(object, name);
  bool same = value && PyLong_AsLong(value) == expected;
  Py_XDECREF(value);
  return same;
}

static bool layouts_fit(PyObject *base) {
  if (!field_is(base, "__basicsize__", sizeof(memory)) ||
      !field_is(cupy.pointer_type, "__basicsize__", sizeof(pointer)) ||
      PyType_GetFlags(cupy.memory_type) & Py_TPFLAGS_HAVE_GC) {
    return false;
  }
  memory *sample = PyObject_New(memory, cupy.memory_type);
  if (!sample) return false;
  *sample = (memory){sample->head, 1, 2, 3};
  pointer *made = (pointer *)PyObject_CallFunction((PyObject *)cupy.pointer_type, "Oi", sample, 4);
  bool fit = made && made->ptr == 5 && made->device_id == 3 && made->mem == &sample->head &&
             field_is(sample, "size", 2);
  sample->ptr = 0;
  Py_XDECREF((PyObject *)made);
  Py_DECREF(sample);
  return fit;
}

/* A capsule's name is its function's signature, so a change in CuPy is refused here. */
static bool look_up(void *function, PyObject *capsules, const char *name, const char *signature) {
  PyObject *capsule = PyMapping_GetItemString(capsules, name);
  void *address = capsule ? PyCapsule_GetPointer(capsule, signature) : NULL;
  Py_XDECREF(capsule);
  memcpy(function, &address, sizeof address);
  return address != NULL;
}

static PyObject *connect_cupy(PyObject *module, PyObject *arguments) {
  (void)module;
  PyObject *base;
  PyObject *capsules;
  if (!PyArg_ParseTuple(arguments, "OiOOOnOO", &cupy.pool, &cupy.owner, &base, &cupy.pointer_type,
                        &cupy.null_stream, &cupy.null_handle, &cupy.wrapped_name, &capsules) ||
      !look_up(&cupy.device, capsules, "get_device_id", "int (int __pyx_skip_dispatch)") ||
      !look_up(&cupy.hooks, capsules, "get_memory_hooks", "PyObject *(int __pyx_skip_dispatch)") ||
      !look_up(&cupy.current_stream, capsules, "get_current_stream",
               "PyObject *(int __pyx_skip_dispatch, struct "
               "__pyx_opt_args_4cupy_4cuda_6stream_get_current_stream *__pyx_optional_args)")) {
    return NULL;
  }
  Py_INCREF(arguments); /* kept for good, and with it the objects parsed above */
  static PyMethodDef memory_methods[] = {
      {"free", memory_free, METH_NOARGS, "Returns the memory to the pool now."},
      {NULL, NULL, 0, NULL}};
  static PyType_Slot slots[] = {
      {Py_tp_dealloc, memory_dealloc}, {Py_tp_methods, memory_methods}, {0, NULL}};
  static PyType_Spec spec = {"unipool.CuPyMemory", sizeof(memory), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  static PyMethodDef allocator = {"malloc", (PyCFunction)(void (*)(void))pool_malloc,
                                  METH_FASTCALL | METH_KEYWORDS,
                                  "Allocates from the shared pool, on CuPy's current stream."};
  cupy.new_pointer = PyType_GetSlot(cupy.pointer_type, Py_tp_new);
  if (!(cupy.ptr_name = PyUnicode_InternFromString("ptr")) ||
      !(cupy.no_arguments = PyTuple_New(0)) ||
      !(cupy.memory_type = (PyTypeObject *)PyType_FromSpecWithBases(&spec, base))) {
    return NULL;
  }
  if (layouts_fit(base)) {
    return Py_BuildValue("NO", PyCFunction_New(&allocator, cupy.pool), cupy.memory_type);
  }
  PyErr_SetString(PyExc_TypeError, "CuPy's BaseMemory or MemoryPointer has an unknown layout");
  return NULL;
}

static PyObject *expect_hooks(PyObject *module, PyObject *unused) {
  (void)module;
  (void)unused;
  cupy.hooks_expected = true;
  Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"expect_hooks", expect_hooks, METH_NOARGS, "From now on each call looks for MemoryHooks."},
    {"connect", connect_cupy, METH_VARARGS,
     "Takes the parts of CuPy that it needs. Returns the pool's malloc and its memory's type."},
    {NULL, NULL, 0, NULL}};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_cupy_allocator",
                                        .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__cupy_allocator(void) { return PyModule_Create(&definition); }
