#include "lib/frameworks/torch/snapshots.h"

#include <algorithm>
#include <chrono>

#include "lib/frameworks/torch/counters.h"

namespace unipool {
namespace {

SegmentInfo &add_segment(SnapshotInfo &info, int device, size_t size) {
  SegmentInfo &segment = info.segments.emplace_back();
  segment.device = static_cast<DeviceIndex>(device);
  segment.is_large = !is_small(size);
  segment.total_size = segment.blocks.emplace_back().size = size;
  return segment;
}

}  // namespace

void History::configure(const HistorySettings &settings) {
  std::lock_guard<std::mutex> held(lock_);
  settings_ = settings;
  enabled_ = settings.enabled;
  if (!settings.enabled || settings.clear) traces_.clear();
  if (!settings.enabled) contexts_.clear();
}

void History::allocated(const unipool_block_info &block) {
  Context context = gather(RecordContext::STATE);
  std::lock_guard<std::mutex> held(lock_);
  contexts_[block.ptr] = context;
  if (settings_.when < RecordContext::ALLOC) context = nullptr;
  append(TraceEntry::SEGMENT_ALLOC, "segment_alloc", block, rounded(block.size), context);
  append(TraceEntry::ALLOC, "alloc", block, block.size, context);
}

void History::freeing(const unipool_block_info &block) {
  Context context = gather(RecordContext::ALL);
  std::lock_guard<std::mutex> held(lock_);
  auto at_alloc = contexts_.extract(block.ptr);
  if (!context && at_alloc && settings_.when >= RecordContext::ALLOC) context = at_alloc.mapped();
  append(TraceEntry::FREE_REQUESTED, "free_requested", block, block.size, context);
  append(TraceEntry::FREE_COMPLETED, "free_completed", block, block.size, context);
  append(TraceEntry::SEGMENT_FREE, "segment_free", block, rounded(block.size), context);
}

// PyTorch keeps the device's free bytes in the place of the address.
void History::failed(const unipool_request &request, size_t free_bytes) {
  Context context = gather(RecordContext::STATE);
  std::lock_guard<std::mutex> held(lock_);
  append(TraceEntry::OOM, "oom",
         {reinterpret_cast<void *>(free_bytes), request.size, request.device, request.stream},
         request.size, context);
}

Context History::context_of(const void *ptr) {
  std::lock_guard<std::mutex> held(lock_);
  auto found = contexts_.find(ptr);
  return found == contexts_.end() ? nullptr : found->second;
}

void History::add_traces(SnapshotInfo &info) {
  std::lock_guard<std::mutex> held(lock_);
  for (const auto &[device, own] : traces_) {
    if (device >= info.device_traces.size()) continue;
    std::vector<TraceEntry> &all = info.device_traces[device];
    all.insert(all.begin(), own.begin(), own.end());
    std::stable_sort(all.begin(), all.end(), [](const TraceEntry &a, const TraceEntry &b) {
      return a.time_.t_ < b.time_.t_;
    });
    if (all.size() > capacity())
      all.erase(all.begin(), all.end() - static_cast<ptrdiff_t>(capacity()));
  }
}

size_t History::capacity() const { return std::max<size_t>(settings_.max_entries, 1); }

// The recorder takes the GIL, so it must run outside our lock.
Context History::gather(RecordContext level) {
  std::unique_lock<std::mutex> held(lock_);
  CreateContextFn recorder = settings_.when >= level ? settings_.recorder : nullptr;
  held.unlock();
  return recorder ? recorder() : nullptr;
}

void History::append(TraceEntry::Action action, const char *name, const unipool_block_info &block,
                     size_t size, const Context &context) {
  if (std::count(settings_.skipped.begin(), settings_.skipped.end(), name)) return;
  std::deque<TraceEntry> &trace = traces_[block.device];
  trace.push_back(make_entry(action, static_cast<DeviceIndex>(block.device),
                             reinterpret_cast<size_t>(block.ptr), size, block.stream, context,
                             native_));
  trace.back().time_.t_ =
      std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
  if (trace.size() > capacity()) trace.pop_front();
}

void add_tensors(SnapshotInfo &info, unipool_owner owner, History &history) {
  using Blocks = std::vector<unipool_block_info>;
  Blocks blocks;
  auto collect = [&](const unipool_extent &extent) {
    // A block with no stream is a CPU tensor in managed memory, or a graph's segment in a region.
    if (extent.live && extent.owner == owner && !extent.plain &&
        extent.block.stream != UNIPOOL_NO_STREAM)
      blocks.push_back(extent.block);
  };
  unipool_adapter_visit([](const unipool_extent *extent,
                           void *to) { (*static_cast<decltype(collect) *>(to))(*extent); },
                        &collect);
  std::sort(blocks.begin(), blocks.end(),
            [](const auto &a, const auto &b) { return a.ptr < b.ptr; });
  for (const unipool_block_info &block : blocks) {
    SegmentInfo &segment = add_segment(info, block.device, rounded(block.size));
    BlockInfo &only = segment.blocks.front();
    segment.address = reinterpret_cast<size_t>(block.ptr);
    segment.stream = block.stream;
    segment.allocated_size = segment.active_size = only.size;
    segment.requested_size = only.requested_size = block.size;
    segment.context_when_allocated = only.context_when_allocated = history.context_of(block.ptr);
    only.allocated = only.active = true;
  }
}

// The driver does not say where its idle memory lies, so that segment has the address 0.
void add_idle_memory(SnapshotInfo &info) {
  for (int device = 0; device < UNIPOOL_MAX_DEVICES; device++) {
    uint64_t idle = unipool_adapter_idle_bytes(device);
    if (idle) add_segment(info, device, idle).is_large = true;
  }
}

}  // namespace unipool
