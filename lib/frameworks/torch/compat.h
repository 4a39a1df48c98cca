// Every difference between PyTorch versions. TORCH_MINOR comes from the build command.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <array>
#include <string>
#include <utility>
#include <vector>

#include "lib/frameworks/torch/core.h"

// Whether the allocator of pinned memory can be replaced.
#define UNIPOOL_TORCH_HAS_HOST_ALLOCATOR (TORCH_MINOR >= 8)

#if UNIPOOL_TORCH_HAS_HOST_ALLOCATOR
#include <ATen/core/CachingHostAllocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#endif

namespace unipool {

using namespace c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::CachingDeviceAllocator::DeviceStats;
using c10::cuda::MempoolId_t;  // PyTorch 2.8 has it nowhere else
using Context = std::shared_ptr<c10::GatheredContext>;
using StatArray = decltype(DeviceStats::allocation);

struct HistorySettings {
  bool enabled = false;
  CreateContextFn recorder = nullptr;
  size_t max_entries = 1;
  RecordContext when = RecordContext::NEVER;
  bool clear = false;
  std::vector<std::string> skipped;
};

inline TraceEntry make_entry(TraceEntry::Action action, DeviceIndex device, size_t address,
                             size_t size, cudaStream_t stream, Context context,
                             [[maybe_unused]] CUDAAllocator *native) {
#if TORCH_MINOR >= 10
  return {action,  device,
          address, size,
          stream,  {0, 0},
          0,       std::move(context),
          "",      native->getUserMetadata()};
#elif TORCH_MINOR >= 8
  return {action, device, address, size, stream, {0, 0}, 0, std::move(context)};
#else
  return {action, device, address, size, stream, 0, std::move(context)};
#endif
}

// Creates a private pool with one user, whose segments come from `source`. False before 2.8.
inline bool create_pool([[maybe_unused]] CUDAAllocator *native, [[maybe_unused]] DeviceIndex device,
                        [[maybe_unused]] MempoolId_t id, [[maybe_unused]] CUDAAllocator &source) {
#if TORCH_MINOR >= 11
  native->createOrIncrefPool(device, id, {&source, [](CUDAAllocator *) {}});
#elif TORCH_MINOR >= 8
  native->createOrIncrefPool(device, id, &source);
#endif
  return TORCH_MINOR >= 8;
}

#define UNIPOOL_FORWARD(result, method, parameters, arguments) \
  result method parameters override { return native_->method arguments; }

// Passes each call to the native allocator, which is PyTorch's own. A subclass overrides the calls
// that it serves itself. Where a signature varies by version, it overrides a protected hook.
class Forwarder : public CUDAAllocator {
 public:
  explicit Forwarder(CUDAAllocator *native) : native_(native) {}

  // clang-format off
  UNIPOOL_FORWARD(std::string, name, (), ())
  UNIPOOL_FORWARD(c10::DataPtr, allocate, (size_t n), (n))
  UNIPOOL_FORWARD(void, recordStream, (const c10::DataPtr &data, c10::cuda::CUDAStream stream), (data, stream))
  UNIPOOL_FORWARD(void, enable, (bool value), (value))
  UNIPOOL_FORWARD(bool, isEnabled, () const, ())
  UNIPOOL_FORWARD(void, setMemoryFraction, (double fraction, DeviceIndex d), (fraction, d))
  UNIPOOL_FORWARD(void, cacheInfo, (DeviceIndex d, size_t *largest), (d, largest))
  UNIPOOL_FORWARD(void *, getBaseAllocation, (void *ptr, size_t *size), (ptr, size))
  UNIPOOL_FORWARD(DeviceStats, getDeviceStats, (DeviceIndex d), (d))
  UNIPOOL_FORWARD(void, resetAccumulatedStats, (DeviceIndex d), (d))
  UNIPOOL_FORWARD(void, resetPeakStats, (DeviceIndex d), (d))
  UNIPOOL_FORWARD(void, beginAllocateToPool,
                  (DeviceIndex d, MempoolId_t id, std::function<bool(cudaStream_t)> filter), (d, id, std::move(filter)))
  UNIPOOL_FORWARD(void, endAllocateToPool, (DeviceIndex d, MempoolId_t id), (d, id))
  UNIPOOL_FORWARD(CheckpointDelta, setCheckpointPoolState,
                  (DeviceIndex d, std::shared_ptr<AllocatorState> state), (d, std::move(state)))
  UNIPOOL_FORWARD(ShareableHandle, shareIpcHandle, (void *ptr), (ptr))
  UNIPOOL_FORWARD(void, attachOutOfMemoryObserver, (OutOfMemoryObserver observer), (std::move(observer)))
  UNIPOOL_FORWARD(void, attachAllocatorTraceTracker, (AllocatorTraceTracker tracker), (std::move(tracker)))
  UNIPOOL_FORWARD(void, enablePeerAccess, (DeviceIndex d, DeviceIndex peer), (d, peer))
  UNIPOOL_FORWARD(cudaError_t, memcpyAsync,
                  (void *to, int to_device, const void *from, int from_device, size_t n, cudaStream_t stream, bool peers),
                  (to, to_device, from, from_device, n, stream, peers))
  UNIPOOL_FORWARD(void, init, (int devices), (devices))
  UNIPOOL_FORWARD(bool, initialized, (), ())
  UNIPOOL_FORWARD(double, getMemoryFraction, (DeviceIndex d), (d))
  UNIPOOL_FORWARD(void, copy_data, (void *to, const void *from, size_t n) const, (to, from, n))
  UNIPOOL_FORWARD(void, releasePool, (DeviceIndex d, MempoolId_t id), (d, id))
  UNIPOOL_FORWARD(int, getPoolUseCount, (DeviceIndex d, MempoolId_t id), (d, id))
  UNIPOOL_FORWARD(bool, checkPoolLiveAllocations,
                  (DeviceIndex d, MempoolId_t id, const std::unordered_set<void *> &live), (d, id, live))
  UNIPOOL_FORWARD(std::shared_ptr<AllocatorState>, getCheckpointState, (DeviceIndex d, MempoolId_t id), (d, id))
  UNIPOOL_FORWARD(std::shared_ptr<void>, getIpcDevPtr, (std::string handle), (std::move(handle)))
  UNIPOOL_FORWARD(bool, isHistoryEnabled, (), ())
  UNIPOOL_FORWARD(void, recordAnnotation, (const std::vector<std::pair<std::string, std::string>> &notes), (notes))
#if TORCH_MINOR < 8
  UNIPOOL_FORWARD(void, ensureExistsAndIncrefPool, (DeviceIndex d, MempoolId_t id), (d, id))
#else
  UNIPOOL_FORWARD(void, pushCompileContext, (std::string &context), (context))
  UNIPOOL_FORWARD(void, popCompileContext, (), ())
#endif
#if TORCH_MINOR >= 10
  UNIPOOL_FORWARD(std::vector<StreamSegmentSize>, getExpandableSegmentSizes, (DeviceIndex d), (d))
  UNIPOOL_FORWARD(void, setNoSplit, (DeviceIndex d, MempoolId_t id), (d, id))
  UNIPOOL_FORWARD(void, setUserMetadata, (const std::string &metadata), (metadata))
  UNIPOOL_FORWARD(std::string, getUserMetadata, (), ())
#endif
#if TORCH_MINOR >= 11
  UNIPOOL_FORWARD(void, createOrIncrefPool,
                  (DeviceIndex d, MempoolId_t id, std::shared_ptr<CUDAAllocator> source), (d, id, std::move(source)))
#elif TORCH_MINOR >= 8
  UNIPOOL_FORWARD(void, createOrIncrefPool, (DeviceIndex d, MempoolId_t id, CUDAAllocator *source), (d, id, source))
#endif
#if TORCH_MINOR >= 12
  UNIPOOL_FORWARD(void, attachOomRejectionObserver, (OomRejectionObserver observer), (std::move(observer)))
#endif
#if TORCH_MINOR >= 13
  UNIPOOL_FORWARD(void, markCaptureBegin, (DeviceIndex d), (d))
  UNIPOOL_FORWARD(void, markCaptureEnd, (DeviceIndex d), (d))
  UNIPOOL_FORWARD(c10::DataPtr, allocateWithAddress, (size_t size, void *address), (size, address))
#endif
#if TORCH_MINOR >= 14
  UNIPOOL_FORWARD(bool, supportsUserMetadata, (), ())
#endif
#if TORCH_MINOR >= 16
  UNIPOOL_FORWARD(bool, isCaptureContext, (DeviceIndex d), (d))
  UNIPOOL_FORWARD(void, restoreExpandableSegment,
                  (DeviceIndex d, cudaStream_t stream, MempoolId_t id, bool small, size_t address, size_t reserved,
                   size_t segment, Expandable_Segments_Handle_Type type,
                   const std::vector<std::pair<size_t, size_t>> &mapped),
                  (d, stream, id, small, address, reserved, segment, type, mapped))
#endif
  // clang-format on

#if TORCH_MINOR >= 11
  SnapshotInfo snapshot(MempoolId_t id, bool with_traces) override {
    SnapshotInfo info = native_->snapshot(id, with_traces);
    if (id == MempoolId_t{0, 0}) add_pool_blocks(info, with_traces);
    return info;
  }
  void recordHistory(bool enabled, CreateContextFn recorder, size_t entries, RecordContext when,
                     bool clear, const std::vector<std::string> &skipped) override {
    native_->recordHistory(enabled, recorder, entries, when, clear, skipped);
    set_history({enabled, recorder, entries, when, clear, skipped});
  }
  void setUseOnOOM(DeviceIndex device, MempoolId_t id, bool use) override {
    native_->setUseOnOOM(device, id, use);
    set_use_on_oom(device, id, use);
  }
#elif TORCH_MINOR >= 8
  SnapshotInfo snapshot(MempoolId_t id) override {
    SnapshotInfo info = native_->snapshot(id);
    if (id == MempoolId_t{0, 0}) add_pool_blocks(info, true);
    return info;
  }
  void recordHistory(bool enabled, CreateContextFn recorder, size_t entries, RecordContext when,
                     bool clear) override {
    native_->recordHistory(enabled, recorder, entries, when, clear);
    set_history({enabled, recorder, entries, when, clear, {}});
  }
  void setUseOnOOM(DeviceIndex device, MempoolId_t id) override {
    native_->setUseOnOOM(device, id);
    set_use_on_oom(device, id, true);
  }
#else
  SnapshotInfo snapshot() override {
    SnapshotInfo info = native_->snapshot();
    add_pool_blocks(info, true);
    return info;
  }
  void recordHistory(bool enabled, CreateContextFn recorder, size_t entries,
                     RecordContext when) override {
    native_->recordHistory(enabled, recorder, entries, when);
    set_history({enabled, recorder, entries, when, false, {}});
  }
#endif

#if TORCH_MINOR >= 8
  void emptyCache(MempoolId_t id) override {
    native_->emptyCache(id);
    if (id == MempoolId_t{0, 0}) return trim_pool();
    // A MemPool's destructor calls this, and before 2.11 does not turn its use_on_oom off.
    for (DeviceIndex device = 0; device < UNIPOOL_MAX_DEVICES; device++)
      set_use_on_oom(device, id, false);
  }
#else
  void emptyCache() override {
    native_->emptyCache();
    trim_pool();
  }
#endif

#if TORCH_MINOR >= 12
  Context getContextForPointer(const void *ptr) override {
    return in_pool(ptr) ? context_of(ptr) : native_->getContextForPointer(ptr);
  }
#endif

#if TORCH_MINOR >= 14
  void annotateMemory(const void *ptr, const std::string &note) override {
    if (!in_pool(ptr)) return native_->annotateMemory(ptr, note);
    TORCH_WARN_ONCE("unipool does not keep annotations of ordinary tensors in memory snapshots");
  }
#endif

#if TORCH_MINOR >= 16
  std::optional<c10::AllocationStreamInfo> allocation_stream_info(const void *ptr) const override {
    unipool_block_info block;
    if (!unipool_adapter_find(const_cast<void *>(ptr), &block)) {
      return native_->allocation_stream_info(ptr);
    }
    if (block.stream == UNIPOOL_NO_STREAM) return std::nullopt;
    return {
        { c10::cuda::getStreamFromExternal(block.stream, cuda(block.device).index()),
          0,
          false }};
  }
#endif

 protected:
  virtual void add_pool_blocks(SnapshotInfo &, bool /*with_traces*/) {}
  virtual void set_history(const HistorySettings &) {}
  virtual void trim_pool() {}
  virtual void set_use_on_oom(DeviceIndex, MempoolId_t, bool /*use*/) {}
  virtual Context context_of(const void *) { return nullptr; }

  CUDAAllocator *const native_;
};

#undef UNIPOOL_FORWARD

#if UNIPOOL_TORCH_HAS_HOST_ALLOCATOR
// The live blocks, their bytes, the segments and their bytes, which PyTorch has renamed. Pass 0, so
// that the newer names are tried first.
template <typename Stats>
auto host_stat_fields(Stats &all, int) -> std::array<decltype(&all.active_bytes), 4> {
  return {&all.active_requests, &all.active_bytes, &all.allocations, &all.allocated_bytes};
}
template <typename Stats>
std::array<c10::CachingAllocator::Stat *, 4> host_stat_fields(Stats &all, long) {
  return {&all.allocation, &all.allocated_bytes, &all.segment, &all.reserved_bytes};
}

// Passes the calls on private pools to the native allocator of pinned memory. It is a template, and
// they do not say `override`, so that a method that this PyTorch lacks is never compiled.
template <typename Base>
class HostForwarderOf : public Base {
 public:
  using Filter = std::function<bool(c10::Stream)>;

  explicit HostForwarderOf(Base *native) : native_(native) {}

  void begin_allocate_to_pool(MempoolId_t id, Filter filter) {
    native_->begin_allocate_to_pool(id, filter);
    pool_opened(id, std::move(filter));
  }

  void end_allocate_to_pool(MempoolId_t id) {
    native_->end_allocate_to_pool(id);
    pool_closed(id);
  }

  void begin_allocate_current_thread_to_pool(MempoolId_t id) {
    native_->begin_allocate_current_thread_to_pool(id);
    thread_pool_opened();
  }

  void end_allocate_current_thread_to_pool(MempoolId_t id) {
    native_->end_allocate_current_thread_to_pool(id);
    thread_pool_closed();
  }

  void create_pool(MempoolId_t id) { native_->create_pool(id); }
  void release_pool(MempoolId_t id) { native_->release_pool(id); }
  bool retain_pool(MempoolId_t id) { return native_->retain_pool(id); }
  int get_pool_use_count(MempoolId_t id) { return native_->get_pool_use_count(id); }
  bool is_host_mem_pool(MempoolId_t id) { return native_->is_host_mem_pool(id); }

 protected:
  virtual void pool_opened(MempoolId_t, Filter) = 0;
  virtual void pool_closed(MempoolId_t) = 0;
  virtual void thread_pool_opened() = 0;
  virtual void thread_pool_closed() = 0;

  Base *const native_;
};

using HostForwarder = HostForwarderOf<at::HostAllocator>;
#endif

}  // namespace unipool
