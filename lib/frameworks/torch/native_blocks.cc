#include "lib/frameworks/torch/native_blocks.h"

namespace unipool {

void *NativeBlocks::take(const unipool_request &request) {
  void *ptr = region_segments_.provide_for(request, [&] { return plain_segments_.take(request); });
  // A pool that graphs share keeps its segments in their region, whoever allocates from it.
  unipool_status status = unipool_adapter_check_awake(ptr);
  if (status) native_->raw_delete(ptr);
  statistics_.native_changed(request.device);
  check(status);
  return ptr;
}

void *NativeBlocks::take_cached(const unipool_request &request) {
  void *ptr = plain_segments_.take_cached(request);
  statistics_.native_changed(request.device);
  return ptr;
}

void *NativeBlocks::take_uncached(const unipool_request &request) {
  void *ptr = take_plain(request, [&](void **to) {
    cudaError_t error = cudaMalloc(to, request.size);
    if (error == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      C10_THROW_ERROR(OutOfMemoryError, "cudaMalloc failed");
    }
    C10_CUDA_CHECK(error);
  });
  std::lock_guard<std::mutex> held(lock_);
  if (ptr) uncached_.insert(ptr);
  return ptr;
}

void NativeBlocks::free(void *ptr) {
  std::unique_lock<std::mutex> held(lock_);
  bool uncached = uncached_.erase(ptr);
  held.unlock();
  if (uncached) {
    unipool_adapter_forget_plain(ptr);
    C10_CUDA_CHECK(cudaFree(ptr));
  } else {
    native_->raw_delete(ptr);
    statistics_.native_changed_anywhere();
  }
}

void NativeBlocks::record_stream(const c10::DataPtr &data, c10::cuda::CUDAStream stream) {
  std::unique_lock<std::mutex> held(lock_);
  if (uncached_.count(data.get())) return;  // cudaFree waits for every stream
  held.unlock();
  // The native allocator ignores a pointer that lacks its deleter. With no context, this DataPtr
  // frees nothing.
  native_->recordStream(c10::DataPtr(data.get(), nullptr, native_->raw_deleter(), data.device()),
                        stream);
}

}  // namespace unipool
