#include "lib/frameworks/torch/pinned.h"

#include <algorithm>

#if UNIPOOL_TORCH_HAS_HOST_ALLOCATOR
namespace unipool {
namespace {

// PyTorch's share of the host pool, as torch.cuda.host_memory_stats() reports it.
class PinnedCounters {
 public:
  void change(int64_t blocks, int64_t bytes) {
    std::lock_guard<std::mutex> guard(mutex_);
    add(blocks_, blocks);
    add(bytes_, bytes);
  }

  void reset(bool peaks) {
    std::lock_guard<std::mutex> guard(mutex_);
    catch_up();
    for (Stat *stat : {&blocks_, &bytes_, &segments_, &reserved_}) {
      peaks ? stat->reset_peak() : stat->reset_accumulated();
    }
  }

  void note_peak() {
    std::lock_guard<std::mutex> guard(mutex_);
    catch_up();
  }

  // Reading the pool's size takes driver calls, which a steady loop is spared.
  void note_any_growth() {
    uint64_t growths = unipool_adapter_host_growths();
    if (growths_.exchange(growths) != growths) note_peak();
  }

  void add_to(at::HostStats &stats) {
    std::lock_guard<std::mutex> guard(mutex_);
    catch_up();
    auto fields = host_stat_fields(stats, 0);
    const Stat *ours[] = {&blocks_, &bytes_, &segments_, &reserved_};
    for (size_t index = 0; index < fields.size(); index++) {
      fields[index]->current += ours[index]->current;
      fields[index]->peak += ours[index]->peak;
      fields[index]->allocated += ours[index]->allocated;
      fields[index]->freed += ours[index]->freed;
    }
    stats.num_host_alloc += segments_.allocated;
    stats.num_host_free += segments_.freed;
  }

 private:
  using Stat = c10::CachingAllocator::Stat;

  static void add(Stat &stat, int64_t change) {
    change < 0 ? stat.decrease(-change) : stat.increase(change);
  }

  // The whole pool counts as reserved, less other libraries' live blocks. Each growth of that
  // counts as a segment.
  void catch_up() {
    if (!unipool_adapter_host_in_use()) return;
    unipool_stats pool = stats_of(UNIPOOL_HOST);
    auto others = std::max<int64_t>(static_cast<int64_t>(pool.allocated) - bytes_.current, 0);
    int64_t change = static_cast<int64_t>(pool.reserved) - others - reserved_.current;
    add(reserved_, change);
    add(segments_, change > 0 ? 1 : reserved_.current ? 0 : -segments_.current);
  }

  std::mutex mutex_;
  Stat blocks_;
  Stat bytes_;
  Stat segments_;
  Stat reserved_;
  std::atomic<uint64_t> growths_{0};
};

// Never destroyed, since tensors outlive static objects.
inline PinnedCounters &pinned_counters() {
  static auto *kept = new PinnedCounters;
  return *kept;
}

void free_pinned(void *ptr) { Pinned::try_free(ptr); }

}  // namespace

Pinned &Pinned::install(unipool_owner owner) {
  static Pinned *pinned = [&] {
    auto *made = new Pinned(at::getHostAllocator(at::kCUDA), owner);
    for (int priority = 0; priority <= UINT8_MAX && at::getHostAllocator(at::kCUDA) != made;
         priority++) {
      at::setHostAllocator(at::kCUDA, made, priority);
    }
    return made;
  }();
  return *pinned;
}

unipool_status Pinned::take(void **ptr, size_t size,
                            decltype(unipool_adapter_host_alloc) *on_a_miss) {
  *ptr = unipool_adapter_host_try_alloc(size, owner_, UNIPOOL_REUSE_AFTER_STREAMS);
  bool missed = !*ptr && size;
  if (missed) {
    // The core is asked first, since a forked child must not call CUDA.
    int device = 0;
    unipool_status status = unipool_adapter_current_device(&device);
    if (status) return status;
    status = on_a_miss(ptr, size, owner_, UNIPOOL_REUSE_AFTER_STREAMS, current_device());
    if (status) return status;
  }
  if (size) pinned_counters().change(1, static_cast<int64_t>(size));
  if (missed) pinned_counters().note_any_growth();
  return UNIPOOL_OK;
}

bool Pinned::try_free(void *ptr) {
  size_t size = unipool_adapter_host_drop(ptr);
  if (size) pinned_counters().change(-1, -static_cast<int64_t>(size));
  return size;
}

c10::DataPtr Pinned::allocate(size_t size) {
  if (C10_UNLIKELY(private_pools_ > 0) && belongs_to_private_pool()) {
    return native_->allocate(size);
  }
  void *ptr = nullptr;
  unipool_status status = take(&ptr, size, unipool_adapter_host_alloc);
  TORCH_CHECK_WITH(OutOfMemoryError, status != UNIPOOL_OUT_OF_MEMORY, unipool_last_error());
  check(status);
  return {ptr, ptr, free_pinned, c10::kCPU};
}

// A view's `context` is where its block starts. An alias, as from NumPy, has only its address.
bool Pinned::record_event(void *ptr, void *context, c10::Stream stream) {
  if (native_->record_event(ptr, context, stream)) return true;
  c10::cuda::CUDAStream on(stream);
  for (void *address : {context, ptr}) {
    unipool_status status = unipool_adapter_host_record(address, on.stream(), on.device_index(),
                                                        lifetime_of(on, on.stream()));
    if (status == UNIPOOL_INVALID_POINTER) continue;
    check(status);
    return true;
  }
  return false;
}

void Pinned::empty_cache() {
  native_->empty_cache();
  pinned_counters().note_peak();
  check(unipool_trim(UNIPOOL_HOST));
}

void Pinned::copy_data(void *to, const void *from, size_t size) const {
  default_copy_data(to, from, size);
}

at::HostStats Pinned::get_stats() {
  at::HostStats stats = native_->get_stats();
  pinned_counters().add_to(stats);
  return stats;
}

void Pinned::reset_accumulated_stats() {
  native_->reset_accumulated_stats();
  pinned_counters().reset(false);
}

void Pinned::reset_peak_stats() {
  native_->reset_peak_stats();
  pinned_counters().reset(true);
}

void Pinned::pool_opened(MempoolId_t id, Filter filter) {
  std::lock_guard<std::mutex> guard(mutex_);
  filters_.emplace(id, std::move(filter));
  private_pools_++;
}

void Pinned::pool_closed(MempoolId_t id) {
  std::lock_guard<std::mutex> guard(mutex_);
  private_pools_ -= static_cast<int>(filters_.erase(id));
}

void Pinned::thread_pool_opened() {
  pools_of_thread_++;
  private_pools_++;
}

void Pinned::thread_pool_closed() {
  pools_of_thread_--;
  private_pools_--;
}

bool Pinned::belongs_to_private_pool() {
  if (pools_of_thread_ > 0) return true;
  c10::Stream current = c10::cuda::getCurrentCUDAStream();
  std::lock_guard<std::mutex> guard(mutex_);
  return std::any_of(filters_.begin(), filters_.end(),
                     [&](const auto &each) { return each.second(current); });
}

extern "C" UNIPOOL_API unipool_status unipool_torch_install_pinned(unipool_owner owner) {
  return guarded([&] { Pinned::install(owner); });
}

}  // namespace unipool
#endif
