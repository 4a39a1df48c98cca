/* Hooks for libraries whose signatures need only translating. */
#include <unipool/hooks.h>

#include "lib/core/adapter.h"
#include "lib/core/message.h"

static void report(unipool_status status) {
  if (status) unipool_warn("%s", unipool_last_error());
}

static unipool_status alloc_for(const char *name, void **ptr, size_t size, int device,
                                unipool_stream stream) {
  unipool_request request = {size, device, stream, UNIPOOL_MORTAL, 0};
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

void unipool_onnxruntime_free(void *ptr) {
  report(unipool_adapter_free(ptr, UNIPOOL_NO_STREAM, NULL));
}

void unipool_empty_cache(void) { report(unipool_trim(UNIPOOL_ALL_DEVICES)); }

int unipool_handler_alloc(void *context, void **ptr, size_t size, unipool_stream stream) {
  (void)context;
  return (int)alloc_on_current_device("handler", ptr, size, stream);
}

int unipool_handler_free(void *context, void *ptr, size_t size, unipool_stream stream) {
  (void)context;
  (void)size;
  return (int)unipool_free(ptr, stream);
}
