/* What sites, tags, waits and on_shortage need of Python's C API. */
#include "lib/python/native/parts.h"

static PyMethodDef methods[] = {
    {"start_lines", lines_start, METH_VARARGS,
     "Takes Python's minor version and the files' ranks."},
    {"label", labels_new, METH_VARARGS, "Holds the tag of that name, inside a label or None."},
    {"find_context", labels_find_context, METH_O, "Takes the context that it is called in."},
    {"start_marking", marks_start, METH_NOARGS, "From now on the core asks for sites and tags."},
    {"note_tag", marks_note_tag, METH_NOARGS, "XLA's own threads take up this thread's tag."},
    {"wrap_backward", marks_wrap_backward, METH_O, "Autograd's threads take the caller's mark."},
    {"watch_shortages", shortage_watch, METH_O, "Takes the callbacks' list, after a change."},
    {NULL, NULL, 0, NULL}};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_frames", .m_size = -1,
                                        .m_methods = methods};

PyMODINIT_FUNC PyInit__frames(void) {
  PyObject *module = PyModule_Create(&definition);
  if (module && !(gate_prepare() && labels_prepare(module) && waiting_prepare())) Py_CLEAR(module);
  return module;
}
