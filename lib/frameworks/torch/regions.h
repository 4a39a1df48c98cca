// What regions need of PyTorch: the segments of a graph that is captured in one come from there,
// and what PyTorch keeps for all of its callers stays outside.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>

#include "lib/frameworks/torch/private_pools.h"

namespace unipool {

// While it lives, this thread allocates in no region.
class OutsideRegion {
 public:
  explicit OutsideRegion(unipool_owner owner) : left_(unipool_adapter_current_region(owner)) {
    if (left_) unipool_push_region(nullptr);
  }
  OutsideRegion(const OutsideRegion &) = delete;
  OutsideRegion &operator=(const OutsideRegion &) = delete;
  ~OutsideRegion() {
    if (left_) unipool_pop_region();
  }

 private:
  const bool left_;
};

// The native allocator calls this for the segments of such a graph's pool.
class RegionSegments final : public Forwarder {
 public:
  RegionSegments(CUDAAllocator *native, unipool_owner owner) : Forwarder(native), owner_(owner) {}

  // Creates the pool, with one user, if it is new and this thread is in a region.
  bool create_if_new(DeviceIndex device, MempoolId_t id);

  // Runs `native_call`, which serves the request, and provides any segment that it asks for. NULL
  // if there is no room for one.
  void *provide_for(const unipool_request &request, c10::function_ref<void *()> native_call);

  void *raw_alloc(size_t size) override;
  void *raw_alloc_with_stream(size_t size, cudaStream_t) override { return raw_alloc(size); }
  void raw_delete(void *segment) override;

 private:
  void *take(size_t size) const;

  const unipool_owner owner_;
};

// Tells cuBLAS's workspaces and the random generators' state for graphs from ordinary tensors.
class LastingBlocks {
 public:
  // Set while Python begins a capture, which allocates nothing but that state.
  static inline thread_local bool registering_generators = false;

  // `caller` is the address in PyTorch that the allocation returns to.
  bool needs_to_leave_region(const void *caller, unipool_owner owner) {
    return C10_UNLIKELY(*regions_in_use_) && is_lasting(caller) &&
           unipool_adapter_current_region(owner);
  }

  // Natively the block would lie in `pool`, whose graphs reuse it and may replay after its free. So
  // it is kept for that pool and stream. `take` gets a new one.
  c10::DataPtr lend(const PrivatePool &pool, const unipool_request &request,
                    c10::function_ref<c10::DataPtr()> take);

  // Call it before a user leaves the pool.
  void forget_if_last(CUDAAllocator *native, const PrivatePool &pool);

 private:
  using Shared = std::shared_ptr<c10::DataPtr>;
  struct Kept {
    Shared block;
    size_t size;
    cudaStream_t stream;
  };

  struct Caller {
    const void *address;
    bool for_blas;
    const Caller *next;
  };

  bool is_lasting(const void *caller);

  const volatile bool *const regions_in_use_ = unipool_adapter_regions_in_use();
  std::atomic<const Caller *> callers_{nullptr};  // a few, which are never removed
  std::mutex lock_;
  std::map<PrivatePool, std::vector<Kept>> kept_;
};

}  // namespace unipool
