#include "lib/frameworks/torch/ipc.h"

namespace unipool {

// PyTorch takes a handle of the driver's size for the driver's own.
ShareableHandle Ipc::handle_of(const void *ptr, const unipool_location &found) {
  cudaIpcMemHandle_t handle;
  if (cudaIpcGetMemHandle(&handle, found.segment) != cudaSuccess) {
    cudaGetLastError();
    TORCH_CHECK(false,
                "this memory of unipool's has no CUDA IPC handle; set UNIPOOL_POOL=plain, or "
                "allocate the tensor in a torch.cuda.MemPool");
  }
  return {static_cast<const char *>(ptr) - static_cast<const char *>(found.segment),
          std::string(handle.reserved, sizeof handle.reserved)};
}

void Ipc::collect() const {
  if (!any_shared_.load(std::memory_order_relaxed)) return;
  auto *registry = c10::FreeCudaMemoryCallbacksRegistry();
  for (const std::string &name : registry->Keys()) registry->Create(name)->Execute();
}

}  // namespace unipool
