/* The plugin that TensorFlow loads. It links nothing but libc, so that it loads wherever it is put,
 * and it opens libunipool.so only if TF_GPU_ALLOCATOR asks. lib/intercept/tensorflow.c does the
 * rest.
 */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* TensorFlow's loader of devices wants an entry point, and its loader of kernels calls none. */
__attribute__((visibility("default"))) void TF_InitKernel(void) {}

__attribute__((constructor)) static void start(void) {
  const char *allocator = getenv("TF_GPU_ALLOCATOR");
  if (!allocator || !strcasestr(allocator, "unipool")) return;
  /* This finds the copy that is loaded already, or else the one beside the plugin. */
  void *library = dlopen("libunipool.so", RTLD_NOW);
  void *entry = library ? dlsym(library, "unipool_adapter_serve_tensorflow") : NULL;
  if (entry) {
    (__extension__(void (*)(void)) entry)();
  } else {
    fprintf(stderr, "unipool: TensorFlow keeps its own allocator: %s\n", dlerror());
  }
}
