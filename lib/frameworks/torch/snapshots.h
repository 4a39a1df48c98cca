// The pool's part of a memory snapshot, in the form that PyTorch's viewer reads. A segment of the
// pool may hold other frameworks' blocks too, so each block is shown as a segment of its own.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <unordered_map>

#include "lib/frameworks/torch/compat.h"

namespace unipool {

// The allocations and frees that _record_memory_history asks for, and who made each live block.
class History {
 public:
  explicit History(CUDAAllocator *native) : native_(native) {}

  bool enabled() const { return enabled_.load(std::memory_order_relaxed); }
  void configure(const HistorySettings &settings);

  void allocated(const unipool_block_info &block);
  void freeing(const unipool_block_info &block);
  void failed(const unipool_request &request, size_t free_bytes);

  Context context_of(const void *ptr);

  // Merges these entries into the native allocator's, by time.
  void add_traces(SnapshotInfo &info);

 private:
  size_t capacity() const;
  Context gather(RecordContext level);
  void append(TraceEntry::Action action, const char *name, const unipool_block_info &block,
              size_t size, const Context &context);

  CUDAAllocator *native_;
  std::atomic<bool> enabled_{false};
  std::mutex lock_;
  HistorySettings settings_;
  std::map<size_t, std::deque<TraceEntry>> traces_;  // by device
  std::unordered_map<const void *, Context> contexts_;
};

// Adds the live blocks of `owner`.
void add_tensors(SnapshotInfo &info, unipool_owner owner, History &history);

// Adds each device's idle memory, so that the segments add up to memory_reserved.
void add_idle_memory(SnapshotInfo &info);

}  // namespace unipool
