// The private pools of graphs and MemPools, which the native allocator keeps: which allocations
// they are asking for, and which of them lend memory when the shared pool has none.
#pragma once

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <functional>
#include <set>

#include "lib/torch/graph_pools.h"

namespace unipool {

class PrivatePools {
 public:
  using Filter = std::function<bool(cudaStream_t)>;

  enum Destination { kOrdinary, kSharedSegments, kAnySegments };

  PrivatePools(CUDAAllocator *native, GraphPools &graphs) : native_(native), graphs_(graphs) {}

  bool capturing() const { return captures_; }

  // So the stream is alive, even if it was made elsewhere.
  bool captures_on(cudaStream_t stream) {
    if (C10_LIKELY(!captures_)) return false;
    std::lock_guard<std::mutex> held(captured_lock_);
    return captured_.count(stream);
  }

  // A graph opens its route on the current stream just before it begins to capture, so its filter
  // does not yet accept that stream. A MemPool's does. A conditional node reopens the route in
  // mid-capture.
  void open(DeviceIndex device, MempoolId_t id, Filter filter) {
    cudaStream_t stream = c10::cuda::getCurrentCUDAStream(device).stream();
    bool for_capture = !filter(stream) || is_capturing(stream);
    bool from_shared_pool = graphs_.open({device, id}, filter, for_capture);
    std::lock_guard<std::mutex> held(lock_);
    abandoned_.erase({device, id});
    routes_.push_back({{device, id}, std::move(filter), stream, for_capture, from_shared_pool});
    if (for_capture) note_capture(stream, true);
    routes_open_++;
  }

  void close(DeviceIndex device, MempoolId_t id) {
    std::unique_lock<std::mutex> held(lock_);
    if (abandoned_.erase({device, id})) return;
    auto route = find({device, id});
    if (route != routes_.end()) {
      if (route->for_capture) {
        note_capture(route->stream, false);
        unipool_adapter_note_capture(device);
      }
      routes_.erase(route);
      routes_open_--;
    }
    held.unlock();
    native_->endAllocateToPool(device, id);
    sweep();
  }

  void release(DeviceIndex device, MempoolId_t id) {
    native_->releasePool(device, id);
    graphs_.released({device, id});
    sweep();
  }

  // The native allocator frees no segment while a route is open.
  void sweep() {
    if (graphs_.sweep_due() && !routes_open_) graphs_.sweep();
  }

  // Older PyTorches leave a failed capture's route open, and then never empty their cache again.
  void close_failed_capture() {
    std::unique_lock<std::mutex> held(lock_);
    auto route = std::find_if(routes_.begin(), routes_.end(), [](const Route &each) {
      return each.for_capture &&
             each.stream == c10::cuda::getCurrentCUDAStream(each.pool.first).stream() &&
             !each.filter(each.stream);
    });
    if (route == routes_.end()) return;
    Pool pool = route->pool;
    held.unlock();
    close(pool.first, pool.second);
    held.lock();
    abandoned_.insert(pool);
  }

  Destination destination_of(const unipool_request &request) {
    if (C10_LIKELY(!routes_open_)) return kOrdinary;
    Destination found = kOrdinary;
    std::lock_guard<std::mutex> held(lock_);
    for (const Route &route : routes_) {
      if (route.pool.first != request.device || !route.filter(request.stream)) continue;
      if (!route.from_shared_pool) return kAnySegments;
      found = kSharedSegments;
    }
    return found;
  }

  void set_lending(DeviceIndex device, MempoolId_t id, bool lends) {
    std::lock_guard<std::mutex> held(lock_);
    lenders_.erase({device, id});
    if (lends) lenders_.insert({device, id});
  }

  // Calls `take` with this thread routed to each lender in turn, until it gives a block.
  void *borrow(int device, const std::function<void *()> &take) {
    for (const Pool &lender : lenders_at_rest()) {
      if (lender.first != device) continue;
      native_->beginAllocateToPool(lender.first, lender.second,
                                   [own = std::this_thread::get_id()](cudaStream_t) {
                                     return own == std::this_thread::get_id();
                                   });
      auto end = c10::make_scope_exit([&] {
        native_->endAllocateToPool(lender.first, lender.second);
        native_->releasePool(lender.first, lender.second);
      });
      if (void *ptr = take()) return ptr;
    }
    return nullptr;
  }

 private:
  using Pool = PrivatePool;

  struct Route {
    Pool pool;
    Filter filter;
    cudaStream_t stream;  // the one that was current when it opened
    bool for_capture;
    bool from_shared_pool;
  };

  void note_capture(cudaStream_t stream, bool begins) {
    std::lock_guard<std::mutex> held(captured_lock_);
    begins ? captured_.insert(stream) : captured_.erase(captured_.find(stream));
    captures_ = static_cast<int>(captured_.size());
  }

  std::vector<Route>::iterator find(const Pool &pool) {
    return std::find_if(routes_.begin(), routes_.end(),
                        [&](const Route &route) { return route.pool == pool; });
  }

  // The native allocator allows a pool one route at a time.
  std::set<Pool> lenders_at_rest() {
    std::lock_guard<std::mutex> held(lock_);
    std::set<Pool> lenders = lenders_;
    for (const Route &route : routes_) lenders.erase(route.pool);
    return lenders;
  }

  CUDAAllocator *const native_;
  GraphPools &graphs_;
  std::atomic<int> routes_open_{0};
  std::atomic<int> captures_{0};
  std::mutex captured_lock_;
  std::multiset<cudaStream_t> captured_;
  std::mutex lock_;  // no free takes it
  std::vector<Route> routes_;
  std::set<Pool> abandoned_;  // closed on PyTorch's behalf, which may yet ask to close them
  std::set<Pool> lenders_;
};

}  // namespace unipool
