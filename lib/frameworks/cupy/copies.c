/* Takes over the copies that CuPy's MemoryPointer makes between device pointers. They leave the
 * direction to cudaMemcpy, which between GPUs with no peer access works only for plain memory. */
#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include <link.h>
#include <stdbool.h>

enum { ANY_DIRECTION = 4 /* cudaMemcpyDefault */ };

static struct {
  PyObject *(*copy)(intptr_t, intptr_t, size_t, int kind, int skip_dispatch);
  PyObject *(*copy_async)(intptr_t, intptr_t, size_t, int kind, intptr_t stream, int skip_dispatch);
} cupy;

static PyObject *replacement;

static PyObject *copy(intptr_t to, intptr_t from, size_t size, int kind, int skip_dispatch) {
  return kind == ANY_DIRECTION ? PyObject_CallFunction(replacement, "nnn", to, from, size)
                               : cupy.copy(to, from, size, kind, skip_dispatch);
}

static PyObject *copy_async(intptr_t to, intptr_t from, size_t size, int kind, intptr_t stream,
                            int skip_dispatch) {
  return kind == ANY_DIRECTION ? PyObject_CallFunction(replacement, "nnnn", to, from, size, stream)
                               : cupy.copy_async(to, from, size, kind, stream, skip_dispatch);
}

typedef struct search {
  uintptr_t neighbour; /* a variable of the module */
  uintptr_t value;
  uintptr_t *found;
} search;

static int search_variables(struct dl_phdr_info *library, size_t size, void *argument) {
  (void)size;
  search *wanted = argument;
  for (int index = 0; index < library->dlpi_phnum; index++) {
    const ElfW(Phdr) *part = &library->dlpi_phdr[index];
    uintptr_t start = library->dlpi_addr + part->p_vaddr;
    if (part->p_type != PT_LOAD || wanted->neighbour - start >= part->p_memsz) continue;
    uintptr_t *end = (uintptr_t *)((start + part->p_memsz) / sizeof *end * sizeof *end);
    for (uintptr_t *word = end - 1; (uintptr_t)word >= start && !wanted->found; word--) {
      if (*word == wanted->value) wanted->found = word;
    }
    return 1;
  }
  return 0;
}

/* Cython copies each function that a module imports into a variable with no symbol, so that is
 * found by its value. A capsule's name is its function's signature. */
static bool redirect(PyObject *type, PyObject *capsule, const char *signature, void *original,
                     uintptr_t ours) {
  search wanted = {(uintptr_t)type, (uintptr_t)PyCapsule_GetPointer(capsule, signature), NULL};
  if (!wanted.value) return false;
  dl_iterate_phdr(search_variables, &wanted);
  if (!wanted.found) {
    PyErr_SetString(PyExc_ValueError, "its MemoryPointer copies in an unknown way");
    return false;
  }
  memcpy(original, &wanted.value, sizeof wanted.value);
  *wanted.found = ours;
  return true;
}

static PyObject *take_over(PyObject *module, PyObject *arguments) {
  (void)module;
  PyObject *type;
  PyObject *blocking;
  PyObject *on_a_stream;
  if (replacement) Py_RETURN_NONE;
  if (!PyArg_ParseTuple(arguments, "OOOO", &type, &blocking, &on_a_stream, &replacement))
    return NULL;
  Py_INCREF(replacement);
  if (!redirect(type, blocking,
                "PyObject *(intptr_t, intptr_t, size_t, int, int __pyx_skip_dispatch)", &cupy.copy,
                (uintptr_t)copy) ||
      !redirect(type, on_a_stream,
                "PyObject *(intptr_t, intptr_t, size_t, int, intptr_t, int __pyx_skip_dispatch)",
                &cupy.copy_async, (uintptr_t)copy_async))
    return NULL;
  Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"take_over", take_over, METH_VARARGS,
     "Takes MemoryPointer, the capsules of memcpy and memcpyAsync, and the function to call in "
     "their place. Only the first call counts."},
    {NULL, NULL, 0, NULL}};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_cupy_copies",
                                        .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__cupy_copies(void) { return PyModule_Create(&definition); }
