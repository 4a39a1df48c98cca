#include "lib/frameworks/torch/statistics.h"

namespace unipool {

Counters &Statistics::up_to_date(int device) {
  refresh(device);
  Device &own = devices_[device];
  if (own.may_have_retried.exchange(false)) own.counters.note_retries(stats_of(device).retries);
  return own.counters;
}

void Statistics::attach(OutOfMemoryObserver observer) {
  std::lock_guard<std::mutex> held(lock_);
  observers_.push_back(std::move(observer));
}

void Statistics::missed(int device) {
  devices_.at(device).may_have_retried.store(true, std::memory_order_release);
}

void Statistics::failed(const unipool_request &request) {
  unipool_stats stats = stats_of(request.device);
  Counters::Totals totals = refresh(request.device);
  devices_[request.device].counters.count_failure();
  if (history_.enabled()) history_.failed(request, stats.device_free);
  c10::reportOutOfMemoryToProfiler(static_cast<int64_t>(request.size), totals.allocated,
                                   totals.reserved, cuda(request.device));
  std::unique_lock<std::mutex> held(lock_);
  std::vector<OutOfMemoryObserver> observers = observers_;
  held.unlock();
  for (const OutOfMemoryObserver &observer : observers) {
    observer(request.device, request.size, stats.device_total, stats.device_free);
  }
}

// The driver may have taken the pool's idle memory to let the native allocator grow.
void Statistics::native_changed(int device) {
  if (note_native(device)) refresh(device);
}

void Statistics::native_changed_anywhere() {
  for (int device = 0; device < UNIPOOL_MAX_DEVICES; device++) {
    if (devices_[device].in_use) native_changed(device);
  }
}

void Statistics::note_peaks() {
  for (int device = 0; device < UNIPOOL_MAX_DEVICES; device++) {
    if (devices_[device].in_use) refresh(device);
  }
}

void Statistics::tell_profiler(const unipool_block_info &block, int64_t sign) {
  Counters::Totals totals = refresh(block.device);
  c10::reportMemoryUsageToProfiler(block.ptr, sign * rounded(block.size), totals.allocated,
                                   totals.reserved, cuda(block.device));
}

void Statistics::tell_sanitizer(const c10::impl::PyInterpreter &sanitizer,
                                const unipool_block_info &block, int64_t sign) {
  auto address = reinterpret_cast<uintptr_t>(block.ptr);
  sign > 0 ? sanitizer->trace_gpu_memory_allocation(c10::kCUDA, address)
           : sanitizer->trace_gpu_memory_deallocation(c10::kCUDA, address);
}

bool Statistics::note_native(int device) {
  DeviceStats native = native_->getDeviceStats(static_cast<DeviceIndex>(device));
  Device &own = devices_.at(device);
  own.in_use = true;
  return own.counters.note_native(native);
}

Counters::Totals Statistics::refresh(int device) {
  note_native(device);
  return devices_[device].counters.note_idle(unipool_adapter_idle_bytes(device));
}

}  // namespace unipool
