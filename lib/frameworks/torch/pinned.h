// PyTorch's allocator of pinned memory, on the host pool. What a graph or a MemPool allocates stays
// with the native allocator, which knows their rules.
#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "lib/frameworks/torch/compat.h"

#if UNIPOOL_TORCH_HAS_HOST_ALLOCATOR
namespace unipool {

class Pinned final : public HostForwarder {
 public:
  // Installs it on the first call. It is never destroyed.
  static Pinned &install(unipool_owner owner);

  // Tries the cache, and then `on_a_miss`.
  unipool_status take(void **ptr, size_t size, decltype(unipool_adapter_host_alloc) *on_a_miss);

  // False for memory that is not the pool's.
  static bool try_free(void *ptr);

  c10::DataPtr allocate(size_t size) override;
  bool record_event(void *ptr, void *context, c10::Stream stream) override;
  void empty_cache() override;
  void copy_data(void *to, const void *from, size_t size) const override;
  at::HostStats get_stats() override;
  void reset_accumulated_stats() override;
  void reset_peak_stats() override;

 private:
  Pinned(at::HostAllocator *native, unipool_owner owner) : HostForwarder(native), owner_(owner) {}

  void pool_opened(MempoolId_t id, Filter filter) override;
  void pool_closed(MempoolId_t id) override;
  void thread_pool_opened() override;
  void thread_pool_closed() override;
  bool belongs_to_private_pool();

  const unipool_owner owner_;
  std::atomic<int> private_pools_{0};  // how many are open, for any thread
  static inline thread_local int pools_of_thread_ = 0;
  std::mutex mutex_;
  std::map<MempoolId_t, Filter> filters_;
};

}  // namespace unipool
#endif
