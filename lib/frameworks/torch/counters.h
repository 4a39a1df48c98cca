// The figures of torch.cuda.memory_stats() for one device. They add PyTorch's blocks in the pool to
// those that the native allocator holds for graphs and MemPools, so a peak is the peak of the sum.
#pragma once

#include <atomic>

#include "lib/frameworks/torch/compat.h"

namespace unipool {

// As the native allocator counts sizes.
inline int64_t rounded(size_t size) { return static_cast<int64_t>((size + 511) / 512 * 512); }
inline bool is_small(size_t size) { return size <= 1 << 20; }

class Counters {
 public:
  struct Totals {
    int64_t allocated;
    int64_t reserved;
  };

  // Returns whether the reserved memory last noted still covers what is allocated.
  bool add(size_t size) { return change(size, 1); }
  void remove(size_t size) { change(size, -1); }

  // Returns whether the native allocator has grown or shrunk, which calls for note_idle.
  bool note_native(const DeviceStats &native);

  // Recomputes the reserved memory from the pool's idle bytes.
  Totals note_idle(uint64_t idle);

  void note_retries(uint64_t since_start);
  void count_failure();

  DeviceStats read();

  // Resets either the peaks or the accumulated figures.
  void reset(bool peaks);

 private:
  struct SpinLock {
    void lock();
    void unlock();
    std::atomic<bool> locked{false};
  };

  bool change(size_t size, int64_t sign);

  SpinLock lock_;
  DeviceStats own_;     // the sum
  DeviceStats native_;  // the native allocator's part, as last noted
  int64_t retries_ = 0;
  int64_t retries_at_reset_ = 0;
};

}  // namespace unipool
