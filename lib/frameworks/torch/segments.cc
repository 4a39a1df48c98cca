#include "lib/frameworks/torch/segments.h"

#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/util/ScopeExit.h>

#include "lib/frameworks/torch/counters.h"

namespace unipool {
namespace {

// The native allocator runs its callbacks just before it grows, while nothing has changed yet.
struct GrowthStopper : c10::FreeMemoryCallback {
  struct Stopped {};
  static inline thread_local bool armed = false;
  bool Execute() override { return std::exchange(armed, false) ? throw Stopped() : false; }
};

// Collects the segments that the native allocator adds during one call by this thread.
thread_local std::vector<PlainSegments::Range> *added_segments = nullptr;

// The native allocator's rule. It serves to ask for room; what is counted is what it then takes.
size_t segment_size(size_t size) {
  constexpr size_t kMiB = 1 << 20;
  if (!is_small(size) && size < 10 * kMiB) return 20 * kMiB;
  return (size + 2 * kMiB - 1) / (2 * kMiB) * (2 * kMiB);
}

}  // namespace

void *PlainSegments::take_cached(const unipool_request &request) {
  std::call_once(started_, [&] { start(); });
  GrowthStopper::armed = true;
  auto disarm = c10::make_scope_exit([] { GrowthStopper::armed = false; });
  try {
    return native_->raw_alloc_with_stream(request.size, request.stream);
  } catch (const GrowthStopper::Stopped &) {
    return nullptr;
  }
}

// Recovery may need the native allocator's lock or the GIL, so it runs between whole native calls.
void *PlainSegments::take(const unipool_request &request) {
  void *ptr = take_cached(request);
  if (ptr) return ptr;
  std::vector<Range> added;
  unipool_request growth = request;
  growth.size = segment_size(request.size);
  take_plain(growth, [&](void **) {
    // When it fails it asks for the free memory, which could break a capture that is not relaxed.
    c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
    added_segments = &added;
    auto end = c10::make_scope_exit([] { added_segments = nullptr; });
    ptr = native_->raw_alloc_with_stream(request.size, request.stream);
  });
  std::lock_guard<std::mutex> held(lock_);
  for (const Range &range : added) adopt(range);
  return ptr;
}

bool PlainSegments::is_in_block(const void *start) {
  std::lock_guard<std::mutex> held(lock_);
  return in_blocks_.count(reinterpret_cast<size_t>(start));
}

void PlainSegments::start() {
  c10::FreeCudaMemoryCallbacksRegistry()->Register(
      "unipool", [] { return std::make_unique<GrowthStopper>(); });
  native_->attachAllocatorTraceTracker([this](const TraceEntry &entry) {
    Range range = {entry.addr_, entry.addr_ + entry.size_, entry.device_};
    if (entry.action_ == TraceEntry::SEGMENT_ALLOC || entry.action_ == TraceEntry::SEGMENT_MAP) {
      if (added_segments) added_segments->push_back(range);
    } else if (entry.action_ == TraceEntry::SEGMENT_FREE ||
               entry.action_ == TraceEntry::SEGMENT_UNMAP) {
      forget(range);
    }
  });
}

void PlainSegments::adopt(const Range &range) {
  unipool_location found;
  if (!unipool_adapter_locate(reinterpret_cast<void *>(range.start), &found)) return count(range);
  in_blocks_.insert(range.start);
  any_in_blocks_ = true;
}

void PlainSegments::count(const Range &range) {
  unipool_request request = {range.end - range.start, range.device, UNIPOOL_NO_STREAM,
                             UNIPOOL_STREAM_MAY_DIE,  owner_,       true};
  if (!unipool_adapter_count_plain(reinterpret_cast<void *>(range.start), &request))
    by_end_[range.end] = range;
}

// An expandable segment is not unmapped in the pieces in which it was mapped.
void PlainSegments::forget(const Range &gone) {
  std::lock_guard<std::mutex> held(lock_);
  in_blocks_.erase(gone.start);
  for (auto next = by_end_.upper_bound(gone.start);
       next != by_end_.end() && next->second.start < gone.end;
       next = by_end_.upper_bound(gone.start)) {
    Range old = by_end_.extract(next).mapped();
    unipool_adapter_forget_plain(reinterpret_cast<void *>(old.start));
    if (old.start < gone.start) count({old.start, gone.start, old.device});
    if (old.end > gone.end) count({gone.end, old.end, old.device});
  }
}

}  // namespace unipool
