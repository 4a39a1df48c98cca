#include "lib/route/exports.h"

#include <dlfcn.h>
#include <stddef.h>

void *unipool_look_up_quietly(void *handle, const char *symbol) {
  void *function = dlsym(handle, symbol);
  if (!function) dlerror();
  return function;
}

void *unipool_driver_export(const char *symbol) {
  void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (!driver) dlerror();
  return driver ? unipool_look_up_quietly(driver, symbol) : NULL;
}
