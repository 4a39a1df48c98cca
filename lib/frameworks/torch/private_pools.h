// Decides which allocations belong to the private pools of graphs and MemPools, which the native
// allocator keeps. A pool is open from beginAllocateToPool to endAllocateToPool, and meanwhile gets
// the allocations on the streams that its filter accepts.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "lib/frameworks/torch/compat.h"

namespace unipool {

using PrivatePool = std::pair<DeviceIndex, MempoolId_t>;

class PrivatePools {
 public:
  using Filter = std::function<bool(cudaStream_t)>;

  explicit PrivatePools(CUDAAllocator *native) : native_(native) {}

  void open(DeviceIndex device, MempoolId_t id, Filter filter);
  void close(DeviceIndex device, MempoolId_t id);

  // Older PyTorches leave a failed capture's pool open, and then never empty their cache again.
  void close_failed_capture();

  bool serve(const unipool_request &request) {
    return C10_UNLIKELY(open_count_) && serving(request);
  }

  std::optional<PrivatePool> serving(const unipool_request &request);

  bool capturing() const { return captures_; }

  // If so, the stream is alive, even if it was made elsewhere.
  bool captures_on(cudaStream_t stream) { return C10_UNLIKELY(captures_) && is_captured(stream); }

  // A MemPool with use_on_oom serves ordinary requests that find no other room.
  void set_use_on_oom(DeviceIndex device, MempoolId_t id, bool use);

  // Calls `take` with each such pool open for this thread in turn, until it returns a block.
  void *take_on_oom(int device, c10::function_ref<void *()> take);

 private:
  struct OpenPool {
    PrivatePool pool;
    Filter filter;
    cudaStream_t stream;  // the one that was current when it opened
    bool for_capture;
  };

  bool is_captured(cudaStream_t stream);
  void note_capture(cudaStream_t stream, bool begins);
  std::vector<OpenPool>::iterator find(const PrivatePool &pool);
  std::set<PrivatePool> usable_on_oom();

  CUDAAllocator *const native_;
  std::atomic<int> open_count_{0};
  std::atomic<int> captures_{0};
  std::mutex captured_lock_;
  std::multiset<cudaStream_t> captured_;
  std::mutex lock_;  // no free takes it
  std::vector<OpenPool> open_;
  std::set<PrivatePool> abandoned_;  // closed on PyTorch's behalf, which may yet ask to close them
  std::set<PrivatePool> use_on_oom_;
};

}  // namespace unipool
