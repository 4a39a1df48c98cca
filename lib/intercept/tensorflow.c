/* TF_GPU_ALLOCATOR=unipool. TensorFlow reads that variable as it builds its first device, which is
 * the earliest that the driver may be started and asked. So its getenv is answered here. The
 * variable itself stays as it is, for child processes. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "lib/core/cuda/driver.h"
#include "lib/core/support/message.h"
#include "lib/core/support/parse.h"
#include "lib/intercept/imports.h"
#include "lib/intercept/route.h"

#define LIBRARY "libtensorflow_framework"

static bool routed;

static bool is_set(const char *variable) {
  const char *text = getenv(variable);
  uint64_t on = 0;
  return text && !unipool_parse_flag(text, &on) && on;
}

static unipool_status route(void) {
  UNIPOOL_TRY(unipool_adapter_load_options());
  if (is_set("TF_FORCE_UNIFIED_MEMORY"))
    return unipool_fail(UNIPOOL_UNSUPPORTED, "the program asks for unified memory");
  UNIPOOL_TRY(unipool_driver_start());
  for (int device = 0; device < unipool_cuda.devices; device++) {
    int has_pools = 0;
    unipool_cuda.device_attribute(&has_pools, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, device);
    if (!has_pools) return unipool_fail(UNIPOOL_UNSUPPORTED, "GPU %d has no memory pools", device);
  }
  /* Its limit holds as on its own allocator, since we cannot tell whether the program set it. The
   * Python adapter can, and may have come first. */
  if (unipool_adapter_route_taken("tensorflow")) return UNIPOOL_OK;
  return unipool_adapter_route(LIBRARY, "tensorflow", UNIPOOL_ROUTE_CAPPED_FRAMEWORK);
}

static void decide(void) {
  routed = !route();
  if (!routed) unipool_warn("TensorFlow keeps its own allocator: %s", unipool_last_error());
}

static char *answer(const char *variable) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  char *value = getenv(variable);
  if (!value || strcmp(variable, "TF_GPU_ALLOCATOR") != 0 || !strcasestr(value, "unipool"))
    return value;
  pthread_once(&once, decide);
  return routed ? "cuda_malloc_async" : NULL;
}

static void *choose_getenv(const char *symbol, const void *current, void *unused) {
  (void)current;
  (void)unused;
  return strcmp(symbol, "getenv") ? NULL : __extension__(void *) answer;
}

void unipool_adapter_serve_tensorflow(void) {
  unipool_library found;
  if (!unipool_library_find(&found, LIBRARY, &(int){0}) ||
      !unipool_library_rewrite(&found, choose_getenv, NULL)) {
    unipool_warn("TensorFlow keeps its own allocator: this build has no %s that can be routed",
                 LIBRARY);
  }
}
