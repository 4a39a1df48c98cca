// PyTorch's CUDA allocator on the shared pool. Ordinary tensors are the core's blocks. Those of
// graphs and MemPools are blocks of the native allocator, which is PyTorch's own, in segments that
// the core only counts. An allocation starts at allocate(), and a free at raw_delete().
//
// _torch_build.py compiles this folder's .cc files as one translation unit, which is faster and
// lets calls between them be inlined. So names in their anonymous namespaces must differ.
#include <c10/cuda/CUDAGraphsC10Utils.h>

#include "lib/frameworks/torch/ipc.h"
#include "lib/frameworks/torch/private_pools.h"

namespace unipool {
namespace {

using c10::cuda::CUDAStream;

class Allocator;
Allocator *instance = nullptr;  // never destroyed, since tensors outlive static objects

// One deleter for both kinds of block, because CUDA graph trees compare it with raw_deleter().
void deleter(void *ptr);

void try_to_empty_native_cache();

// Set while Python takes a snapshot, which is for people to read.
thread_local bool python_is_looking = false;

// Set while Python shares a storage that it has exported itself, and so has an IPC handle for.
thread_local bool python_has_exported = false;

class Allocator final : public Forwarder {
 public:
  Allocator(CUDAAllocator *native, unipool_owner owner)
      : Forwarder(native),
        owner_(owner),
        statistics_(native),
        region_segments_(native, owner),
        native_blocks_(native, owner, region_segments_, statistics_),
        private_pools_(native) {
    // With its caching off, the native allocator would pass even a graph's block to cudaFree.
    caching_ = native->isEnabled();
    native->enable(true);
  }

  std::string name() override { return "unipool"; }
  c10::DeleterFnPtr raw_deleter() const override { return deleter; }

  void enable(bool value) override { caching_ = value; }
  bool isEnabled() const override { return caching_; }

  c10::DataPtr allocate(size_t size) override {
    DeviceIndex device = current_device();
    if (size && lasting_blocks_.needs_to_leave_region(__builtin_return_address(0), owner_))
      return allocate_outside_region(size, device);  // NOLINT(*NewDeleteLeaks): its deleter frees
    void *ptr = size ? take_on_current_stream(size, device) : nullptr;
    return {ptr, ptr, deleter, cuda(device)};
  }

  void *raw_alloc(size_t size) override {
    return size ? take_on_current_stream(size, current_device()) : nullptr;
  }

  void *raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
    DeviceIndex device = current_device();
    if (stream == c10::cuda::getCurrentCUDAStream(device).stream()) return raw_alloc(size);
    return size ? take({size, device, stream, UNIPOOL_STREAM_MAY_DIE, owner_, true}) : nullptr;
  }

  void raw_delete(void *ptr) override {
    if (!ptr) return;
    if (native_blocks_.has_segment_at(ptr)) return free_native(ptr);
    unipool_block_info block = {};
    block.device = only_device_.load(std::memory_order_relaxed);
    if (C10_UNLIKELY(block.device < 0 || statistics_.history().enabled()) &&
        unipool_adapter_find(ptr, &block) && statistics_.history().enabled()) {
      statistics_.history().freeing(block);
    }
    unipool_status status = UNIPOOL_INVALID_POINTER;
    if (block.device >= 0) {
      CUDAStream current = c10::cuda::getCurrentCUDAStream(static_cast<DeviceIndex>(block.device));
      cudaStream_t handle = current.stream();
      unipool_lifetime lifetime = private_pools_.captures_on(handle) ? UNIPOOL_STREAM_OUTLIVES_BLOCK
                                                                     : lifetime_of(current, handle);
      status = unipool_adapter_drop(ptr, handle, lifetime, &block);
    }
    if (status == UNIPOOL_INVALID_POINTER) return free_native(ptr);
    if (block.ptr) statistics_.freed(block);
  }

  // The core is asked first for any pointer, so that an array borrowed from CuPy is covered too.
  void recordStream(const c10::DataPtr &data, CUDAStream stream) override {
    bool borrowed = data.get_deleter() != deleter;
    void *start = data.get();
    unipool_location found;
    if (borrowed && unipool_adapter_locate(start, &found)) start = found.block.ptr;
    if (borrowed || !native_blocks_.has_segment_at(start)) {
      // Natively a borrowed array's stream is ignored, and so need not outlive it.
      cudaStream_t handle = stream.stream();
      unipool_status status = unipool_adapter_record(
          start, handle, stream.device_index(),
          borrowed ? lifetime_of(stream, handle) : UNIPOOL_STREAM_OUTLIVES_BLOCK);
      if (status != UNIPOOL_INVALID_POINTER) return check(status);
    }
    if (borrowed) return native_->recordStream(data, stream);
    native_blocks_.record_stream(data, stream);
  }

  void beginAllocateToPool(DeviceIndex device, MempoolId_t id,
                           PrivatePools::Filter filter) override {
    bool created = region_segments_.create_if_new(device, id);
    private_pools_.open(device, id, std::move(filter));
    if (created) native_->releasePool(device, id);
  }

  void endAllocateToPool(DeviceIndex device, MempoolId_t id) override {
    private_pools_.close(device, id);
  }

  void releasePool(DeviceIndex device, MempoolId_t id) override {
    lasting_blocks_.forget_if_last(native_, {device, id});
    native_->releasePool(device, id);
  }

  CheckpointDelta setCheckpointPoolState(DeviceIndex device,
                                         std::shared_ptr<AllocatorState> state) override {
    CheckpointDelta delta = native_->setCheckpointPoolState(device, std::move(state));
    for (c10::DataPtr &data : delta.dataptrs_allocd) {
      TORCH_INTERNAL_ASSERT(data.compare_exchange_deleter(native_->raw_deleter(), deleter));
    }
    statistics_.native_changed(device);
    return delta;
  }

  DeviceStats getDeviceStats(DeviceIndex device) override {
    return statistics_.up_to_date(device).read();
  }

  void resetAccumulatedStats(DeviceIndex device) override {
    native_->resetAccumulatedStats(device);
    statistics_.up_to_date(device).reset(false);
  }

  void resetPeakStats(DeviceIndex device) override {
    native_->resetPeakStats(device);
    statistics_.up_to_date(device).reset(true);
  }

  void setMemoryFraction(double fraction, DeviceIndex device) override {
    native_->setMemoryFraction(fraction, device);
    limit_to(fraction, device);
  }

  // cuDNN takes the answer as the most workspace that it may ask for.
  void cacheInfo(DeviceIndex device, size_t *largest) override {
    unipool_stats stats = stats_of(device);
    uint64_t available = stats.device_free + stats.reserved - stats.used + stats.cached;
    if (stats.limit)
      available = std::min(available, stats.limit - std::min(stats.limit, stats.used));
    *largest = std::max<size_t>(*largest, available);
  }

  void *getBaseAllocation(void *ptr, size_t *size) override {
    unipool_block_info block;
    if (!unipool_adapter_find(ptr, &block)) return native_->getBaseAllocation(ptr, size);
    if (size) *size = rounded(block.size);
    return ptr;
  }

  ShareableHandle shareIpcHandle(void *ptr) override {
    ipc_.note_shared();
    if (python_has_exported) return {0, "exported"};
    unipool_location found;
    if (unipool_adapter_locate(ptr, &found)) return Ipc::handle_of(ptr, found);
    return native_->shareIpcHandle(ptr);
  }

  // The native allocator is not told, since unipool frees memory and tries again when it fails.
  void attachOutOfMemoryObserver(OutOfMemoryObserver observer) override {
    statistics_.attach(std::move(observer));
  }

  void attachAllocatorTraceTracker(AllocatorTraceTracker tracker) override {
    tracked_ = true;
    native_->attachAllocatorTraceTracker(std::move(tracker));
  }

  // PyTorch names first the device whose kernels get access.
  void enablePeerAccess(DeviceIndex device, DeviceIndex peer) override {
    native_->enablePeerAccess(device, peer);
    check(unipool_adapter_open_to_peer(peer, device));
  }

  cudaError_t memcpyAsync(void *to, int to_device, const void *from, int from_device, size_t size,
                          cudaStream_t stream, bool peer_access) override {
    // PyTorch remembers a pair as open even if enablePeerAccess has thrown.
    if (peer_access && to_device != from_device)
      check(unipool_adapter_open_to_peer(to_device, from_device));
    if (peer_access || to_device == from_device) {
      return native_->memcpyAsync(to, to_device, from, from_device, size, stream, peer_access);
    }
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
  }

  void close_failed_capture() { private_pools_.close_failed_capture(); }

  // Frees the tensors that other processes are done with, and the native allocator's cache.
  void empty_native_cache() {
    ipc_.collect();
    statistics_.note_peaks();
    if (native_->initialized() && !private_pools_.capturing()) native_->emptyCache();
  }

 private:
  void free_native(void *ptr) { native_blocks_.free(ptr); }

  // Older PyTorches ask the driver for the device's size, which could break a capture.
  double fraction_of(DeviceIndex device) {
    c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
    return native_->getMemoryFraction(device);
  }

  void limit_to(double fraction, DeviceIndex device) {
    auto bytes =
        static_cast<uint64_t>(fraction * static_cast<double>(stats_of(device).device_total));
    check(unipool_adapter_limit_owner(device, owner_,
                                      fraction < 1 ? std::max<uint64_t>(bytes, 1) : 0));
  }

  void *take_on_current_stream(size_t size, DeviceIndex device) {
    // Asking for a stream creates the context, which takes memory. The core goes first, since it
    // can ask other processes to make room.
    if (C10_UNLIKELY(!fraction_read_[device].load(std::memory_order_relaxed))) {
      unipool_adapter_start(device);  // a failure shows again in the allocation
    }
    CUDAStream stream = c10::cuda::getCurrentCUDAStream(device);
    cudaStream_t handle = stream.stream();
    return take({size, device, handle, lifetime_of(stream, handle), owner_, true});
  }

  // Even in a capture it comes from the core, since the graph's pool lies in the region.
  C10_NOINLINE c10::DataPtr allocate_outside_region(size_t size, DeviceIndex device) {
    OutsideRegion outside(owner_);
    check(unipool_adapter_start(device));
    CUDAStream stream = c10::cuda::getCurrentCUDAStream(device);
    unipool_request request = {size, device, stream, lifetime_of(stream, stream), owner_, true};
    std::optional<PrivatePool> pool = private_pools_.serving(request);
    auto take_block = [&, own = request]() mutable -> c10::DataPtr {
      if (pool) own.stream = UNIPOOL_NO_STREAM;  // a graph may replay on any
      void *ptr = take_from_core(own);
      return {ptr, ptr, deleter, cuda(device)};
    };
    return pool ? lasting_blocks_.lend(*pool, request, take_block) : take_block();
  }

  void *take(const unipool_request &request) {
    if (C10_UNLIKELY(!caching_.load(std::memory_order_relaxed) || private_pools_.serve(request)))
      return take_native(request);
    return take_from_core(request);
  }

  void *take_from_core(const unipool_request &request) {
    unipool_block_info block = {unipool_adapter_try_alloc(&request), request.size, request.device,
                                request.stream};
    if (!block.ptr) {
      prepare_for_driver(static_cast<DeviceIndex>(request.device));
      ipc_.collect();
      unipool_status status = unipool_adapter_alloc(&block.ptr, &request);
      if (status == UNIPOOL_OUT_OF_MEMORY &&
          native_cache_shrinks(static_cast<DeviceIndex>(request.device))) {
        status = unipool_adapter_alloc(&block.ptr, &request);
      }
      statistics_.missed(request.device);
      if (!found_room(status)) return take_on_oom_or_fail(request);
    }
    statistics_.allocated(block);
    return block.ptr;
  }

  void *take_native(const unipool_request &request) {
    auto device = static_cast<DeviceIndex>(request.device);
    prepare_for_driver(device);
    auto take_block = [&] {
      return caching_ ? native_blocks_.take(request) : native_blocks_.take_uncached(request);
    };
    void *ptr = take_block();
    if (!ptr && native_cache_shrinks(device)) ptr = take_block();
    statistics_.missed(device);
    if (!ptr) fail(request, unipool_last_error());
    return ptr;
  }

  void prepare_for_driver(DeviceIndex device) {
    // Code that calls the driver counts on the context that a native allocation makes current.
    thread_local bool has_context = false;
    if (!std::exchange(has_context, true) && !unipool_adapter_context_exists()) {
      C10_CUDA_CHECK(cudaSetDevice(device));
    }
    int only = kNoDevice;
    if (!only_device_.compare_exchange_strong(only, device) && only != device)
      only_device_ = kSeveralDevices;
    // The fraction may have been set by a variable, or before this allocator was installed.
    std::atomic<bool> &fraction_read = fraction_read_.at(device);
    if (!fraction_read && !fraction_read.exchange(true)) {
      limit_to(fraction_of(device), device);
    }
  }

  // Dead private pools count towards the memory fraction. The core refuses a request beyond that
  // without asking us to empty the native cache, so this does it.
  bool native_cache_shrinks(DeviceIndex device) {
    if (fraction_of(device) >= 1) return false;
    int64_t before = native_->getDeviceStats(device).reserved_bytes[0].current;
    try_to_empty_native_cache();
    return native_->getDeviceStats(device).reserved_bytes[0].current < before;
  }

  void *take_on_oom_or_fail(const unipool_request &request) {
    std::string message = unipool_last_error();
    void *ptr = private_pools_.take_on_oom(request.device,
                                           [&] { return native_blocks_.take_cached(request); });
    if (!ptr) fail(request, message);
    return ptr;
  }

  void fail(const unipool_request &request, const std::string &message) {
    statistics_.failed(request);
    TORCH_CHECK_WITH(OutOfMemoryError, false, message);
  }

  // A trace tracker, such as NCCL's, registers the segments of a snapshot, and keeps each until it
  // is told of its free. It is never told of the pool's blocks, so it must not see them either.
  void add_pool_blocks(SnapshotInfo &info, bool with_traces) override {
    if (python_is_looking || !tracked_) add_tensors(info, owner_, statistics_.history());
    if (python_is_looking) add_idle_memory(info);
    if (with_traces) statistics_.history().add_traces(info);
  }

  void trim_pool() override {
    statistics_.note_peaks();
    check(unipool_adapter_trim_devices());
  }

  void set_use_on_oom(DeviceIndex device, MempoolId_t id, bool use) override {
    private_pools_.set_use_on_oom(device, id, use);
  }

  void set_history(const HistorySettings &settings) override {
    statistics_.history().configure(settings);
  }
  Context context_of(const void *ptr) override { return statistics_.history().context_of(ptr); }

  const unipool_owner owner_;
  std::atomic<bool> caching_{true};
  // A free needs the current stream of its block's device. With one device it need not look it up.
  enum { kNoDevice = -1, kSeveralDevices = -2 };
  std::atomic<int> only_device_{kNoDevice};
  std::atomic<bool> tracked_{false};
  std::array<std::atomic<bool>, UNIPOOL_MAX_DEVICES> fraction_read_{};
  Statistics statistics_;
  RegionSegments region_segments_;
  LastingBlocks lasting_blocks_;
  NativeBlocks native_blocks_;
  Ipc ipc_;
  PrivatePools private_pools_;
};

void deleter(void *ptr) { instance->raw_delete(ptr); }

// Older PyTorches raise an error here while a MemPool is in use.
void try_to_empty_native_cache() {
  guarded([] { instance->empty_native_cache(); });
}

}  // namespace

extern "C" UNIPOOL_API unipool_status unipool_torch_install(unipool_owner owner) {
  return guarded([&] {
    if (instance) return;
    instance = new Allocator(get(), owner);
    allocator.store(instance);
    // torch.accelerator reads this one. The native allocator's priority differs between versions.
    for (int priority = 0; priority <= UINT8_MAX && c10::GetAllocator(c10::kCUDA) != instance;
         priority++) {
      c10::SetAllocator(c10::kCUDA, instance, priority);
    }
    unipool_adapter_on_shortage(try_to_empty_native_cache);
    try_to_empty_native_cache();
  });
}

extern "C" UNIPOOL_API void unipool_torch_python_has_exported(bool exported) {
  python_has_exported = exported;
}

extern "C" UNIPOOL_API unipool_status unipool_torch_close_failed_capture() {
  return guarded([] { instance->close_failed_capture(); });
}

extern "C" UNIPOOL_API void unipool_torch_python_registers_generators(bool registers) {
  LastingBlocks::registering_generators = registers;
}

extern "C" UNIPOOL_API void unipool_torch_python_is_looking(bool looking) {
  python_is_looking = looking;
}

}  // namespace unipool
