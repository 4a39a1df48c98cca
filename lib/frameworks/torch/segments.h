// The segments that the native allocator takes for graphs and MemPools, from cudaMalloc or from a
// MemPool's own allocator. The core only counts them and holds them to its limits.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <set>

#include "lib/frameworks/torch/compat.h"

namespace unipool {

class PlainSegments {
 public:
  struct Range {
    size_t start;
    size_t end;
    int device;
  };

  PlainSegments(CUDAAllocator *native, unipool_owner owner) : native_(native), owner_(owner) {}

  // A block of the native allocator from the segments that it has already, or NULL.
  void *take_cached(const unipool_request &request);

  // The same, from a new segment if need be. NULL if out of memory.
  void *take(const unipool_request &request);

  // Whether `ptr` starts a segment that lies in a block of the core. A MemPool's allocator, such as
  // RMM's, may take from the core, and freeing the segment's first tensor must not free that block.
  bool starts_at(const void *ptr) {
    return C10_UNLIKELY(any_in_blocks_.load(std::memory_order_relaxed)) && is_in_block(ptr);
  }

 private:
  bool is_in_block(const void *start);
  void start();
  void adopt(const Range &range);
  void count(const Range &range);
  void forget(const Range &gone);

  CUDAAllocator *const native_;
  const unipool_owner owner_;
  std::once_flag started_;
  std::mutex lock_;  // taken under the native allocator's
  std::map<size_t, Range> by_end_;
  std::set<size_t> in_blocks_;  // starts of segments in the core's blocks, which it counts already
  std::atomic<bool> any_in_blocks_{false};
};

}  // namespace unipool
