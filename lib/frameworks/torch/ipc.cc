#include "lib/frameworks/torch/ipc.h"

#include <c10/cuda/CUDAGuard.h>

namespace unipool {

// The old block is held until the storage dies, because a graph or a DLPack view may still point
// there.
bool Ipc::move_out(c10::StorageImpl &storage, c10::DeleterFnPtr deleter, unipool_owner owner) {
  std::lock_guard<std::mutex> alone(moving_);
  unipool_block_info old;
  if (storage.data_ptr().get_deleter() != deleter ||
      native_blocks_.has_segment_at(storage.data()) ||
      !unipool_adapter_find(storage.mutable_data(), &old)) {
    return false;
  }
  c10::cuda::CUDAGuard guard(cuda(old.device));
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream().stream();
  void *ptr = native_blocks_.take({old.size, old.device, stream, UNIPOOL_STREAM_MAY_DIE, owner});
  TORCH_CHECK_WITH(OutOfMemoryError, ptr, unipool_last_error());
  c10::DataPtr moved(ptr, ptr, deleter, cuda(old.device));
  C10_CUDA_CHECK(cudaDeviceSynchronize());
  C10_CUDA_CHECK(cudaMemcpyAsync(ptr, old.ptr, old.size, cudaMemcpyDefault, stream));
  C10_CUDA_CHECK(cudaStreamSynchronize(stream));
  storage.set_data_ptr(std::move(moved)).release_context();
  statistics_.moved_out(old);
  std::lock_guard<std::mutex> held(lock_);
  moved_from_[ptr] = old.ptr;
  return true;
}

void Ipc::freeing(void *ptr) {
  std::unique_lock<std::mutex> held(lock_);
  auto old = moved_from_.extract(ptr);
  held.unlock();
  if (old) unipool_adapter_free(old.mapped(), UNIPOOL_NO_STREAM, nullptr);
}

void Ipc::collect() const {
  if (!any_shared_.load(std::memory_order_relaxed)) return;
  auto *registry = c10::FreeCudaMemoryCallbacksRegistry();
  for (const std::string &name : registry->Keys()) registry->Create(name)->Execute();
}

}  // namespace unipool
