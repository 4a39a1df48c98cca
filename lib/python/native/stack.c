/* The C API gives frames only to the holder of the GIL. But a thread that is in here runs no
 * Python, so its own frames stand still, and keep their code alive. They are read directly, as
 * faulthandler reads them, and no reference count changes. */
#include "lib/python/native/parts.h"

#include <dlfcn.h>
#include <sys/prctl.h>

enum {
  NONE = -1,
  OLDEST_MINOR = 10,
  DEALLOC_IN_TYPE = 48,
  DEATH_BITS = 12,
  LARGEST_FRAME_HEAD = 512
};

/* Byte offsets, which CPython keeps within a minor version. Each is checked before it is used. */
typedef struct frame_layout {
  int in_thread;
  int in_cframe; /* 3.11 and 3.12 reach the frame by way of a C frame */
  int caller;
  int code;
  int instruction; /* an int in 3.10, and later a pointer into the code object */
} frame_layout;

static const frame_layout layouts[] = {
    {24, NONE, 24, 32, 96}, /* 3.10 */
    {56, 8, 48, 32, 56},    /* 3.11 */
    {56, 0, 8, 0, 56},      /* 3.12 */
    {72, NONE, 8, 0, 56},   /* 3.13 */
    {72, NONE, 8, 0, 56},   /* 3.14 */
};

static frame_layout layout;
static bool learned;
static int first_argument;
static PyTypeObject *code_type;
static int code_size; /* the bytecode follows, except in 3.10 */
static int file_in_code;
static int name_in_code;

/* These only read the table of lines. 3.10 has just the first. */
static int (*address_to_line)(const PyObject *code, int offset);
static int (*address_to_location)(const PyObject *code, int offset, int *, int *, int *, int *);

/* A new code object, such as a notebook's next cell, often gets the address of one that has died.
 * A reference or a weak one would need the GIL, so deaths are counted, by a hash of the address. */
static _Atomic uint32_t deaths[1 << DEATH_BITS];
static destructor destroy_code;

static _Atomic uint32_t *deaths_at(const PyObject *code) {
  return &deaths[unipool_hash((uintptr_t)code, DEATH_BITS)];
}

static void count_and_destroy(PyObject *code) {
  UNIPOOL_BUMP(*deaths_at(code), 1);
  destroy_code(code);
}

static inline void *pointer_at(const void *base, int offset) {
  return *(void *const *)((const char *)base + offset);
}

/* 3.14 keeps flags in the lowest bits of a frame's pointers. */
static inline const PyObject *object_at(const char *raw, int offset) {
  return (PyObject *)((uintptr_t)pointer_at(raw, offset) & ~(uintptr_t)3);
}

static inline bool counts_instructions(void) { return !address_to_location; }

static inline stack_frame open_frame(const char *raw) {
  if (!raw) return (stack_frame){0};
  return (stack_frame){raw, object_at(raw, layout.code),
                       counts_instructions() ? (uintptr_t) * (const int *)(raw + layout.instruction)
                                             : (uintptr_t)pointer_at(raw, layout.instruction)};
}

stack_frame stack_innermost(const PyThreadState *thread) {
  const char *raw = pointer_at(thread, layout.in_thread);
  return open_frame(raw && layout.in_cframe != NONE ? pointer_at(raw, layout.in_cframe) : raw);
}

stack_frame stack_caller(stack_frame frame) {
  return open_frame(pointer_at(frame.raw, layout.caller));
}

uint64_t stack_code_hash(stack_frame frame) {
  uint64_t deaths_so_far = UNIPOOL_PEEK(*deaths_at(frame.code));
  return unipool_hash((uintptr_t)frame.code + (deaths_so_far << 44), 64);
}

uint64_t stack_hash(const PyThreadState *thread, int depth) {
  uint64_t hash = 0;
  for (stack_frame at = stack_innermost(thread); at.raw && depth--; at = stack_caller(at)) {
    hash = unipool_hash((hash ^ hash >> 29) + stack_code_hash(at) + at.instruction, 64);
  }
  return hash;
}

const PyObject *stack_first_argument(stack_frame frame) {
  return object_at(frame.raw, first_argument);
}

bool stack_find_first_argument(const PyObject *given) {
  const char *raw = learned ? stack_innermost(PyThreadState_Get()).raw : NULL;
  for (int offset = 0; raw && offset < LARGEST_FRAME_HEAD; offset += (int)sizeof(void *)) {
    first_argument = offset;
    if (object_at(raw, offset) == given) return true;
  }
  return false;
}

/* It runs Python too, in hooks and custom functions, so only its name identifies it. */
bool stack_is_autograds(void) {
  static const char prefix[] = "pt_autograd_";
  static _Thread_local char name[16];
  if (!*name) prctl(PR_GET_NAME, name);
  return !memcmp(name, prefix, sizeof prefix - 1);
}

/* 0 or less for a frame that has not begun, or has no line. */
static int line_number(stack_frame frame) {
  enum { UNIT = 2 };
  if (!frame.code || frame.code->ob_type != code_type) return 0;
  if (counts_instructions()) {
    int index = (int)frame.instruction;
    return index < 0 ? 0 : address_to_line(frame.code, index * UNIT);
  }
  uintptr_t offset = frame.instruction - (uintptr_t)frame.code - (uintptr_t)code_size;
  if (offset >= (uintptr_t)((const PyVarObject *)frame.code)->ob_size * UNIT) return 0;
  int line = 0;
  int unused[3];
  address_to_location(frame.code, (int)offset, &line, unused, unused + 1, unused + 2);
  return line;
}

/* Python's own encoders allocate. */
static void encode(char *to, size_t capacity, PyObject *text) {
  static const unsigned char leads[] = {0, 0xC0, 0xE0, 0xF0};
  size_t used = 0;
  for (Py_ssize_t index = 0, length = PyUnicode_GetLength(text); index < length; index++) {
    Py_UCS4 point = PyUnicode_ReadChar(text, index);
    if (!point || (point & ~0x7FFU) == 0xD800) point = '?';
    int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    if (used + (size_t)more + 1 >= capacity) break;
    to[used++] = (char)(leads[more] | point >> 6 * more);
    while (more--) to[used++] = (char)(0x80 | (point >> 6 * more & 0x3F));
  }
  to[used] = '\0';
}

bool stack_read_line(stack_frame frame, stack_line *line) {
  line->number = line_number(frame);
  if (line->number <= 0) return false;
  encode(line->file, sizeof line->file, pointer_at(frame.code, file_in_code));
  encode(line->function, sizeof line->function, pointer_at(frame.code, name_in_code));
  return true;
}

static int offset_of_field(PyObject *code, const char *name) {
  PyObject *value = PyObject_GetAttrString(code, name);
  Py_XDECREF(value);
  for (int offset = 0; value && offset < code_size; offset += (int)sizeof(void *)) {
    if (pointer_at(code, offset) == value) return offset;
  }
  return 0;
}

static bool learn_code_layout(PyObject *code) {
  code_type = Py_TYPE(code);
  PyObject *size = PyObject_GetAttrString((PyObject *)code_type, "__basicsize__");
  code_size = size ? (int)PyLong_AsLong(size) : 0;
  Py_XDECREF(size);
  address_to_line = dlsym(RTLD_DEFAULT, "PyCode_Addr2Line");
  address_to_location = dlsym(RTLD_DEFAULT, "PyCode_Addr2Location");
  destroy_code = PyType_GetSlot(code_type, Py_tp_dealloc);
  return address_to_line && (file_in_code = offset_of_field(code, "co_filename")) &&
         (name_in_code = offset_of_field(code, "co_name")) &&
         pointer_at(code_type, DEALLOC_IN_TYPE) == (void *)destroy_code;
}

bool stack_learn_layout(long minor_version) {
  size_t index = (size_t)(minor_version - OLDEST_MINOR);
  PyFrameObject *known = PyEval_GetFrame();
  if (index >= sizeof layouts / sizeof *layouts || sizeof(void *) != 8 || !known) return false;
  layout = layouts[index];
  PyObject *code = (PyObject *)PyFrame_GetCode(known);
  Py_DECREF(code); /* the frame keeps it */
  if (!learn_code_layout(code)) return false;
  stack_frame read = stack_innermost(PyThreadState_Get());
  if (read.code != code || line_number(read) != PyFrame_GetLineNumber(known)) return false;
  *(destructor *)((char *)code_type + DEALLOC_IN_TYPE) = count_and_destroy;
  return learned = true;
}
