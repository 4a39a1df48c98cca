#include "lib/frameworks/torch/graph_pools.h"

#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>

#include <algorithm>

namespace unipool {

// A MemPool exists before it is first opened, so a new pool is a graph's.
bool GraphPools::open(const PrivatePool &pool, const std::function<bool(cudaStream_t)> &filter,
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

void GraphPools::checkpointed(const PrivatePool &pool) {
  std::lock_guard<std::mutex> held(lock_);
  if (auto found = known_.find(pool); found != known_.end()) found->second.checkpointed = true;
}

void GraphPools::released(const PrivatePool &pool) {
  if (users_of(pool) != 0) return;
  std::lock_guard<std::mutex> held(lock_);
  last_capture_.erase(pool);
  if (known_.count(pool)) dead_.insert(pool);
  for (const PrivatePool &dead : dead_) mark_due(dead);
}

void GraphPools::sweep() noexcept {
  std::unique_lock<std::mutex> held(lock_);
  std::set<PrivatePool> due = std::exchange(due_, {});
  any_due_ = false;
  std::set<PrivatePool> spared = maybe_still_used();
  held.unlock();
  for (const PrivatePool &pool : due) {
    try {
      if (kEmptiesOnePool ? !spared.count(pool) : spared.empty()) release_segments(pool);
      forget_if_gone(pool);
    } catch (const std::exception &) {
      put_off(pool);
    }
  }
}

// The outputs of torch.compile's replays do not own their memory, and outlive its graphs. A later
// graph may have captured an earlier one's cuBLAS workspace, which is freed with the earlier.
std::set<PrivatePool> GraphPools::maybe_still_used() const {
  uint64_t latest = 0;
  for (const auto &each : last_capture_) latest = std::max(latest, each.second);
  std::set<PrivatePool> found;
  for (const PrivatePool &pool : dead_) {
    const Known &known = known_.at(pool);
    if (known.checkpointed || latest > known.created) found.insert(pool);
  }
  return found;
}

// A graph's tensor cannot be moved for IPC, so it needs memory that can be exported. Expandable
// segments, if the program has asked for them, cannot come from another allocator.
bool GraphPools::may_share(DeviceIndex device) const {
  return !keep_plain_ && !CUDAAllocatorConfig::expandable_segments() &&
         unipool_adapter_can_export(device);
}

// Nothing if there is no such pool, which the native allocator says only by an error.
std::optional<int> GraphPools::users_of(const PrivatePool &pool) const {
  try {
    return native_->getPoolUseCount(pool.first, pool.second);
  } catch (const c10::Error &) {
    return std::nullopt;
  }
}

// A tensor may outlive its graph, and keeps its segment until it is freed.
void GraphPools::watch_frees() {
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

// The caller holds the lock.
void GraphPools::mark_due(const PrivatePool &pool) {
  due_.insert(pool);
  any_due_ = true;
}

void GraphPools::put_off(const PrivatePool &pool) {
  std::lock_guard<std::mutex> held(lock_);
  mark_due(pool);
}

// A graph's death must not wait, so two kinds of pool are left alone. In one with a block behind
// events, the native allocator would wait for those, and they may lie in another graph's capture.
// In one of plain memory, cudaFree would wait for the device.
void GraphPools::release_segments(const PrivatePool &pool) {
  std::unique_lock<std::mutex> held(lock_);
  for (const auto &[_, entry] : behind_events_) {
    if (may_concern(entry, pool.second)) return;
  }
  if (!known_.count(pool) || !known_[pool].in_shared_pool) return;
  held.unlock();
  // A conditional node closes its pool in mid-capture.
  if (is_capturing(c10::cuda::getCurrentCUDAStream(pool.first).stream())) return put_off(pool);
  c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
  statistics_.note_peaks();
  empty_pool(native_, pool.second);
  statistics_.native_changed(pool.first);
}

void GraphPools::forget_if_gone(const PrivatePool &pool) {
  if (users_of(pool)) return;
  std::lock_guard<std::mutex> held(lock_);
  dead_.erase(pool);
  known_.erase(pool);
}

}  // namespace unipool
