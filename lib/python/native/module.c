/* What sites, tags, modules, waits and on_shortage need of Python's C API. */
#include "lib/python/native/parts.h"

static PyMethodDef methods[] = {
    {"start_lines", lines_start, METH_VARARGS,
     "Takes Python's minor version and the files' ranks."},
    {"label", labels_new, METH_VARARGS, "Holds the tag of that name, inside a label or None."},
    {"find_context", labels_find_context, METH_O, "Takes the context that it is called in."},
    {"start_marking", marks_start, METH_NOARGS, "From now on the core asks for sites and tags."},
    {"note_tag", marks_note_tag, METH_NOARGS, "XLA's own threads take up this thread's tag."},
    {"wrap_backward", marks_wrap_backward, METH_O, "Autograd's threads take the caller's mark."},
    {"start_profile", modules_start, METH_O, "Takes its caller's first argument."},
    {"watch_torch", modules_watch, METH_VARARGS,
     "Takes set_eval_frame, and what follows backward."},
    {"call_uncompiled", modules_call_uncompiled, METH_VARARGS,
     "Takes a function and its argument."},
    {"number_module", modules_number, METH_VARARGS, "Takes a module's id and its number."},
    {"classify", modules_classify, METH_VARARGS, "Takes an address, size, kind and module."},
    {"instances", modules_instances, METH_VARARGS, "Every object of either of two classes."},
    {"note_capture", modules_note_capture, METH_O, "Takes whether PyTorch is capturing a graph."},
    {"watch_shortages", shortage_watch, METH_O, "Takes the callbacks' list, after a change."},
    {"before_termination", termination_watch, METH_O, "Unless SIGTERM has a handler already."},
    {NULL, NULL, 0, NULL}};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_frames", .m_size = -1,
                                        .m_methods = methods};

PyMODINIT_FUNC PyInit__frames(void) {
  PyObject *module = PyModule_Create(&definition);
  if (module && !(gate_prepare() && labels_prepare(module) && waiting_prepare())) Py_CLEAR(module);
  return module;
}
