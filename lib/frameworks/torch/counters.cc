#include "lib/frameworks/torch/counters.h"

#include <algorithm>
#include <mutex>
#include <thread>

namespace unipool {
namespace {

// The indices of a StatArray.
enum : size_t { kAll, kSmall, kLarge, kTypes };

constexpr StatArray DeviceStats::*kCounted[] = {
    &DeviceStats::allocation, &DeviceStats::allocated_bytes, &DeviceStats::requested_bytes};
constexpr StatArray DeviceStats::*kReported[] = {
    &DeviceStats::allocation, &DeviceStats::allocated_bytes, &DeviceStats::requested_bytes,
    &DeviceStats::reserved_bytes};

inline void apply(StatArray::value_type &stat, int64_t change) {
  change > 0 ? stat.increase(change) : stat.decrease(-change);
}

}  // namespace

inline void Counters::SpinLock::lock() {
  while (locked.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
}

inline void Counters::SpinLock::unlock() { locked.store(false, std::memory_order_release); }

bool Counters::change(size_t size, int64_t sign) {
  std::lock_guard<SpinLock> held(lock_);
  for (size_t type : {kAll, is_small(size) ? kSmall : kLarge}) {
    apply(own_.allocation[type], sign);
    apply(own_.allocated_bytes[type], sign * rounded(size));
    apply(own_.requested_bytes[type], sign * static_cast<int64_t>(size));
  }
  return own_.allocated_bytes[kAll].current - native_.allocated_bytes[kAll].current <=
         own_.reserved_bytes[kAll].current - native_.reserved_bytes[kAll].current;
}

bool Counters::note_native(const DeviceStats &native) {
  std::lock_guard<SpinLock> held(lock_);
  for (size_t type = 0; type < kTypes; type++) {
    for (auto field : kCounted) {
      apply((own_.*field)[type], (native.*field)[type].current - (native_.*field)[type].current);
    }
  }
  bool resized = native.reserved_bytes[kAll].current != native_.reserved_bytes[kAll].current;
  native_ = native;
  return resized;
}

// Reserved memory is what torch's tensors hold plus whatever the pool could give them, so that
// free + reserved - allocated is what torch can still get while others hold memory.
Counters::Totals Counters::note_idle(uint64_t idle) {
  std::lock_guard<SpinLock> held(lock_);
  for (size_t type = 0; type < kTypes; type++) {
    int64_t reserved = own_.allocated_bytes[type].current - native_.allocated_bytes[type].current +
                       native_.reserved_bytes[type].current +
                       (type == kSmall ? 0 : static_cast<int64_t>(idle));
    apply(own_.reserved_bytes[type], reserved - own_.reserved_bytes[type].current);
  }
  return {own_.allocated_bytes[kAll].current, own_.reserved_bytes[kAll].current};
}

void Counters::note_retries(uint64_t since_start) {
  std::lock_guard<SpinLock> held(lock_);
  retries_ = std::max(retries_, static_cast<int64_t>(since_start));
}

void Counters::count_failure() {
  std::lock_guard<SpinLock> held(lock_);
  own_.num_ooms++;
}

DeviceStats Counters::read() {
  std::lock_guard<SpinLock> held(lock_);
  DeviceStats stats = native_;
  for (auto field : kReported) stats.*field = own_.*field;
  stats.active = own_.allocation;
  stats.active_bytes = own_.allocated_bytes;
  // The native allocator's own failures do not count, since unipool frees memory and tries again.
  stats.num_ooms = own_.num_ooms;
  stats.num_alloc_retries = retries_ - retries_at_reset_;
  return stats;
}

void Counters::reset(bool peaks) {
  std::lock_guard<SpinLock> held(lock_);
  for (auto field : kReported) {
    for (auto &stat : own_.*field) peaks ? stat.reset_peak() : stat.reset_accumulated();
  }
  if (peaks) return;
  own_.num_ooms = 0;
  retries_at_reset_ = retries_;
}

}  // namespace unipool
