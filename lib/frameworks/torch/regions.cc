#include "lib/frameworks/torch/regions.h"

#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/util/ScopeExit.h>
#include <dlfcn.h>
#include <execinfo.h>

#include <algorithm>
#include <cstring>

namespace unipool {
namespace {

// A segment starts this far into its block, or freeing its first tensor would free the block.
constexpr size_t kGuard = 512;

// Thrown through the native allocator when it asks for a segment that has not been prepared.
struct SegmentWanted {
  size_t size;
};

thread_local void **prepared_segment = nullptr;  // set within provide_for

// A workspace looks like any other request, so only its callers tell. Those that PyTorch exports
// are getCurrentCUDABlasHandle, getCUDABlasLtWorkspace and the like, at most a few frames up.
bool is_called_for_blas() {
  std::array<void *, 8> frames = {};
  int count = backtrace(frames.data(), frames.size());
  return std::any_of(frames.begin(), frames.begin() + count, [](const void *frame) {
    Dl_info found;
    return dladdr(frame, &found) && found.dli_sname && strstr(found.dli_sname, "CUDABlas");
  });
}

}  // namespace

// A MemPool exists before it is first opened, so a new pool is a graph's. Expandable segments, if
// the program has asked for them, cannot come from another allocator.
bool RegionSegments::create_if_new(DeviceIndex device, MempoolId_t id) {
  if (!unipool_adapter_current_region(owner_) || CUDAAllocatorConfig::expandable_segments())
    return false;
  try {
    native_->getPoolUseCount(device, id);
    return false;
  } catch (const c10::Error &) {  // only so does it say that there is no such pool
    return create_pool(native_, device, id, *this);
  }
}

// The native allocator holds its lock when it asks for a segment, and recovery from out of memory
// may need that lock or the GIL. So its call is unwound, and made again once the segment is ready.
void *RegionSegments::provide_for(const unipool_request &request,
                                  c10::function_ref<void *()> native_call) {
  void *segment = nullptr;
  void **outer = std::exchange(prepared_segment, &segment);
  auto end = c10::make_scope_exit([&] {
    prepared_segment = outer;
    raw_delete(segment);
  });
  try {
    return native_call();
  } catch (const SegmentWanted &wanted) {
    segment = take(wanted.size);
  }
  return segment ? native_->raw_alloc_with_stream(request.size, request.stream) : nullptr;
}

void *RegionSegments::raw_alloc(size_t size) {
  if (!prepared_segment) return take(size);  // for a storage that is older than our allocator
  if (!*prepared_segment) throw SegmentWanted{size};
  return std::exchange(*prepared_segment, nullptr);
}

// The block has no stream, so it is reused only once every replay has finished.
void RegionSegments::raw_delete(void *segment) {
  if (segment)
    unipool_adapter_free(static_cast<char *>(segment) - kGuard, UNIPOOL_NO_STREAM, nullptr);
}

void *RegionSegments::take(size_t size) const {
  unipool_request request = {size + kGuard,          current_device(), UNIPOOL_NO_STREAM,
                             UNIPOOL_STREAM_MAY_DIE, owner_,           true};
  void *block = nullptr;
  return found_room(unipool_adapter_alloc(&block, &request)) ? static_cast<char *>(block) + kGuard
                                                             : nullptr;
}

// Reading the names takes milliseconds and the loader's lock, so it is done once for each caller.
bool LastingBlocks::is_lasting(const void *caller) {
  if (registering_generators) return true;
  for (const Caller *known = callers_; known; known = known->next) {
    if (known->address == caller) return known->for_blas;
  }
  auto *added = new Caller{caller, is_called_for_blas(), callers_};
  while (!callers_.compare_exchange_weak(added->next, added)) continue;
  return added->for_blas;
}

c10::DataPtr LastingBlocks::lend(const PrivatePool &pool, const unipool_request &request,
                                 c10::function_ref<c10::DataPtr()> take) {
  Shared block;
  std::unique_lock<std::mutex> held(lock_);
  for (const Kept &each : kept_[pool]) {
    if (each.block.use_count() == 1 && each.size == request.size && each.stream == request.stream)
      block = each.block;
  }
  if (!block) {
    held.unlock();
    block = std::make_shared<c10::DataPtr>(take());
    held.lock();
    kept_[pool].push_back({block, request.size, request.stream});
  }
  return {block->get(), new Shared(block), [](void *lent) { delete static_cast<Shared *>(lent); },
          block->device()};
}

void LastingBlocks::forget_if_last(CUDAAllocator *native, const PrivatePool &pool) {
  if (!*regions_in_use_ || native->getPoolUseCount(pool.first, pool.second) > 1) return;
  std::vector<Kept> gone;  // freed after the lock is left
  std::lock_guard<std::mutex> held(lock_);
  if (auto found = kept_.extract(pool)) gone = std::move(found.mapped());
}

}  // namespace unipool
