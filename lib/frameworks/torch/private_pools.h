// Decides which allocations belong to the private pools of graphs and MemPools, which the native
// allocator keeps. A pool is open from beginAllocateToPool to endAllocateToPool, and meanwhile gets
// the allocations on the streams that its filter accepts.
#pragma once

#include <functional>
#include <set>
#include <vector>

#include "lib/frameworks/torch/graph_pools.h"

namespace unipool {

class PrivatePools {
 public:
  using Filter = std::function<bool(cudaStream_t)>;

  enum Destination {
    kOrdinary,        // no private pool
    kSharedSegments,  // a private pool whose segments come from the shared pool
    kAnySegments      // perhaps one of plain memory
  };

  PrivatePools(CUDAAllocator *native, GraphPools &graphs) : native_(native), graphs_(graphs) {}

  void open(DeviceIndex device, MempoolId_t id, Filter filter);
  void close(DeviceIndex device, MempoolId_t id);
  void release(DeviceIndex device, MempoolId_t id);

  // Older PyTorches leave a failed capture's pool open, and then never empty their cache again.
  void close_failed_capture();

  // Releases the segments of dead graphs, if that can be done now.
  void sweep();

  Destination destination_of(const unipool_request &request) {
    return C10_LIKELY(!open_count_) ? kOrdinary : ask_filters(request);
  }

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
    bool from_shared_pool;
  };

  Destination ask_filters(const unipool_request &request);
  bool is_captured(cudaStream_t stream);
  void note_capture(cudaStream_t stream, bool begins);
  std::vector<OpenPool>::iterator find(const PrivatePool &pool);
  std::set<PrivatePool> usable_on_oom();

  CUDAAllocator *const native_;
  GraphPools &graphs_;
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
