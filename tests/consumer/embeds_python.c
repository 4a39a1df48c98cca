/* Each side allocates, and each must see the other's bytes. */
#include <Python.h>
#include <unipool/unipool.h>

int main(void) {
  void *ptr = NULL;
  if (unipool_alloc(&ptr, 1000, 0, NULL)) return 1;
  Py_Initialize();
  int failed = PyRun_SimpleString(
      "import unipool, unipool._cupy_allocator\n"
      "print(unipool.stats().allocated, unipool.library_path())\n"
      "print(len({line.split()[-1] for line in open('/proc/self/maps') if 'libunipool' in line}))\n"
      "unipool._core.allocate(2000, 0, 0)\n");
  unipool_stats stats = {.struct_size = sizeof stats};
  if (failed || Py_FinalizeEx() || unipool_get_stats(&stats, 0)) return 1;
  printf("%llu\n", (unsigned long long)stats.allocated);
  return 0;
}
