/* Allocations that go to the driver as they are, and get the idle memory if they fail. */
#include "lib/route/calls.h"

#define RETURN_RETRIED(call)                            \
  do {                                                  \
    CUresult result = (call);                           \
    return unipool_made_room(result) ? (call) : result; \
  } while (0)

CUresult unipool_retried_alloc(CUdeviceptr *ptr, size_t size) {
  RETURN_RETRIED(unipool_original.alloc(ptr, size));
}

CUresult unipool_retried_alloc_async(CUdeviceptr *ptr, size_t size, CUstream stream) {
  RETURN_RETRIED(unipool_original.alloc_async(ptr, size, stream));
}

CUresult unipool_retried_alloc_from_pool(CUdeviceptr *ptr, size_t size, CUmemoryPool pool,
                                         CUstream stream) {
  RETURN_RETRIED(unipool_original.alloc_from_pool(ptr, size, pool, stream));
}

CUresult unipool_retried_alloc_pitched(CUdeviceptr *ptr, size_t *pitch, size_t width, size_t height,
                                       unsigned element_size) {
  RETURN_RETRIED(unipool_original.alloc_pitched(ptr, pitch, width, height, element_size));
}

CUresult unipool_retried_create_array(void *array, const void *shape) {
  RETURN_RETRIED(unipool_original.create_array(array, shape));
}

CUresult unipool_retried_create_3d_array(void *array, const void *shape) {
  RETURN_RETRIED(unipool_original.create_3d_array(array, shape));
}

CUresult unipool_retried_create_mipmap(void *array, const void *shape, unsigned levels) {
  RETURN_RETRIED(unipool_original.create_mipmap(array, shape, levels));
}

CUresult unipool_retried_create_pages(void *handle, size_t size, const void *properties,
                                      unsigned long long flags) {
  RETURN_RETRIED(unipool_original.create_pages(handle, size, properties, flags));
}
