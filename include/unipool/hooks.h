/* Entry points with the signatures that other libraries dictate. A free trusts unipool's own record
 * of the block, never the size or device that it is passed. A free that returns nothing reports a
 * bad pointer on standard error. Each may wait as unipool.h says of its own calls. */
#ifndef UNIPOOL_HOOKS_H_
#define UNIPOOL_HOOKS_H_

#include <unipool/unipool.h>

#ifdef __cplusplus
extern "C" {
#endif

/* torch.cuda.memory.CUDAPluggableAllocator. PyTorch does not check for NULL, so a failure throws
 * c10::Error through the PyTorch that is loaded. Size 0 gives NULL. */
UNIPOOL_API void *unipool_torch_alloc(size_t size, int device, unipool_stream stream);
UNIPOOL_API void unipool_torch_free(void *ptr, size_t size, int device, unipool_stream stream);
/* For set_record_stream_fn. Ignores NULL and foreign pointers. */
UNIPOOL_API void unipool_torch_record_stream(void *ptr, unipool_stream stream);

/* The next two pairs get no stream, and so cannot see a capture. An allocation is ready on every
 * stream, or prints why it failed and gives NULL. A freed block is reused only after a marker. */

/* cupy.cuda.memory.CFunctionAllocator. `param` is unused. */
UNIPOOL_API void *unipool_cupy_alloc(void *param, size_t size, int device);
UNIPOOL_API void unipool_cupy_free(void *param, void *ptr, int device);

/* ONNX Runtime's gpu_external_alloc and gpu_external_free, on the current device. */
UNIPOOL_API void *unipool_onnxruntime_alloc(size_t size);
UNIPOOL_API void unipool_onnxruntime_free(void *ptr);

/* A faster gpu_external_alloc, for one device whichever is current, since ONNX Runtime does not set
 * it. Its memory is ordered on that device's legacy stream, where the CUDA provider does all its
 * work when it is given an allocator. Pair it with unipool_onnxruntime_free. NULL if `device` is
 * not from 0 to 63. Does not start CUDA. */
typedef void *(*unipool_onnxruntime_alloc_function)(size_t size);
UNIPOOL_API unipool_onnxruntime_alloc_function unipool_onnxruntime_allocator(int device);

/* Trims every device in use: PyTorch's set_reset_fn. It fits gpu_external_empty_cache too, but ONNX
 * Runtime calls that after each search for a convolution's algorithm. */
UNIPOOL_API void unipool_empty_cache(void);

/* The device memory handler of cuDSS and cuQuantum, on the current device. `context` is unused.
 * They return a unipool_status, and are ordered as unipool_alloc and unipool_free are. */
UNIPOOL_API int unipool_handler_alloc(void *context, void **ptr, size_t size,
                                      unipool_stream stream);
UNIPOOL_API int unipool_handler_free(void *context, void *ptr, size_t size, unipool_stream stream);

#ifdef __cplusplus
}
#endif

#endif /* UNIPOOL_HOOKS_H_ */
