// The private pools of graphs. Their segments come from the shared pool where they can, and are
// released when the last graph has died. The native allocator would keep them until its own cache
// is emptied, and where a program may count on that, so do we.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>

#include "lib/frameworks/torch/segments.h"
#include "lib/frameworks/torch/statistics.h"

namespace unipool {

using PrivatePool = std::pair<DeviceIndex, MempoolId_t>;

class GraphPools {
 public:
  GraphPools(CUDAAllocator *native, PoolSegments &source, Statistics &statistics)
      : native_(native), source_(source), statistics_(statistics) {}

  // New pools take plain memory from now on. NCCL needs that of the segments that it registers.
  void keep_plain() { keep_plain_ = true; }

  // Has the native allocator serve from `pool` the streams that `filter` accepts. Returns whether
  // the segments come from the shared pool.
  bool open(const PrivatePool &pool, const std::function<bool(cudaStream_t)> &filter,
            bool for_capture);

  // torch.compile has saved the pool's state.
  void checkpointed(const PrivatePool &pool);

  // The pool has lost a user. With none left it is dead.
  void released(const PrivatePool &pool);

  bool sweep_due() const { return any_due_.load(std::memory_order_relaxed); }

  // Releases the segments of dead pools. No private pool may be open. It runs in destructors, so a
  // failure is left to the next sweep.
  void sweep() noexcept;

 private:
  struct Known {
    bool in_shared_pool;
    uint64_t created;  // as a count of captures
    bool checkpointed = false;
  };

  std::set<PrivatePool> maybe_still_used() const;
  bool may_share(DeviceIndex device) const;
  std::optional<int> users_of(const PrivatePool &pool) const;
  void watch_frees();
  void mark_due(const PrivatePool &pool);
  void put_off(const PrivatePool &pool);
  void release_segments(const PrivatePool &pool);
  void forget_if_gone(const PrivatePool &pool);

  CUDAAllocator *const native_;
  PoolSegments &source_;
  Statistics &statistics_;
  std::atomic<bool> keep_plain_{false};
  std::atomic<bool> any_due_{false};
  std::once_flag started_;
  std::mutex lock_;  // taken under the native allocator's
  uint64_t captures_ = 0;
  std::map<PrivatePool, uint64_t> last_capture_;  // of each live pool, MemPools included
  std::map<PrivatePool, Known> known_;
  std::set<PrivatePool> dead_;
  std::set<PrivatePool> due_;                   // for the next sweep
  std::map<size_t, TraceEntry> behind_events_;  // freed blocks with recorded streams, by address
};

}  // namespace unipool
