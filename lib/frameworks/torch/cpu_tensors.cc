// PyTorch's allocator of ordinary CPU tensors, on the host pool or on a managed one.
#include "lib/frameworks/torch/pinned.h"

#if UNIPOOL_TORCH_HAS_HOST_ALLOCATOR
#include <c10/core/CPUAllocator.h>

#include "lib/frameworks/torch/regions.h"

namespace unipool {
namespace {

// An ordinary tensor must not fail for want of a GPU, so it falls back on ordinary memory.
class CpuTensors final : public c10::Allocator {
 public:
  // With no `pinned`, the tensors are managed memory.
  static void install(Pinned *pinned, unipool_owner owner) {
    if (instance_) return;
    instance_ = new CpuTensors(pinned, owner);
    check(unipool_adapter_host_copy_for_children());
    for (int priority = 0; priority <= UINT8_MAX && c10::GetCPUAllocator() != instance_;
         priority++) {
      c10::SetCPUAllocator(instance_, priority);
    }
  }

  c10::DataPtr allocate(size_t size) override {
    void *ptr = size && !unavailable_ ? take(size) : nullptr;
    if (!ptr) ptr = native_->raw_allocate(size);
    return {ptr, ptr, deleter, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return deleter; }

  void copy_data(void *to, const void *from, size_t size) const override {
    default_copy_data(to, from, size);
  }

 private:
  CpuTensors(Pinned *pinned, unipool_owner owner) : pinned_(pinned), owner_(owner) {}

  void *take(size_t size) {
    void *ptr = nullptr;
    unipool_status status = UNIPOOL_OK;
    if (pinned_) {
      status = pinned_->take(&ptr, size, unipool_adapter_host_alloc_if_room);
    } else {
      OutsideRegion outside(owner_);  // the CPU cannot reach a region's pages
      int device = 0;
      status = unipool_adapter_current_device(&device);
      if (!status) status = unipool_alloc_as(&ptr, size, device, UNIPOOL_NO_STREAM, owner_);
    }
    if (status == UNIPOOL_UNAVAILABLE) unavailable_ = true;
    return ptr;
  }

  // A forked child does not free its parent's blocks. Memory from before the install comes here
  // too, by way of raw_deallocate.
  static void deleter(void *ptr) {
    if (!ptr) return;
    bool ours = instance_->pinned_ ? Pinned::try_free(ptr) : try_free_managed(ptr);
    if (!ours && !unipool_adapter_inherited(ptr)) instance_->native_->raw_deallocate(ptr);
  }

  static bool try_free_managed(void *ptr) {
    unipool_block_info freed = {};
    unipool_adapter_free(ptr, UNIPOOL_NO_STREAM, &freed);
    return freed.ptr;
  }

  static inline CpuTensors *instance_ = nullptr;
  c10::Allocator *const native_ = c10::GetCPUAllocator();
  Pinned *const pinned_;
  const unipool_owner owner_;
  std::atomic<bool> unavailable_{false};
};

}  // namespace

extern "C" UNIPOOL_API unipool_status unipool_torch_install_cpu_tensors(unipool_owner owner,
                                                                        bool pinned) {
  return guarded([&] { CpuTensors::install(pinned ? &Pinned::install(owner) : nullptr, owner); });
}

}  // namespace unipool
#endif
