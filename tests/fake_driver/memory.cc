// Plain memory, and what can be asked of an address.
#include "tests/fake_driver/memory.h"

#include "tests/fake_driver/control.h"
#include "tests/fake_driver/mappings.h"

namespace fake {
namespace {

constexpr uint64_t kLeastCounted = 4096;
constexpr uint64_t kHostPage = 4096;

uint64_t counted(uint64_t plain_size) { return plain_size < kLeastCounted ? 0 : plain_size; }

CUresult allocate_plain(CUdeviceptr *ptr, size_t size, bool on_device) {
  CUcontext context = nullptr;
  FAKE_TRY(current_context(context));
  size = round_up(size);
  int device = on_device ? context->device : kHost;
  if (on_device && !take_after_trimming(device, counted(size), nullptr))
    return CUDA_ERROR_OUT_OF_MEMORY;
  *ptr = state().plain.take(size, on_device || size < kHostPage ? 1 : kHostPage);
  if (!*ptr) {
    if (on_device) release_to_device(device, counted(size));
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  state().outstanding += counted(size);
  state().allocations[*ptr] = {
      size, device, nullptr, context->whole, ++state().allocations_made, History()};
  return CUDA_SUCCESS;
}

Allocations::iterator erase_plain(Allocations::iterator found) {
  const auto &[address, allocation] = *found;
  if (allocation.device != kHost) release_to_device(allocation.device, counted(allocation.size));
  state().outstanding -= counted(allocation.size);
  state().plain.give(address, allocation.size);
  return state().allocations.erase(found);
}

// Waits for the allocation's own context, and for no other.
CUresult free_plain(CUdeviceptr address) {
  auto found = state().allocations.find(address);
  if (found != state().allocations.end() && found->second.foreign) return close_foreign(found);
  if (found == state().allocations.end() || found->second.pool) return kInvalidValue;
  CUcontext context = found->second.context;
  Clock work = all_work(context);
  bool waits = !work.finished();
  context->frees_waiting += waits;
  wait_for_work(work, true);
  if (waits) {
    context->frees_waiting--;
    wake_waiters();
    found = state().allocations.find(address);
    if (found == state().allocations.end()) return kInvalidValue;
  }
  work.observe(false);
  if (!found->second.history.all_before(Clock())) {
    violation("%#llx was freed with another context's work on it pending", address);
  }
  erase_plain(found);
  return CUDA_SUCCESS;
}

}  // namespace

bool is_allocated(CUdeviceptr address) { return containing(address) || is_mapped(address); }

bool overruns(CUdeviceptr address, size_t size) {
  if (is_mapped(address)) return !is_mapped(address, size);
  const auto *found = containing(address);
  return found && address + size > found->first + found->second.size;
}

void use(const Stream &stream, Step step, CUdeviceptr address, size_t size, Access access) {
  if (is_mapped(address, size)) return use_mapped(stream, step, address, size, access);
  auto *found = containing(address);
  if (!found || address + size > found->first + found->second.size) {
    violation("%#llx was used, and is not allocated", address);
  }
  if (!found->second.history.add(stream.clock, step, address, address + size, access)) {
    violation("%#llx was used before earlier work on it was ordered first", address);
  }
}

void require_peer_access(const Stream &stream, CUdeviceptr address) {
  if (is_mapped(address)) return require_mapped_access(stream, address);
  const Allocation &target = containing(address)->second;
  bool elsewhere = target.device != kHost && target.device != stream.device;
  if (target.pool && elsewhere && !target.pool->peers.count(stream.device)) {
    violation("device %d has no access to %#llx", stream.device, address);
  }
}

void free_plain_memory_of(CUcontext context) {
  for (auto each = state().allocations.begin(); each != state().allocations.end();) {
    each = each->second.context == context ? erase_plain(each) : std::next(each);
  }
}

}  // namespace fake

using namespace fake;

uint64_t fake_cuda_outstanding() {
  uint64_t bytes = 0;
  under_lock_and_wake([&] { bytes = state().outstanding; });
  return bytes;
}

CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total) {
  FAKE_CALL(0);
  FAKE_TRY(require_relaxed());
  int device = 0;
  FAKE_TRY(current_device(device));
  *total = settings().capacity;
  *free_bytes = device_free(device);
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr *ptr, size_t size) {
  FAKE_CALL_BEHIND_FREES(0);
  FAKE_TRY(require_relaxed());
  return allocate_plain(ptr, size, true);
}

CUresult cuMemAllocPitch_v2(CUdeviceptr *ptr, size_t *pitch, size_t width, size_t height,
                            unsigned) {
  FAKE_CALL_BEHIND_FREES(0);
  FAKE_TRY(require_relaxed());
  *pitch = (width + 511) / 512 * 512;
  return allocate_plain(ptr, *pitch * height, true);
}

// The kernel reports its arguments.
extern "C" CUresult cuLaunchCooperativeKernel(fake_kernel *kernel, unsigned x, unsigned y,
                                              unsigned z, unsigned width, unsigned height,
                                              unsigned depth, unsigned shared, CUstream stream,
                                              std::vector<uintptr_t> *report) {
  FAKE_CALL_BEHIND_FREES(0);
  auto finds_room = [](size_t size) {
    CUdeviceptr taken = 0;
    if (size && allocate_plain(&taken, size, true)) return false;
    if (size) erase_plain(state().allocations.find(taken));
    return true;
  };
  if (kernel->failed_to_load) return CUDA_ERROR_UNKNOWN;
  kernel->failed_to_load = !finds_room(kernel->code);
  if (kernel->failed_to_load || !finds_room(kernel->stack)) return CUDA_ERROR_OUT_OF_MEMORY;
  if (report)
    *report = {x, y, z, width, height, depth, shared, reinterpret_cast<uintptr_t>(stream)};
  return CUDA_SUCCESS;
}

extern "C" CUresult cuLaunchCooperativeKernel_ptsz(fake_kernel *kernel, unsigned x, unsigned y,
                                                   unsigned z, unsigned width, unsigned height,
                                                   unsigned depth, unsigned shared, CUstream stream,
                                                   std::vector<uintptr_t> *report) {
  return cuLaunchCooperativeKernel(kernel, x, y, z, width, height, depth, shared,
                                   stream ? stream : CU_STREAM_PER_THREAD, report);
}

CUresult cuMemAllocManaged(CUdeviceptr *ptr, size_t size, unsigned) {
  FAKE_CALL_BEHIND_FREES(0);
  FAKE_TRY(require_relaxed());
  return allocate_plain(ptr, size, false);
}

CUresult cuMemHostAlloc(void **ptr, size_t size, unsigned) {
  FAKE_CALL_BEHIND_FREES(0);
  FAKE_TRY(require_relaxed());
  CUdeviceptr address = 0;
  FAKE_TRY(allocate_plain(&address, size, false));
  state().allocations[address].pinned = true;
  *ptr = reinterpret_cast<void *>(address);
  return CUDA_SUCCESS;
}

CUresult cuMemFree_v2(CUdeviceptr ptr) {
  FAKE_CALL(0);
  FAKE_TRY(require_relaxed());
  return free_plain(ptr);
}

CUresult cuMemFreeHost(void *ptr) {
  FAKE_CALL(0);
  FAKE_TRY(require_relaxed());
  return free_plain(reinterpret_cast<CUdeviceptr>(ptr));
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
  int which = attribute;
  FAKE_CALL(which == 17 ? 11030 : 0);
  if (is_mapped(address)) return describe_mapped(value, which, address);
  const auto *found = containing(address);
  if (!found) return kInvalidValue;
  const Allocation &allocation = found->second;
  if (which == CU_POINTER_ATTRIBUTE_CONTEXT) {
    *static_cast<CUcontext *>(value) = allocation.context;
  } else if (which == CU_POINTER_ATTRIBUTE_BUFFER_ID) {
    *static_cast<unsigned long long *>(value) = allocation.id;
  } else if (which == 2) {  // whether it is on the host or on a device
    *static_cast<int *>(value) = allocation.pinned ? 1 : 2;
  } else if (which == 3) {  // the address on the device
    *static_cast<CUdeviceptr *>(value) = address;
  } else if (which == 17) {
    *static_cast<CUmemoryPool *>(value) = allocation.pool;
  } else {
    return kInvalidValue;
  }
  return CUDA_SUCCESS;
}
