/* Hooks for libraries whose signatures need only translating. */
#include <unipool/hooks.h>

#include "lib/core/adapter.h"
#include "lib/core/support/message.h"

static void report(unipool_status status) {
  if (status) unipool_warn("%s", unipool_last_error());
}

static unipool_status alloc_for(const char *name, void **ptr, size_t size, int device,
                                unipool_stream stream) {
  unipool_request request = {size, device, stream, UNIPOOL_STREAM_MAY_DIE, 0, false};
  UNIPOOL_TRY(unipool_get_owner(&request.owner, name));
  return unipool_adapter_alloc(ptr, &request);
}

static unipool_status alloc_on_current_device(const char *name, void **ptr, size_t size,
                                              unipool_stream stream) {
  int device;
  UNIPOOL_TRY(unipool_adapter_current_device(&device));
  return alloc_for(name, ptr, size, device, stream);
}

void *unipool_cupy_alloc(void *param, size_t size, int device) {
  (void)param;
  void *ptr = NULL;
  report(alloc_for("cupy", &ptr, size, device, UNIPOOL_NO_STREAM));
  return ptr;
}

void unipool_cupy_free(void *param, void *ptr, int device) {
  (void)param;
  (void)device;
  report(unipool_adapter_free(ptr, UNIPOOL_NO_STREAM, NULL));
}

void *unipool_onnxruntime_alloc(size_t size) {
  void *ptr = NULL;
  report(alloc_on_current_device("onnxruntime", &ptr, size, UNIPOOL_NO_STREAM));
  return ptr;
}

__attribute__((noinline)) static void *onnxruntime_alloc_on(int device, size_t size) {
  static _Atomic unipool_owner known; /* kept, since finding it costs more than a cache hit */
  unipool_request request = {size, device, NULL, UNIPOOL_STREAM_MAY_DIE, known};
  unipool_status status = UNIPOOL_OK;
  if (!request.owner) {
    status = unipool_get_owner(&request.owner, "onnxruntime");
    if (!status) known = request.owner;
  }
  void *ptr = NULL;
  report(status ? status : unipool_adapter_alloc(&ptr, &request));
  return ptr;
}

/* The hook has no argument that could carry the device, so each device gets a function. */
#define EIGHT(X, high) \
  X(high##0) X(high##1) X(high##2) X(high##3) X(high##4) X(high##5) X(high##6) X(high##7)
#define EACH_DEVICE_IN_OCTAL(X) \
  EIGHT(X, 00)                  \
  EIGHT(X, 01) EIGHT(X, 02) EIGHT(X, 03) EIGHT(X, 04) EIGHT(X, 05) EIGHT(X, 06) EIGHT(X, 07)
#define DEFINE(device)                                   \
  static void *onnxruntime_alloc_##device(size_t size) { \
    return onnxruntime_alloc_on(device, size);           \
  }
#define LIST(device) onnxruntime_alloc_##device,
EACH_DEVICE_IN_OCTAL(DEFINE)

unipool_onnxruntime_alloc_function unipool_onnxruntime_allocator(int device) {
  static const unipool_onnxruntime_alloc_function all[UNIPOOL_MAX_DEVICES] = {
      EACH_DEVICE_IN_OCTAL(LIST)};
  return device >= 0 && device < UNIPOOL_MAX_DEVICES ? all[device] : NULL;
}

void unipool_onnxruntime_free(void *ptr) {
  report(unipool_adapter_free(ptr, UNIPOOL_NO_STREAM, NULL));
}

void unipool_empty_cache(void) { report(unipool_adapter_trim_devices()); }

int unipool_handler_alloc(void *context, void **ptr, size_t size, unipool_stream stream) {
  (void)context;
  return (int)alloc_on_current_device("handler", ptr, size, stream);
}

int unipool_handler_free(void *context, void *ptr, size_t size, unipool_stream stream) {
  (void)context;
  (void)size;
  return (int)unipool_free(ptr, stream);
}
