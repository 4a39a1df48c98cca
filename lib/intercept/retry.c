/* Calls that go to the driver as they are. One that finds no memory is retried after a trim. */
#include <stdint.h>

#include "lib/intercept/calls.h"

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

/* The implicit allocations: calls in which the driver takes device memory for itself. That is for
 * code, which it loads on first use, for the kernels' stacks, and for its own objects.
 * X(name, how many arguments to pass on). Each has only ever had one set of parameters.
 * A graph's launch is left out, since part of it may have run before it fails. */
#define CALLS(X)                                             \
  X(cuLaunchKernel, 11)                                      \
  X(cuLaunchKernelEx, 6)                                     \
  X(cuLaunchCooperativeKernel, 10)                           \
  X(cuModuleLoad, 6)                                         \
  X(cuModuleLoadData, 6)                                     \
  X(cuModuleLoadDataEx, 6)                                   \
  X(cuModuleLoadFatBinary, 6)                                \
  X(cuModuleGetFunction, 6)                                  \
  X(cuLibraryLoadData, 8)                                    \
  X(cuLibraryGetKernel, 6)                                   \
  X(cuLibraryGetModule, 6)                                   \
  X(cuLibraryGetGlobal, 6)                                   \
  X(cuKernelGetFunction, 6)                                  \
  X(cuKernelGetAttribute, 6)                                 \
  X(cuKernelSetAttribute, 6)                                 \
  X(cuFuncLoad, 6)                                           \
  X(cuFuncGetAttribute, 6)                                   \
  X(cuFuncSetCacheConfig, 6)                                 \
  X(cuFuncSetAttribute, 6)                                   \
  X(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 6) \
  X(cuOccupancyMaxActiveClusters, 6)                         \
  X(cuCtxSetLimit, 6)                                        \
  X(cuStreamCreate, 6)                                       \
  X(cuStreamCreateWithPriority, 6)                           \
  X(cuEventCreate, 6)                                        \
  X(cuGraphUpload, 6)                                        \
  X(cuGraphInstantiateWithFlags, 6)                          \
  X(cuGraphInstantiateWithParams, 6)

/* Each argument takes one word on x86-64 and AArch64. The first six are in registers, so it does
 * no harm to pass on more of those than a call has. */
#define WORDS_6(type) type a, type b, type c, type d, type e, type f
#define WORDS_8(type) WORDS_6(type), type g, type h
#define WORDS_10(type) WORDS_8(type), type i, type j
#define WORDS_11(type) WORDS_10(type), type k

/* The driver tries only once to load a kernel's code at a launch, and then calls its error unknown.
 * Programs look for the first answer, which names the cause. */
static CUresult keep_cause(CUresult second) {
  return second == CUDA_ERROR_UNKNOWN ? CUDA_ERROR_OUT_OF_MEMORY : second;
}

#define DEFINE_FORM(name, count)                                                              \
  static CUresult (*_Atomic original_##name)(WORDS_##count(uintptr_t));                       \
  static CUresult retried_##name(WORDS_##count(uintptr_t)) {                                  \
    CUresult result = original_##name(WORDS_##count());                                       \
    return unipool_made_room(result) ? keep_cause(original_##name(WORDS_##count())) : result; \
  }
#define DEFINE_FORMS(name, count) DEFINE_FORM(name, count) DEFINE_FORM(name##_ptsz, count)
CALLS(DEFINE_FORMS)

__extension__ static const struct {
  const char *name;
  struct {
    void *entry;
    void *original;
  } forms[2];
} calls[] = {
#define FORM(name) \
  { retried_##name, (void *)&original_##name }
#define ROW(name, count) {#name, {FORM(name), FORM(name##_ptsz)}},
    CALLS(ROW)};

int unipool_implicit_call(const char *symbol, bool *is_per_thread) {
  for (int call = 0; call < (int)(sizeof calls / sizeof *calls); call++) {
    if (unipool_is_form_of(symbol, calls[call].name, is_per_thread)) return call;
  }
  return -1;
}

void *unipool_implicit_entry(int call, bool is_per_thread, void *function) {
  *(void *_Atomic *)calls[call].forms[is_per_thread].original = function;
  return calls[call].forms[is_per_thread].entry;
}
