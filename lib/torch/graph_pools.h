// The private pools of graphs: where their segments come from, and giving those up when the last
// graph has died. The native allocator would keep them until its own cache is emptied, and where a
// program may count on that, so do we.
#pragma once

#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>

#include <algorithm>
#include <map>
#include <set>

#include "lib/torch/books.h"
#include "lib/torch/pool_segments.h"

namespace unipool {

using PrivatePool = std::pair<DeviceIndex, MempoolId_t>;

class GraphPools {
 public:
  GraphPools(CUDAAllocator *native, PoolSegments &source, Books &books)
      : native_(native), source_(source), books_(books) {}

  // NCCL registers the segments that a tracker reports, which takes plain memory.
  void keep_plain() { keep_plain_ = true; }

  // Opens the native allocator's route, and says whether the segments come from the shared pool. A
  // MemPool exists before its first route does, so a new pool is a graph's.
  bool open(const PrivatePool &pool, const std::function<bool(cudaStream_t)> &filter,
            bool for_capture) {
    auto [device, id] = pool;
    bool is_new = !users_of(pool);
    bool shared = is_new && may_share(device) && create_pool(native_, device, id, source_);
    native_->beginAllocateToPool(device, id, filter);
    if (shared) native_->releasePool(device, id);
    std::call_once(started_, [&] { watch_frees(); });
    std::lock_guard<std::mutex> held(lock_);
    if (is_new) known_[pool] = {shared, captures_ + for_capture};
    if (for_capture) last_capture_[pool] = ++captures_;
    dead_.erase(pool);
    auto found = known_.find(pool);
    return found != known_.end() && found->second.in_shared_pool;
  }

  void checkpointed(const PrivatePool &pool) {
    std::lock_guard<std::mutex> held(lock_);
    if (auto found = known_.find(pool); found != known_.end()) found->second.checkpointed = true;
  }

  void released(const PrivatePool &pool) {
    if (users_of(pool) != 0) return;
    std::lock_guard<std::mutex> held(lock_);
    last_capture_.erase(pool);
    if (known_.count(pool)) dead_.insert(pool);
    for (const PrivatePool &dead : dead_) mark_due(dead);
  }

  bool sweep_due() const { return any_due_.load(std::memory_order_relaxed); }

  // No route may be open. It runs in destructors, so a failure is left to the next sweep.
  void sweep() noexcept {
    std::unique_lock<std::mutex> held(lock_);
    std::set<PrivatePool> due = std::exchange(due_, {});
    any_due_ = false;
    std::set<PrivatePool> spared = maybe_still_used();
    held.unlock();
    for (const PrivatePool &pool : due) {
      try {
        if (kEmptiesOnePool ? !spared.count(pool) : spared.empty()) give_up(pool);
        forget_if_gone(pool);
      } catch (const std::exception &) {
        put_off(pool);
      }
    }
  }

 private:
  struct Known {
    bool in_shared_pool;
    uint64_t born;  // as a count of captures
    bool checkpointed = false;
  };

  // The outputs of torch.compile's replays do not own their memory, and outlive its graphs. A later
  // graph may have captured an earlier one's cuBLAS workspace, which is freed with the earlier.
  std::set<PrivatePool> maybe_still_used() const {
    uint64_t latest = 0;
    for (const auto &each : last_capture_) latest = std::max(latest, each.second);
    std::set<PrivatePool> found;
    for (const PrivatePool &pool : dead_) {
      const Known &known = known_.at(pool);
      if (known.checkpointed || latest > known.born) found.insert(pool);
    }
    return found;
  }

  // A graph's tensor cannot be moved when it is sent, so it needs memory that can be exported.
  // Expandable segments, which the program has asked for, cannot have a source.
  bool may_share(DeviceIndex device) const {
    return !keep_plain_ && !CUDAAllocatorConfig::expandable_segments() &&
           unipool_adapter_can_export(device);
  }

  // Nothing if there is no such pool, which the native allocator says only by an error.
  std::optional<int> users_of(const PrivatePool &pool) const {
    try {
      return native_->getPoolUseCount(pool.first, pool.second);
    } catch (const c10::Error &) {
      return std::nullopt;
    }
  }

  // A tensor may outlive its graph, and keeps its segment until it is freed.
  void watch_frees() {
    native_->attachAllocatorTraceTracker([this](const TraceEntry &entry) {
      bool completed = entry.action_ == TraceEntry::FREE_COMPLETED;
      if (!completed && entry.action_ != TraceEntry::FREE_REQUESTED) return;
      std::lock_guard<std::mutex> held(lock_);
      if (!completed) {
        behind_events_.insert_or_assign(entry.addr_, entry);
        return;
      }
      behind_events_.erase(entry.addr_);
      for (const PrivatePool &pool : dead_) {
        if (pool.first == entry.device_ && may_concern(entry, pool.second)) mark_due(pool);
      }
    });
  }

  void mark_due(const PrivatePool &pool) {
    due_.insert(pool);
    any_due_ = true;
  }

  void put_off(const PrivatePool &pool) {
    std::lock_guard<std::mutex> held(lock_);
    mark_due(pool);
  }

  // The native allocator would wait for a block's events, which may lie in another's capture, and
  // cudaFree waits for the device. Natively, neither happens when a graph dies.
  void give_up(const PrivatePool &pool) {
    std::unique_lock<std::mutex> held(lock_);
    for (const auto &[_, entry] : behind_events_) {
      if (may_concern(entry, pool.second)) return;
    }
    if (!known_.count(pool) || !known_[pool].in_shared_pool) return;
    held.unlock();
    // A conditional node closes its route in mid-capture.
    if (is_capturing(c10::cuda::getCurrentCUDAStream(pool.first).stream())) return put_off(pool);
    c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
    books_.note_peaks();
    empty_pool(native_, pool.second);
    books_.native_changed(pool.first);
  }

  void forget_if_gone(const PrivatePool &pool) {
    if (users_of(pool)) return;
    std::lock_guard<std::mutex> held(lock_);
    dead_.erase(pool);
    known_.erase(pool);
  }

  CUDAAllocator *const native_;
  PoolSegments &source_;
  Books &books_;
  std::atomic<bool> keep_plain_{false};
  std::atomic<bool> any_due_{false};
  std::once_flag started_;
  std::mutex lock_;  // taken under the native allocator's
  uint64_t captures_ = 0;
  std::map<PrivatePool, uint64_t> last_capture_;  // of each live pool, MemPools included
  std::map<PrivatePool, Known> known_;
  std::set<PrivatePool> dead_;
  std::set<PrivatePool> due_;
  std::map<size_t, TraceEntry> behind_events_;  // freed blocks with recorded streams, by address
};

}  // namespace unipool
