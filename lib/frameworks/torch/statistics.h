// Reports the pool's blocks to everything that watches PyTorch's allocator: the counters, the
// history, the profiler, the stream sanitizer and the out-of-memory observers.
#pragma once

#include <c10/core/impl/GPUTrace.h>

#include <array>
#include <mutex>

#include "lib/frameworks/torch/counters.h"
#include "lib/frameworks/torch/snapshots.h"

namespace unipool {

class Statistics {
 public:
  explicit Statistics(CUDAAllocator *native) : native_(native), history_(native) {}

  History &history() { return history_; }
  Counters &up_to_date(int device);
  void attach(OutOfMemoryObserver observer);

  // These two are on the fast path. Reading the pool's size costs driver calls, so an allocation
  // does it only when torch's tensors have outgrown the last reading.
  void allocated(const unipool_block_info &block) {
    if (C10_UNLIKELY(!devices_[block.device].counters.add(block.size))) refresh(block.device);
    if (history_.enabled()) history_.allocated(block);
    report(block, 1);
  }

  void freed(const unipool_block_info &block) {
    devices_[block.device].counters.remove(block.size);
    report(block, -1);
  }

  // A request was not served by the cache, so the core may have retried it.
  void missed(int device);
  void failed(const unipool_request &request);

  // The native allocator has allocated or freed.
  void native_changed(int device);
  void native_changed_anywhere();

  // Call it before the pool may shrink, so that the peak of reserved memory is not missed.
  void note_peaks();

 private:
  struct Device {
    Counters counters;
    std::atomic<bool> in_use{false};
    std::atomic<bool> may_have_retried{false};  // spares most readings a slow call for the count
  };

  // `sign` is 1 for an allocation and -1 for a free.
  void report(const unipool_block_info &block, int64_t sign) {
    if (C10_UNLIKELY(c10::memoryProfilingEnabled())) tell_profiler(block, sign);
    const c10::impl::PyInterpreter *sanitizer = c10::impl::GPUTrace::get_trace();
    if (C10_UNLIKELY(sanitizer)) tell_sanitizer(*sanitizer, block, sign);
  }

  void tell_profiler(const unipool_block_info &block, int64_t sign);
  static void tell_sanitizer(const c10::impl::PyInterpreter &sanitizer,
                             const unipool_block_info &block, int64_t sign);
  bool note_native(int device);
  Counters::Totals refresh(int device);

  CUDAAllocator *const native_;
  History history_;
  std::array<Device, UNIPOOL_MAX_DEVICES> devices_;
  std::mutex lock_;
  std::vector<OutOfMemoryObserver> observers_;
};

}  // namespace unipool
