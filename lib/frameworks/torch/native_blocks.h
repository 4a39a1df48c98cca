// Blocks that are not the core's: the native allocator's, and cudaMalloc's while caching is off.
// Each way of taking one returns NULL if out of memory.
#pragma once

#include <mutex>
#include <unordered_set>

#include "lib/frameworks/torch/regions.h"
#include "lib/frameworks/torch/segments.h"
#include "lib/frameworks/torch/statistics.h"

namespace unipool {

class NativeBlocks {
 public:
  NativeBlocks(CUDAAllocator *native, unipool_owner owner, RegionSegments &region_segments,
               Statistics &statistics)
      : native_(native),
        plain_segments_(native, owner),
        region_segments_(region_segments),
        statistics_(statistics) {}

  void *take(const unipool_request &request);

  // Only from the segments that the native allocator has already.
  void *take_cached(const unipool_request &request);

  // From cudaMalloc. As on the native allocator, these blocks are in none of PyTorch's statistics.
  void *take_uncached(const unipool_request &request);

  void free(void *ptr);
  void record_stream(const c10::DataPtr &data, c10::cuda::CUDAStream stream);

  // Whether `ptr` is one of these blocks, although a block of the core may have the same address.
  bool has_segment_at(const void *ptr) { return plain_segments_.starts_at(ptr); }

 private:
  CUDAAllocator *const native_;
  PlainSegments plain_segments_;
  RegionSegments &region_segments_;
  Statistics &statistics_;
  std::mutex lock_;
  std::unordered_set<void *> uncached_;
};

}  // namespace unipool
