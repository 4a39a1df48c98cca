/* Picks the user's own lines from a stack, and remembers the answer by the stack's hash. Only
 * lines_start calls Python's C API. */
#include "lib/python/native/parts.h"

enum { CACHE_BITS = 15, MOST_RULES = 64, RANK_OF_OTHER_FILES = 2 };

/* The first rule whose text is in a file's name gives it its rank. A site is made of the frames of
 * the highest rank on the stack, and never of rank 0. */
static struct {
  const char *text;
  int rank;
} rules[MOST_RULES];
static int rule_count;
static atomic_bool started;

static CACHE(sites, CACHE_BITS);

static int rank_of(const char *file) {
  for (int index = 0; index < rule_count; index++) {
    if (strstr(file, rules[index].text)) return rules[index].rank;
  }
  return RANK_OF_OTHER_FILES;
}

__attribute__((noinline)) static uint32_t work_out_site(const PyThreadState *thread) {
  stack_frame chosen[UNIPOOL_DEEPEST_SITE];
  stack_line line;
  int count = 0;
  int best = 1;
  int depth = DEEPEST_LOOK;
  for (stack_frame at = stack_innermost(thread); at.raw && depth--; at = stack_caller(at)) {
    int rank = stack_read_line(at, &line) ? rank_of(line.file) : 0;
    if (rank > best) {
      best = rank;
      count = 0;
    }
    if (rank == best && count < UNIPOOL_DEEPEST_SITE) chosen[count++] = at;
  }
  uint32_t site = 0;
  while (count--) {
    stack_read_line(chosen[count], &line);
    site = unipool_adapter_add_site(site, line.file, line.number, line.function);
  }
  return site;
}

uint32_t lines_site(const PyThreadState *thread) {
  if (!started) return 0;
  uint64_t hash = stack_hash(thread, DEEPEST_LOOK);
  uint32_t site;
  if (cache_find(sites, CACHE_BITS, hash, &site)) return site;
  site = work_out_site(thread);
  cache_put(sites, CACHE_BITS, hash, site);
  return site;
}

PyObject *lines_start(PyObject *module, PyObject *arguments) {
  (void)module;
  long minor_version;
  PyObject *given;
  if (started) Py_RETURN_TRUE;
  if (!PyArg_ParseTuple(arguments, "lO!", &minor_version, &PyTuple_Type, &given)) return NULL;
  Py_INCREF(given); /* kept for good, and with it the texts */
  for (rule_count = 0; rule_count < PyTuple_Size(given) && rule_count < MOST_RULES; rule_count++) {
    PyObject *rule = PyTuple_GetItem(given, rule_count);
    if (!PyArg_ParseTuple(rule, "yi", &rules[rule_count].text, &rules[rule_count].rank))
      return NULL;
  }
  started = stack_learn_layout(minor_version);
  return PyErr_Occurred() ? NULL : PyBool_FromLong(started);
}
