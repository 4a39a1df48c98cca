#include "lib/frameworks/torch/private_pools.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <thread>

namespace unipool {

// A graph opens its pool on the current stream just before it begins to capture, so its filter does
// not yet accept that stream. A MemPool's does. A conditional node reopens the pool in mid-capture.
void PrivatePools::open(DeviceIndex device, MempoolId_t id, Filter filter) {
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream(device).stream();
  bool for_capture = !filter(stream) || is_capturing(stream);
  native_->beginAllocateToPool(device, id, filter);
  std::lock_guard<std::mutex> held(lock_);
  abandoned_.erase({device, id});
  open_.push_back({{device, id}, std::move(filter), stream, for_capture});
  if (for_capture) note_capture(stream, true);
  open_count_++;
}

void PrivatePools::close(DeviceIndex device, MempoolId_t id) {
  std::unique_lock<std::mutex> held(lock_);
  if (abandoned_.erase({device, id})) return;
  auto found = find({device, id});
  if (found != open_.end()) {
    if (found->for_capture) {
      note_capture(found->stream, false);
      unipool_adapter_note_capture(device);
    }
    open_.erase(found);
    open_count_--;
  }
  held.unlock();
  native_->endAllocateToPool(device, id);
}

void PrivatePools::close_failed_capture() {
  std::unique_lock<std::mutex> held(lock_);
  auto found = std::find_if(open_.begin(), open_.end(), [](const OpenPool &each) {
    return each.for_capture &&
           each.stream == c10::cuda::getCurrentCUDAStream(each.pool.first).stream() &&
           !each.filter(each.stream);
  });
  if (found == open_.end()) return;
  PrivatePool pool = found->pool;
  held.unlock();
  close(pool.first, pool.second);
  held.lock();
  abandoned_.insert(pool);
}

void PrivatePools::set_use_on_oom(DeviceIndex device, MempoolId_t id, bool use) {
  std::lock_guard<std::mutex> held(lock_);
  use_on_oom_.erase({device, id});
  if (use) use_on_oom_.insert({device, id});
}

void *PrivatePools::take_on_oom(int device, c10::function_ref<void *()> take) {
  for (const PrivatePool &pool : usable_on_oom()) {
    if (pool.first != device) continue;
    native_->beginAllocateToPool(pool.first, pool.second,
                                 [own = std::this_thread::get_id()](cudaStream_t) {
                                   return own == std::this_thread::get_id();
                                 });
    auto end = c10::make_scope_exit([&] {
      native_->endAllocateToPool(pool.first, pool.second);
      native_->releasePool(pool.first, pool.second);
    });
    if (void *ptr = take()) return ptr;
  }
  return nullptr;
}

std::optional<PrivatePool> PrivatePools::serving(const unipool_request &request) {
  std::lock_guard<std::mutex> held(lock_);
  auto found = std::find_if(open_.rbegin(), open_.rend(), [&](const OpenPool &each) {
    return each.pool.first == request.device && each.filter(request.stream);
  });
  return found == open_.rend() ? std::nullopt : std::optional(found->pool);
}

bool PrivatePools::is_captured(cudaStream_t stream) {
  std::lock_guard<std::mutex> held(captured_lock_);
  return captured_.count(stream);
}

void PrivatePools::note_capture(cudaStream_t stream, bool begins) {
  std::lock_guard<std::mutex> held(captured_lock_);
  begins ? captured_.insert(stream) : captured_.erase(captured_.find(stream));
  captures_ = static_cast<int>(captured_.size());
}

std::vector<PrivatePools::OpenPool>::iterator PrivatePools::find(const PrivatePool &pool) {
  return std::find_if(open_.begin(), open_.end(),
                      [&](const OpenPool &each) { return each.pool == pool; });
}

// The native allocator does not let a pool be opened twice.
std::set<PrivatePool> PrivatePools::usable_on_oom() {
  std::lock_guard<std::mutex> held(lock_);
  std::set<PrivatePool> usable = use_on_oom_;
  for (const OpenPool &each : open_) usable.erase(each.pool);
  return usable;
}

}  // namespace unipool
