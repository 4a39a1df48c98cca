/* CuPy's allocator of pinned memory, as a Python extension: malloc(size) -> PinnedMemoryPointer. */
#define Py_LIMITED_API 0x030A0000
#include <Python.h>
#include <structmember.h>

#include "lib/core/adapter.h"

enum { CUPY_ROUNDING = 512 };

typedef struct memory {
  PyObject head;
  Py_ssize_t ptr;
  Py_ssize_t size;
} memory;

static struct {
  PyTypeObject *memory_type;
  PyObject *pointer_type;
  PyObject *take_slowly; /* size -> address */
  PyObject *zero;
  unipool_owner owner;
} cupy;

static void release(memory *self) {
  void *ptr = (void *)self->ptr;
  self->ptr = self->size = 0;
  if (!ptr || unipool_adapter_host_try_free(ptr)) return;
  PyThreadState *thread = PyEval_SaveThread();
  unipool_adapter_host_drop(ptr);
  PyEval_RestoreThread(thread);
}

static PyObject *memory_free(PyObject *self, PyObject *unused) {
  (void)unused;
  release((memory *)self);
  Py_RETURN_NONE;
}

static void memory_dealloc(PyObject *self) {
  release((memory *)self);
  PyObject_Free(self);
  Py_DECREF(cupy.memory_type);
}

static PyObject *memory_int(PyObject *self) { return PyLong_FromSsize_t(((memory *)self)->ptr); }

static bool take(memory *self, size_t size) {
  void *ptr = unipool_adapter_host_try_alloc(size, cupy.owner, UNIPOOL_REUSE_IN_SIZE_CLASS);
  if (!ptr) {
    PyObject *address = PyObject_CallFunction(cupy.take_slowly, "K", (unsigned long long)size);
    if (!address) return false;
    ptr = PyLong_AsVoidPtr(address);
    Py_DECREF(address);
  }
  self->ptr = (Py_ssize_t)ptr;
  self->size = (Py_ssize_t)size;
  return true;
}

static PyObject *pinned_malloc(PyObject *pool, PyObject *argument) {
  (void)pool;
  PyObject *index = PyNumber_Index(argument);
  if (!index) return NULL;
  size_t size = PyLong_AsSize_t(index);
  Py_DECREF(index);
  memory *self = PyErr_Occurred() ? NULL : PyObject_New(memory, cupy.memory_type);
  if (!self) return NULL;
  self->ptr = self->size = 0;
  if (size < SIZE_MAX / 2) size = (size + CUPY_ROUNDING - 1) / CUPY_ROUNDING * CUPY_ROUNDING;
  PyObject *result = !size || take(self, size)
                         ? PyObject_CallFunctionObjArgs(cupy.pointer_type, self, cupy.zero, NULL)
                         : NULL;
  Py_DECREF(self);
  return result;
}

static PyObject *connect_cupy(PyObject *module, PyObject *arguments) {
  (void)module;
  PyObject *pool;
  if (!PyArg_ParseTuple(arguments, "OiOO", &pool, &cupy.owner, &cupy.pointer_type,
                        &cupy.take_slowly))
    return NULL;
  Py_INCREF(arguments); /* kept for good, and with it the objects parsed above */
  static PyMemberDef members[] = {{"ptr", T_PYSSIZET, offsetof(memory, ptr), READONLY, NULL},
                                  {"size", T_PYSSIZET, offsetof(memory, size), READONLY, NULL},
                                  {NULL, 0, 0, 0, NULL}};
  static PyMethodDef memory_methods[] = {
      {"free", memory_free, METH_NOARGS, "Returns the memory to the pool now."},
      {NULL, NULL, 0, NULL}};
  static PyType_Slot slots[] = {{Py_tp_dealloc, memory_dealloc},
                                {Py_tp_members, members},
                                {Py_tp_methods, memory_methods},
                                {Py_nb_int, memory_int},
                                {0, NULL}};
  static PyType_Spec spec = {"unipool.CuPyPinnedMemory", sizeof(memory), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  static PyMethodDef allocator = {"malloc", pinned_malloc, METH_O,
                                  "Allocates from the shared pool of pinned memory."};
  if (!(cupy.zero = PyLong_FromLong(0)) ||
      !(cupy.memory_type = (PyTypeObject *)PyType_FromSpec(&spec)))
    return NULL;
  return PyCFunction_New(&allocator, pool);
}

static PyMethodDef methods[] = {
    {"connect", connect_cupy, METH_VARARGS,
     "Takes the parts of CuPy that it needs. Returns the pool's malloc."},
    {NULL, NULL, 0, NULL}};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_cupy_pinned",
                                        .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__cupy_pinned(void) { return PyModule_Create(&definition); }
