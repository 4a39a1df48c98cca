// PyTorch's CUDA allocator on the shared pool. Ordinary tensors come from the pool. Those of graphs
// and MemPools, and those shared with other processes, come from the native allocator.
#include <c10/core/StorageImpl.h>
#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDAGuard.h>

#include <array>

#include "lib/torch/history.h"

namespace unipool {
namespace {

using c10::cuda::CUDAStream;

class Allocator;
Allocator *instance = nullptr;  // never destroyed, since tensors outlive static objects

// One deleter for both kinds of block, because CUDA graph trees compare it with raw_deleter().
void release(void *ptr);

c10::Device cuda(int device) { return {c10::DeviceType::CUDA, static_cast<DeviceIndex>(device)}; }

// PyTorch never destroys its own streams. One made elsewhere has its handle as its id.
bool is_external(const CUDAStream &stream, cudaStream_t handle) {
  return handle && stream.id() == reinterpret_cast<c10::StreamId>(handle);
}

class Allocator final : public Forwarder {
 public:
  Allocator(CUDAAllocator *native, unipool_owner owner)
      : Forwarder(native), owner_(owner), history_(native) {}

  std::string name() override { return "unipool"; }
  c10::DeleterFnPtr raw_deleter() const override { return release; }

  c10::DataPtr allocate(size_t size) override {
    DeviceIndex device = current_device();
    void *ptr = size ? take_on_current_stream(size, device) : nullptr;
    return {ptr, ptr, release, cuda(device)};
  }

  void *raw_alloc(size_t size) override {
    return size ? take_on_current_stream(size, current_device()) : nullptr;
  }

  void *raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
    DeviceIndex device = current_device();
    if (stream == c10::cuda::getCurrentCUDAStream(device).stream()) return raw_alloc(size);
    return size ? take({size, device, stream, UNIPOOL_MORTAL, owner_}) : nullptr;
  }

  void raw_delete(void *ptr) override {
    if (!ptr) return;
    unipool_block_info block = {};
    unipool_stream stream = UNIPOOL_NO_STREAM;
    // The current stream matters only if it may be capturing, or is the block's and could be gone.
    bool stream_matters = routes_open_ || external_seen_.load(std::memory_order_relaxed);
    if ((stream_matters || history_.enabled()) && unipool_adapter_find(ptr, &block)) {
      if (history_.enabled()) history_.freeing(block);
      if (stream_matters) {
        stream = c10::cuda::getCurrentCUDAStream(static_cast<DeviceIndex>(block.device)).stream();
      }
    }
    unipool_status status = unipool_adapter_free(ptr, stream, &block);
    if (status == UNIPOOL_INVALID_POINTER) return give_to_native(ptr);
    if (status) {
      TORCH_WARN_ONCE("unipool could not free a tensor: ", unipool_last_error());
    }
    if (status || !block.ptr) return;
    devices_[block.device].ledger.remove(block.size);
    report(block, -1);
  }

  // The core is asked first for any pointer, so that an array borrowed from CuPy is covered too.
  void recordStream(const c10::DataPtr &data, CUDAStream stream) override {
    cudaStream_t handle = stream.stream();
    unipool_status status =
        unipool_adapter_record(data.get(), handle, stream.device_index(), UNIPOOL_HELD);
    if (status != UNIPOOL_INVALID_POINTER) return check(status);
    if (data.get_deleter() != release) return native_->recordStream(data, stream);
    // The native allocator ignores a pointer that lacks its deleter. With no context, none is
    // freed.
    native_->recordStream(c10::DataPtr(data.get(), nullptr, native_->raw_deleter(), data.device()),
                          stream);
  }

  void beginAllocateToPool(DeviceIndex device, MempoolId_t id,
                           std::function<bool(cudaStream_t)> filter) override {
    native_->beginAllocateToPool(device, id, filter);
    unipool_adapter_announce_capture(device, 1);
    std::lock_guard<std::mutex> held(lock_);
    routes_.push_back({device, id, std::move(filter)});
    routes_open_++;
  }

  void endAllocateToPool(DeviceIndex device, MempoolId_t id) override {
    native_->endAllocateToPool(device, id);
    std::lock_guard<std::mutex> held(lock_);
    auto route = std::find_if(routes_.begin(), routes_.end(), [&](const Route &each) {
      return each.device == device && each.id == id;
    });
    if (route == routes_.end()) return;
    routes_.erase(route);
    routes_open_--;
    unipool_adapter_announce_capture(device, -1);
  }

  CheckpointDelta setCheckpointPoolState(DeviceIndex device,
                                         std::shared_ptr<AllocatorState> state) override {
    CheckpointDelta delta = native_->setCheckpointPoolState(device, std::move(state));
    for (c10::DataPtr &data : delta.dataptrs_allocd) {
      TORCH_INTERNAL_ASSERT(data.compare_exchange_deleter(native_->raw_deleter(), release));
    }
    refresh(device);
    return delta;
  }

  DeviceStats getDeviceStats(DeviceIndex device) override { return refresh(device).read(); }

  void resetAccumulatedStats(DeviceIndex device) override {
    native_->resetAccumulatedStats(device);
    refresh(device).reset(false);
  }

  void resetPeakStats(DeviceIndex device) override {
    native_->resetPeakStats(device);
    refresh(device).reset(true);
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
    if (size) *size = Ledger::rounded(block.size);
    return ptr;
  }

  ShareableHandle shareIpcHandle(void *ptr) override {
    TORCH_CHECK(
        !in_pool(ptr),
        "memory that another framework took from unipool cannot be sent to another process; "
        "send a clone() of the tensor");
    return native_->shareIpcHandle(ptr);
  }

  void attachOutOfMemoryObserver(OutOfMemoryObserver observer) override {
    native_->attachOutOfMemoryObserver(observer);
    std::lock_guard<std::mutex> held(lock_);
    observers_.push_back(std::move(observer));
  }

  // Starting both devices opens their pools to each other.
  void enablePeerAccess(DeviceIndex device, DeviceIndex peer) override {
    native_->enablePeerAccess(device, peer);
    stats_of(device);
    stats_of(peer);
  }

  cudaError_t memcpyAsync(void *to, int to_device, const void *from, int from_device, size_t size,
                          cudaStream_t stream, bool peer_access) override {
    if (peer_access || to_device == from_device) {
      return native_->memcpyAsync(to, to_device, from, from_device, size, stream, peer_access);
    }
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
  }

  // The pool cannot be exported, so a storage moves out when it is first shared. Its old block is
  // held until the storage dies, because a graph or a DLPack view may still point there.
  void make_exportable(c10::StorageImpl &storage) {
    unipool_block_info old;
    if (storage.data_ptr().get_deleter() != release ||
        !unipool_adapter_find(storage.mutable_data(), &old)) {
      return;
    }
    c10::cuda::CUDAGuard guard(cuda(old.device));
    cudaStream_t stream = c10::cuda::getCurrentCUDAStream().stream();
    void *ptr = take_from_native({old.size, old.device, stream, UNIPOOL_KEPT, owner_});
    c10::DataPtr moved(ptr, ptr, release, cuda(old.device));
    C10_CUDA_CHECK(cudaDeviceSynchronize());
    C10_CUDA_CHECK(cudaMemcpyAsync(ptr, old.ptr, old.size, cudaMemcpyDefault, stream));
    C10_CUDA_CHECK(cudaStreamSynchronize(stream));
    storage.set_data_ptr(std::move(moved)).release_context();
    if (history_.enabled()) history_.freeing(old);
    devices_[old.device].ledger.remove(old.size);
    std::lock_guard<std::mutex> held(lock_);
    left_behind_[ptr] = old.ptr;
  }

  // Frees what destroyed graphs and older tensors have left in the native allocator's cache.
  void empty_native_cache() {
    if (native_->initialized() && !routes_open_) native_->emptyCache();
  }

 private:
  struct Route {
    DeviceIndex device;
    MempoolId_t id;
    std::function<bool(cudaStream_t)> filter;
  };

  struct Device {
    Ledger ledger;
    std::atomic<bool> fraction_read{false};
    std::atomic<bool> uses_native{false};
  };

  static DeviceIndex current_device() {
    DeviceIndex device = 0;
    C10_CUDA_CHECK(c10::cuda::GetDevice(&device));
    return device;
  }

  static void check(unipool_status status) {
    TORCH_CHECK(!status, "unipool: ", unipool_last_error());
  }

  static unipool_stats stats_of(int device) {
    unipool_stats stats = {};
    stats.struct_size = sizeof stats;
    check(unipool_get_stats(&stats, device));
    return stats;
  }

  void limit_to(double fraction, DeviceIndex device) {
    auto bytes =
        static_cast<uint64_t>(fraction * static_cast<double>(stats_of(device).device_total));
    check(unipool_adapter_limit_owner(device, owner_,
                                      fraction < 1 ? std::max<uint64_t>(bytes, 1) : 0));
  }

  Ledger &refresh(int device) {
    DeviceStats native = native_->getDeviceStats(static_cast<DeviceIndex>(device));
    Ledger &ledger = devices_.at(device).ledger;
    ledger.absorb(native);
    ledger.note_idle(unipool_adapter_idle_bytes(device));
    return ledger;
  }

  void *take_on_current_stream(size_t size, DeviceIndex device) {
    CUDAStream stream = c10::cuda::getCurrentCUDAStream(device);
    cudaStream_t handle = stream.stream();
    return take({size, device, handle, is_external(stream, handle) ? UNIPOOL_MORTAL : UNIPOOL_KEPT,
                 owner_});
  }

  void *take(const unipool_request &request) {
    if (routes_open_ && is_routed(request)) return take_from_native(request);
    if (request.lifetime == UNIPOOL_MORTAL) external_seen_ = true;
    unipool_block_info block = {unipool_adapter_try_alloc(&request), request.size, request.device,
                                request.stream};
    bool missed = !block.ptr;
    if (missed) {
      prepare_for_driver(static_cast<DeviceIndex>(request.device));
      unipool_status status = unipool_adapter_alloc(&block.ptr, &request);
      if (status == UNIPOOL_OUT_OF_MEMORY) return out_of_memory(request);
      check(status);
    }
    Ledger &ledger = devices_[request.device].ledger;
    ledger.add(request.size);
    if (missed) ledger.note_idle(unipool_adapter_idle_bytes(request.device));
    if (history_.enabled()) history_.allocated(block);
    report(block, 1);
    return block.ptr;
  }

  void prepare_for_driver(DeviceIndex device) {
    // Code that calls the driver counts on the context that a native allocation makes current.
    thread_local bool has_context = false;
    if (!std::exchange(has_context, true)) C10_CUDA_CHECK(cudaSetDevice(device));
    // The fraction may have been set by a variable, or before this allocator was installed.
    std::atomic<bool> &fraction_read = devices_.at(device).fraction_read;
    if (!fraction_read && !fraction_read.exchange(true)) {
      limit_to(native_->getMemoryFraction(device), device);
      refresh(device);
    }
  }

  bool is_routed(const unipool_request &request) {
    std::lock_guard<std::mutex> held(lock_);
    return std::any_of(routes_.begin(), routes_.end(), [&](const Route &route) {
      return route.device == request.device && route.filter(request.stream);
    });
  }

  void *take_from_native(const unipool_request &request) {
    void *ptr = nullptr;
    try {
      ptr = native_->raw_alloc_with_stream(request.size, request.stream);
    } catch (const c10::OutOfMemoryError &) {
      if (!unipool_adapter_idle_bytes(request.device)) throw;
      check(unipool_trim(request.device));
      ptr = native_->raw_alloc_with_stream(request.size, request.stream);
    }
    devices_.at(request.device).uses_native = true;
    refresh(request.device);
    return ptr;
  }

  void give_to_native(void *ptr) {
    std::unique_lock<std::mutex> held(lock_);
    auto old = left_behind_.extract(ptr);
    held.unlock();
    native_->raw_delete(ptr);
    if (old) unipool_adapter_free(old.mapped(), UNIPOOL_NO_STREAM, nullptr);
    for (int device = 0; device < UNIPOOL_MAX_DEVICES; device++) {
      if (devices_[device].uses_native) refresh(device);
    }
  }

  void *out_of_memory(const unipool_request &request) {
    std::string message = unipool_last_error();
    // Tensors whose receiving processes have finished are freed only when someone asks.
    for (const std::string &name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
      if (c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute()) return take(request);
    }
    if (pools_lending_ > 0) return take_from_native(request);

    unipool_stats stats = stats_of(request.device);
    Ledger &ledger = refresh(request.device);
    Ledger::Totals totals = ledger.note_idle(unipool_adapter_idle_bytes(request.device));
    ledger.count_failure();
    if (history_.enabled()) history_.failed(request, stats.device_free);
    c10::reportOutOfMemoryToProfiler(static_cast<int64_t>(request.size), totals.allocated,
                                     totals.reserved, cuda(request.device));
    std::unique_lock<std::mutex> held(lock_);
    std::vector<OutOfMemoryObserver> observers = observers_;
    held.unlock();
    for (const OutOfMemoryObserver &observer : observers) {
      observer(request.device, request.size, stats.device_total, stats.device_free);
    }
    TORCH_CHECK_WITH(OutOfMemoryError, false, message);
  }

  // Tells the profiler and the stream sanitizer, if they are on.
  void report(const unipool_block_info &block, int64_t sign) {
    if (C10_UNLIKELY(c10::memoryProfilingEnabled())) {
      Ledger::Totals totals =
          devices_[block.device].ledger.note_idle(unipool_adapter_idle_bytes(block.device));
      c10::reportMemoryUsageToProfiler(block.ptr, sign * Ledger::rounded(block.size),
                                       totals.allocated, totals.reserved, cuda(block.device));
    }
    const c10::impl::PyInterpreter *sanitizer = c10::impl::GPUTrace::get_trace();
    if (C10_LIKELY(!sanitizer)) return;
    auto address = reinterpret_cast<uintptr_t>(block.ptr);
    sign > 0 ? (*sanitizer)->trace_gpu_memory_allocation(c10::kCUDA, address)
             : (*sanitizer)->trace_gpu_memory_deallocation(c10::kCUDA, address);
  }

  void add_pool_blocks(SnapshotInfo &info, bool with_traces) override {
    using Blocks = std::vector<unipool_block_info>;
    Blocks blocks;
    unipool_adapter_visit(
        owner_,
        [](const unipool_block_info *block, void *all) {
          static_cast<Blocks *>(all)->push_back(*block);
        },
        &blocks);
    std::sort(blocks.begin(), blocks.end(),
              [](const auto &a, const auto &b) { return a.ptr < b.ptr; });
    for (const unipool_block_info &block : blocks) history_.add_segment(info, block);
    if (with_traces) history_.add_traces(info);
  }

  void set_history(const HistorySettings &settings) override { history_.configure(settings); }
  void trim_pool() override { check(unipool_trim(UNIPOOL_ALL_DEVICES)); }
  Context context_of(const void *ptr) override { return history_.context_of(ptr); }

  bool in_pool(const void *ptr) override {
    unipool_block_info block;
    return unipool_adapter_find(const_cast<void *>(ptr), &block);
  }

  const unipool_owner owner_;
  std::atomic<int> routes_open_{0};
  std::atomic<bool> external_seen_{false};
  History history_;
  std::array<Device, UNIPOOL_MAX_DEVICES> devices_;
  std::mutex lock_;
  std::vector<Route> routes_;
  std::vector<OutOfMemoryObserver> observers_;
  std::unordered_map<void *, void *> left_behind_;
};

void release(void *ptr) { instance->raw_delete(ptr); }

// Returns NULL, or the error's text, since the callers are C.
template <typename Action>
const char *guarded(const Action &action) noexcept {
  thread_local std::string message;
  try {
    action();
    return nullptr;
  } catch (const std::exception &error) {
    return (message = error.what()).c_str();
  }
}

}  // namespace

extern "C" UNIPOOL_API const char *unipool_torch_install(unipool_owner owner) {
  return guarded([&] {
    if (instance) return;
    instance = new Allocator(get(), owner);
    allocator.store(instance);
    c10::SetAllocator(c10::DeviceType::CUDA, instance);
    unipool_adapter_on_shortage([] { guarded([] { instance->empty_native_cache(); }); });
    instance->empty_native_cache();
  });
}

extern "C" UNIPOOL_API const char *unipool_torch_make_exportable(c10::StorageImpl *storage) {
  return guarded([&] { instance->make_exportable(*storage); });
}

}  // namespace unipool
