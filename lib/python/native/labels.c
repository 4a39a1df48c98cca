/* A tag lives in a context variable, so that it follows threads and asyncio's tasks. The C API
 * reads one only with the GIL. But only a context's own thread changes it, and its map is
 * immutable, so the label is found there by the collector's traversal, which changes no reference
 * count. */
#include "lib/python/native/parts.h"

/* The smallest thread state, that of 3.10, has this many words. */
enum { WORDS_IN_THREAD = 35, NAME_IN_TYPE = 3 };

typedef struct label {
  PyObject head;
  uint32_t tag;
} label;

static PyTypeObject *label_type;
static atomic_int context_in_thread; /* in words; 0 until the first tag */

static void label_dealloc(PyObject *self) {
  unipool_adapter_release_tag(((label *)self)->tag);
  PyObject_Free(self);
  Py_DECREF(label_type);
}

bool labels_prepare(PyObject *module) {
  static PyType_Slot slots[] = {{Py_tp_dealloc, label_dealloc}, {0, NULL}};
  static PyType_Spec spec = {"unipool._frames.Label", sizeof(label), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  label_type = (PyTypeObject *)PyType_FromSpec(&spec);
  return label_type && !PyModule_AddObjectRef(module, "Label", (PyObject *)label_type);
}

PyObject *labels_new(PyObject *module, PyObject *arguments) {
  (void)module;
  const char *name;
  PyObject *outer;
  int region = UNIPOOL_SAME_REGION;
  if (!PyArg_ParseTuple(arguments, "yO|i", &name, &outer, &region)) return NULL;
  label *made = PyObject_New(label, label_type);
  if (!made) return NULL;
  made->tag = unipool_adapter_hold_tag(Py_TYPE(outer) == label_type ? ((label *)outer)->tag : 0,
                                       *name ? name : NULL, region);
  return &made->head;
}

static int search(PyObject *object, void *tag);

static int search_inside(PyObject *object, uint32_t *tag) {
  traverseproc traverse = PyType_GetSlot(Py_TYPE(object), Py_tp_traverse);
  return traverse(object, search, tag);
}

/* It enters only the map's own nodes. Other threads may be changing the variables' values. */
static int search(PyObject *object, void *tag) {
  PyTypeObject *type = Py_TYPE(object);
  if (type == label_type) {
    *(uint32_t *)tag = ((label *)object)->tag;
    return 1;
  }
  if (PyType_GetFlags(type) & Py_TPFLAGS_HEAPTYPE) return 0;
  return strncmp(((const char **)type)[NAME_IN_TYPE], "hamt", 4) ? 0 : search_inside(object, tag);
}

uint32_t labels_tag(const PyThreadState *thread) {
  int index = context_in_thread;
  PyObject *context = index ? ((PyObject *const *)thread)[index] : NULL;
  uint32_t tag = 0;
  if (context) search_inside(context, &tag);
  return tag;
}

PyObject *labels_find_context(PyObject *module, PyObject *context) {
  (void)module;
  PyObject *const *words = (PyObject *const *)PyThreadState_Get();
  for (int index = 0; index < WORDS_IN_THREAD && !context_in_thread; index++) {
    if (words[index] == context) context_in_thread = index;
  }
  return PyBool_FromLong(context_in_thread);
}
