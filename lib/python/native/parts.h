/* The parts of unipool._frames. An allocating thread may hold its framework's locks, for which the
 * GIL's holder may be waiting, so nothing here takes the GIL on such a thread. */
#ifndef UNIPOOL_PYTHON_NATIVE_PARTS_H_
#define UNIPOOL_PYTHON_NATIVE_PARTS_H_

#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include "lib/features/profiler/profile.h"
#include "lib/python/native/cache.h"

#pragma GCC visibility push(hidden)

/* gate.c: keeps the interpreter from ending while a thread reads it. Entering fails at exit. */
bool gate_prepare(void);
bool gate_enter(void);
void gate_leave(void);

/* stack.c: the calling thread's frames, with the GIL or without. */
typedef struct stack_frame {
  const char *raw;
  const PyObject *code;  /* in the interpreter's own frames it may be NULL, or some other object */
  uintptr_t instruction; /* stands for a place in `code` */
} stack_frame;

/* Needs the GIL and a frame. False for a Python whose frames are laid out in an unknown way. */
bool stack_learn_layout(long minor_version);
stack_frame stack_innermost(const PyThreadState *thread); /* `raw` is NULL past the outermost */
stack_frame stack_caller(stack_frame frame);

enum { DEEPEST_LOOK = 256 }; /* frames; it bounds the cost of a deep recursion */

/* Equal for equal stacks, or for frames of one function. */
uint64_t stack_hash(const PyThreadState *thread, int depth);
uint64_t stack_code_hash(stack_frame frame);

/* Needs the GIL, and a frame whose first argument is `given`. False if the layout is unknown. */
bool stack_find_first_argument(const PyObject *given);
const PyObject *stack_first_argument(stack_frame frame); /* to compare, not to follow */

/* Whether this is one of the threads that run PyTorch's backward passes. */
bool stack_is_autograds(void);

typedef struct stack_line {
  char file[UNIPOOL_FILE_CAPACITY];
  char function[UNIPOOL_FUNCTION_CAPACITY];
  int number;
} stack_line;

bool stack_read_line(stack_frame frame, stack_line *line);

/* lines.c: the user's own lines among those frames. */
PyObject *lines_start(PyObject *module, PyObject *arguments);
uint32_t lines_site(const PyThreadState *thread);

/* labels.c: the objects that hold a tag as the value of a context variable. */
bool labels_prepare(PyObject *module);
PyObject *labels_new(PyObject *module, PyObject *arguments);
PyObject *labels_find_context(PyObject *module, PyObject *context);
uint32_t labels_tag(const PyThreadState *thread);

/* modules.c: gives the profile each block's nn.Module and phase. */
PyObject *modules_start(PyObject *module, PyObject *first_argument);
PyObject *modules_watch(PyObject *module, PyObject *arguments);
PyObject *modules_call_uncompiled(PyObject *module, PyObject *arguments);
PyObject *modules_number(PyObject *module, PyObject *arguments);
PyObject *modules_classify(PyObject *module, PyObject *arguments);
PyObject *modules_instances(PyObject *module, PyObject *arguments);
PyObject *modules_note_capture(PyObject *module, PyObject *begins);
void modules_begin_backward(void);
PyObject *modules_end_backward(PyObject *result); /* passes on the result, or its exception */

/* marks.c: gives the core sites and tags, also for threads that have no frames. */
PyObject *marks_start(PyObject *module, PyObject *unused);
PyObject *marks_note_tag(PyObject *module, PyObject *unused);
PyObject *marks_wrap_backward(PyObject *module, PyObject *function);

/* waiting.c: what Python needs of a thread that waits in the core. */
bool waiting_prepare(void);
bool waiting_is_for(const char *owner);
bool waiting_holds_gil(void);
PyThreadState *waiting_release_gil(void); /* NULL if the thread has none, or must keep it */

/* shortage.c: runs Python's callbacks. */
PyObject *shortage_watch(PyObject *module, PyObject *list);

/* termination.c: runs a function before SIGTERM ends the process. */
PyObject *termination_watch(PyObject *module, PyObject *function);

#pragma GCC visibility pop

#endif /* UNIPOOL_PYTHON_NATIVE_PARTS_H_ */
