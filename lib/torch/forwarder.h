// A CUDAAllocator that passes to PyTorch's own whatever the pool has no part in. Every difference
// between PyTorch versions is in this file; TORCH_MINOR comes from the build command.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <string>
#include <utility>
#include <vector>

namespace unipool {

using namespace c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::CachingDeviceAllocator::DeviceStats;
using c10::cuda::MempoolId_t;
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

#define UNIPOOL_FORWARD(result, method, parameters, arguments) \
  result method parameters override { return native_->method arguments; }

class Forwarder : public CUDAAllocator {
 public:
  explicit Forwarder(CUDAAllocator *native) : native_(native) {}

  // clang-format off
  UNIPOOL_FORWARD(void, init, (int devices), (devices))
  UNIPOOL_FORWARD(bool, initialized, (), ())
  UNIPOOL_FORWARD(void, enable, (bool value), (value))
  UNIPOOL_FORWARD(bool, isEnabled, () const, ())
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
  UNIPOOL_FORWARD(void, attachAllocatorTraceTracker, (AllocatorTraceTracker tracker), (std::move(tracker)))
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
    pools_lending_ += use ? 1 : -1;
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
    pools_lending_++;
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
    if (id == MempoolId_t{0, 0}) trim_pool();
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

 protected:
  virtual void add_pool_blocks(SnapshotInfo &info, bool with_traces) = 0;
  virtual void set_history(const HistorySettings &settings) = 0;
  virtual void trim_pool() = 0;
  virtual bool in_pool(const void *ptr) = 0;
  virtual Context context_of(const void *ptr) = 0;

  CUDAAllocator *const native_;
  std::atomic<int> pools_lending_{0};  // MemPools made with use_on_oom
};

#undef UNIPOOL_FORWARD

}  // namespace unipool
