#include "lib/core/cuda/driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "lib/core/adapter.h"
#include "lib/core/support/message.h"

#define LIBRARY "libcuda.so.1"

unipool_driver unipool_driver_table;
atomic_bool unipool_forked;

static pthread_mutex_t start_lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool started;

static const struct {
  const char *symbol;
  size_t offset;
  int since;
} calls[] = {
#define REQUIRED(field, symbol, parameters) {#symbol, offsetof(unipool_driver, field), 0},
#define FROM_11030(field, symbol, parameters) {#symbol, offsetof(unipool_driver, field), 11030},
#define FROM_12000(field, symbol, parameters) {#symbol, offsetof(unipool_driver, field), 12000},
#define FROM_12040(field, symbol, parameters) {#symbol, offsetof(unipool_driver, field), 12040},
    UNIPOOL_CALLS_11020(REQUIRED) UNIPOOL_CALLS_RENAMED(REQUIRED) UNIPOOL_CALLS_11030(FROM_11030)
        UNIPOOL_CALLS_12000(FROM_12000) UNIPOOL_CALLS_12040(FROM_12040)};

static void mark_forked(void) { unipool_forked = started; }

/* A child runs its handlers oldest first, and a later one may lead into this library. */
__attribute__((constructor)) static void watch_forks(void) {
  pthread_atfork(NULL, NULL, mark_forked);
}

/* Symbols come from our own handle, because some libraries export cu* stubs of their own. */
static unipool_status load_calls(void) {
  void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL);
  if (!library) return unipool_fail(UNIPOOL_UNAVAILABLE, "no NVIDIA driver: %s", dlerror());

  for (size_t i = 0; i < sizeof calls / sizeof *calls; i++) {
    void *call = unipool_cuda.version >= calls[i].since ? dlsym(library, calls[i].symbol) : NULL;
    if (!call && !calls[i].since) {
      return unipool_fail(UNIPOOL_UNAVAILABLE, "the NVIDIA driver lacks %s", calls[i].symbol);
    }
    memcpy((char *)&unipool_cuda + calls[i].offset, &call, sizeof call);
    if (i > 0) continue;
    /* The first call tells the version, which explains a missing symbol better than its name. */
    int *version = &unipool_cuda.version;
    if (unipool_cuda.get_version(version) != CUDA_SUCCESS) {
      return unipool_fail(UNIPOOL_UNAVAILABLE, "the NVIDIA driver does not tell its version");
    }
    if (*version < 11020) {
      return unipool_fail(UNIPOOL_UNAVAILABLE,
                          "the NVIDIA driver supports CUDA %d.%d, and memory pools need 11.2",
                          *version / 1000, *version % 1000 / 10);
    }
  }
  /* Only this one tells the parts of a divided device apart. */
  void *newer = dlsym(library, "cuDeviceGetUuid_v2");
  if (newer) memcpy((void *)&unipool_cuda.device_uuid, (void *)&newer, sizeof newer);
  return UNIPOOL_OK;
}

static const char *name_of(CUresult result) {
  const char *name = NULL;
  return unipool_cuda.error_name(result, &name) == CUDA_SUCCESS ? name : "an unknown error";
}

static unipool_status start(void) {
  UNIPOOL_TRY(load_calls());
  CUresult result = unipool_cuda.init(0);
  if (!result) result = unipool_cuda.device_count(&unipool_cuda.devices);
  if (result) {
    return unipool_fail(UNIPOOL_UNAVAILABLE, "no usable GPU: the driver reports %s",
                        name_of(result));
  }
  if (unipool_cuda.devices > UNIPOOL_MAX_DEVICES) unipool_cuda.devices = UNIPOOL_MAX_DEVICES;
  started = true;
  return UNIPOOL_OK;
}

unipool_status unipool_driver_start(void) {
  if (unipool_forked) {
    return unipool_fail(UNIPOOL_UNAVAILABLE,
                        "CUDA cannot be used in a child forked after it started; use spawn");
  }
  if (started) return UNIPOOL_OK;
  pthread_mutex_lock(&start_lock);
  unipool_status status = started ? UNIPOOL_OK : start();
  pthread_mutex_unlock(&start_lock);
  return status;
}

unipool_status unipool_driver_status(CUresult result, const char *doing) {
  if (result == CUDA_SUCCESS) return UNIPOOL_OK;
  unipool_status status = result == CUDA_ERROR_OUT_OF_MEMORY   ? UNIPOOL_OUT_OF_MEMORY
                          : result == CUDA_ERROR_DEINITIALIZED ? UNIPOOL_UNAVAILABLE
                                                               : UNIPOOL_DRIVER_ERROR;
  return unipool_fail(status, "the CUDA driver reported %s (%d) while %s", name_of(result),
                      (int)result, doing);
}

bool unipool_adapter_driver_present(void) { return dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL) != NULL; }

bool unipool_adapter_context_exists(void) {
  void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_NOLOAD);
  void *address = library ? dlsym(library, "cuCtxGetCurrent") : NULL;
  CUresult (*context_current)(CUcontext *);
  memcpy(&context_current, &address, sizeof address);
  CUcontext current = NULL;
  return context_current && !context_current(&current) && current;
}
