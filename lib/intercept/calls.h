/* What each routed driver call does. One that is not for unipool goes on to the driver. */
#ifndef UNIPOOL_INTERCEPT_CALLS_H_
#define UNIPOOL_INTERCEPT_CALLS_H_

#include <string.h>

#include "lib/core/cuda/cuda_abi.h"
#include "lib/intercept/callers.h"

/* The driver's own functions, all set before a library gets any replacement for one. They are not
 * the core's, which exist only once it has started the driver. */
typedef struct unipool_originals {
  CUresult (*_Atomic alloc)(CUdeviceptr *, size_t);
  CUresult (*_Atomic alloc_async)(CUdeviceptr *, size_t, CUstream);
  CUresult (*_Atomic alloc_from_pool)(CUdeviceptr *, size_t, CUmemoryPool, CUstream);
  CUresult (*_Atomic alloc_pitched)(CUdeviceptr *, size_t *, size_t, size_t, unsigned);
  CUresult (*_Atomic create_array)(void *, const void *);
  CUresult (*_Atomic create_3d_array)(void *, const void *);
  CUresult (*_Atomic create_mipmap)(void *, const void *, unsigned);
  CUresult (*_Atomic create_pages)(void *, size_t, const void *, unsigned long long);
  CUresult (*_Atomic free)(CUdeviceptr);
  CUresult (*_Atomic free_async)(CUdeviceptr, CUstream);
  CUresult (*_Atomic destroy_context)(CUcontext);
  CUresult (*_Atomic reset_device)(CUdevice);
  CUresult (*_Atomic current_pool)(CUmemoryPool *, CUdevice);
  CUresult (*_Atomic pool_get)(CUmemoryPool, CUmemPool_attribute, void *);
  CUresult (*_Atomic pool_set)(CUmemoryPool, CUmemPool_attribute, void *);
  CUresult (*_Atomic pool_set_access)(CUmemoryPool, const CUmemAccessDesc *, size_t);
  CUresult (*_Atomic pool_trim)(CUmemoryPool, size_t);
  CUresult (*_Atomic look_up)(const char *, void **, int, cuuint64_t);
  CUresult (*_Atomic look_up_v2)(const char *, void **, int, cuuint64_t, void *);
} unipool_originals;

extern unipool_originals unipool_original;

/* blocks.c: stream-ordered memory, which comes from the cache. A free takes any memory. */
CUresult unipool_routed_alloc_async(unipool_caller *caller, CUdeviceptr *ptr, size_t size,
                                    CUstream stream);
CUresult unipool_routed_alloc_from_pool(unipool_caller *caller, CUdeviceptr *ptr, size_t size,
                                        CUmemoryPool pool, CUstream stream);
CUresult unipool_routed_free(CUdeviceptr ptr);
CUresult unipool_routed_free_async(const unipool_caller *caller, CUdeviceptr ptr, CUstream stream);

/* plain.c: plain memory, which is only counted. */
CUresult unipool_routed_alloc(unipool_caller *caller, CUdeviceptr *ptr, size_t size);
CUresult unipool_routed_destroy_context(CUcontext context);
CUresult unipool_routed_reset_device(CUdevice device);

/* pools.c: to a routed caller, a device's default pool is another name for its shared one. */
CUresult unipool_routed_pool_get(const unipool_caller *caller, CUmemoryPool pool,
                                 CUmemPool_attribute which, void *value);
CUresult unipool_routed_pool_set(unipool_caller *caller, CUmemoryPool pool,
                                 CUmemPool_attribute which, void *value);
CUresult unipool_routed_pool_set_access(CUmemoryPool pool, const CUmemAccessDesc *access,
                                        size_t count);
CUresult unipool_routed_pool_trim(CUmemoryPool pool, size_t keep);

/* Whether `symbol` is `name`, or its form for code in which the NULL stream is the thread's own. */
static inline bool unipool_is_form_of(const char *symbol, const char *name, bool *is_per_thread) {
  size_t length = strlen(name);
  if (strncmp(symbol, name, length) != 0) return false;
  *is_per_thread = !strcmp(symbol + length, "_ptsz");
  return *is_per_thread || !symbol[length];
}

/* Whether a call is worth making again. It trims every device, since the call's stream or
 * descriptor may name any. */
static inline bool unipool_made_room(CUresult result) {
  return result == CUDA_ERROR_OUT_OF_MEMORY && !unipool_adapter_trim_devices();
}

/* retry.c: the driver's own memory, not counted. */
CUresult unipool_retried_alloc(CUdeviceptr *ptr, size_t size);
CUresult unipool_retried_alloc_async(CUdeviceptr *ptr, size_t size, CUstream stream);
CUresult unipool_retried_alloc_from_pool(CUdeviceptr *ptr, size_t size, CUmemoryPool pool,
                                         CUstream stream);
CUresult unipool_retried_alloc_pitched(CUdeviceptr *ptr, size_t *pitch, size_t width, size_t height,
                                       unsigned element_size);
CUresult unipool_retried_create_array(void *array, const void *shape);
CUresult unipool_retried_create_3d_array(void *array, const void *shape);
CUresult unipool_retried_create_mipmap(void *array, const void *shape, unsigned levels);
CUresult unipool_retried_create_pages(void *handle, size_t size, const void *properties,
                                      unsigned long long flags);

/* The number of a call in which the driver allocates implicitly, such as a launch, or -1. A name
 * that ends in "_ptsz" sets `is_per_thread`. */
int unipool_implicit_call(const char *symbol, bool *is_per_thread);

/* What to call in place of `function`, which a lookup of that call has found. */
void *unipool_implicit_entry(int call, bool is_per_thread, void *function);

/* These need the driver to have started, and start no device. */
CUmemoryPool unipool_default_pool(int device); /* NULL if it has none */
int unipool_device_sharing(CUmemoryPool pool); /* -1 for a pool of the program's own */

#endif /* UNIPOOL_INTERCEPT_CALLS_H_ */
