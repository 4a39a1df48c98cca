"""Libraries that allocate by themselves, and a cache that holds the memory they need."""

from helpers import FAKE_DRIVER, MiB, use_device

from unipool import _core

DEVICE_SIZE = 2048 * MiB
WANTED = DEVICE_SIZE * 6 // 10
FULL_CACHE = FAKE_DRIVER | {"UNIPOOL_CACHE": "100%"}

LINKS_DRIVER = f"""int cuMemAlloc_v2(void *, unsigned long);
    int work(void) {{ void *ptr; return cuMemAlloc_v2(&ptr, {WANTED}); }}"""
# As a static runtime does.
LOOKS_UP_DRIVER = f"""#include <dlfcn.h>
    int work(void) {{
      int (*find)(const char *, void *, int, long, void *), (*take)(void *, long, void *);
      find = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuGetProcAddress_v2");
      find("cuMemAllocAsync", &take, 12000, 0, 0);
      void *ptr;
      return take(&ptr, {WANTED}, 0);
    }}"""
RUNTIME = """#include <dlfcn.h>
    static int (*take)(void *, unsigned long);
    void start(void) { if (!take) take = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuMemAlloc_v2"); }
    int cudaMalloc(void *ptr, unsigned long size) { return start(), take(ptr, size); }"""
LINKS_RUNTIME = f"""int cudaMalloc(void *, unsigned long);
    int work(void) {{ void *ptr; return cudaMalloc(&ptr, {WANTED}); }}"""


def fill_the_cache():
    """Call it just before the request, which needs no retry once the cache has lain idle."""
    use_device()
    _core.free(_core.allocate(WANTED, 0, 0), 0)
