// PyTorch's allocator of pinned memory, on the host pool. It can be replaced from PyTorch 2.8 on.
#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAStream.h>

#include "lib/torch/core.h"

namespace unipool {

using c10::cuda::MempoolId_t;  // PyTorch 2.8 has it nowhere else

// What PyTorch holds of the host pool, in its own terms.
class PinnedBooks {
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

  template <typename Stats>
  void add_to(Stats &stats) {
    std::lock_guard<std::mutex> guard(mutex_);
    catch_up();
    auto fields = fields_of(stats, 0);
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

  // PyTorch has renamed the four.
  template <typename Stats>
  static auto fields_of(Stats &all, int) -> std::array<decltype(&all.active_bytes), 4> {
    return {&all.active_requests, &all.active_bytes, &all.allocations, &all.allocated_bytes};
  }
  template <typename Stats>
  static std::array<Stat *, 4> fields_of(Stats &all, long) {
    return {&all.allocation, &all.allocated_bytes, &all.segment, &all.reserved_bytes};
  }

  // All of the pool but the others' live blocks is there for PyTorch, and each growth of that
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

// A template, so that a method that this PyTorch lacks is never compiled. For the same reason those
// do not say `override`.
template <typename Base>
class PinnedAllocator final : public Base {
 public:
  PinnedAllocator(Base *native, unipool_owner owner) : native_(native), owner_(owner) {}

  c10::DataPtr allocate(size_t size) override {
    if (C10_UNLIKELY(private_pools_ > 0) && belongs_to_private_pool()) {
      return native_->allocate(size);
    }
    void *ptr = nullptr;
    unipool_status status = take(&ptr, size, unipool_adapter_host_alloc);
    TORCH_CHECK_WITH(OutOfMemoryError, status != UNIPOOL_OUT_OF_MEMORY, unipool_last_error());
    check(status);
    return {ptr, ptr, give, c10::kCPU};
  }

  unipool_status take(void **ptr, size_t size, decltype(unipool_adapter_host_alloc) *on_a_miss) {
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
    if (size) books().change(1, static_cast<int64_t>(size));
    if (missed) books().note_any_growth();
    return UNIPOOL_OK;
  }

  // False for memory that is not the pool's.
  static bool try_give(void *ptr) {
    size_t size = unipool_adapter_host_drop(ptr);
    if (size) books().change(-1, -static_cast<int64_t>(size));
    return size;
  }

  // A view's `context` is where its block starts. An alias, as from NumPy, has only its address.
  bool record_event(void *ptr, void *context, c10::Stream stream) override {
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

  void empty_cache() override {
    native_->empty_cache();
    books().note_peak();
    check(unipool_trim(UNIPOOL_HOST));
  }

  void copy_data(void *to, const void *from, size_t size) const override {
    this->default_copy_data(to, from, size);
  }

  at::HostStats get_stats() override {
    at::HostStats stats = native_->get_stats();
    books().add_to(stats);
    return stats;
  }

  void reset_accumulated_stats() override {
    native_->reset_accumulated_stats();
    books().reset(false);
  }

  void reset_peak_stats() override {
    native_->reset_peak_stats();
    books().reset(true);
  }

  // What a graph or a MemPool allocates stays with the native allocator, which knows their rules.
  void begin_allocate_to_pool(MempoolId_t id, std::function<bool(c10::Stream)> filter) {
    native_->begin_allocate_to_pool(id, filter);
    std::lock_guard<std::mutex> guard(mutex_);
    filters_.emplace(id, std::move(filter));
    private_pools_++;
  }

  void end_allocate_to_pool(MempoolId_t id) {
    native_->end_allocate_to_pool(id);
    std::lock_guard<std::mutex> guard(mutex_);
    private_pools_ -= static_cast<int>(filters_.erase(id));
  }

  void begin_allocate_current_thread_to_pool(MempoolId_t id) {
    native_->begin_allocate_current_thread_to_pool(id);
    pools_of_thread_++;
    private_pools_++;
  }

  void end_allocate_current_thread_to_pool(MempoolId_t id) {
    native_->end_allocate_current_thread_to_pool(id);
    pools_of_thread_--;
    private_pools_--;
  }

  void create_pool(MempoolId_t id) { native_->create_pool(id); }
  void release_pool(MempoolId_t id) { native_->release_pool(id); }
  bool retain_pool(MempoolId_t id) { return native_->retain_pool(id); }
  int get_pool_use_count(MempoolId_t id) { return native_->get_pool_use_count(id); }
  bool is_host_mem_pool(MempoolId_t id) { return native_->is_host_mem_pool(id); }

 private:
  static PinnedBooks &books() {
    static auto *kept = new PinnedBooks;
    return *kept;
  }

  static void give(void *ptr) { try_give(ptr); }

  bool belongs_to_private_pool() {
    if (pools_of_thread_ > 0) return true;
    c10::Stream current = c10::cuda::getCurrentCUDAStream();
    std::lock_guard<std::mutex> guard(mutex_);
    return std::any_of(filters_.begin(), filters_.end(),
                       [&](const auto &each) { return each.second(current); });
  }

  Base *const native_;
  const unipool_owner owner_;
  std::atomic<int> private_pools_{0};
  static inline thread_local int pools_of_thread_ = 0;
  std::mutex mutex_;
  std::map<MempoolId_t, std::function<bool(c10::Stream)>> filters_;
};

using Pinned = PinnedAllocator<at::HostAllocator>;

inline Pinned &install_pinned(unipool_owner owner) {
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

}  // namespace unipool
