// Pools and other memory, and the check that every use is ordered after the uses before it.
#include <algorithm>
#include <array>
#include <cstring>
#include <list>

#include "tests/fake_driver/arena.h"
#include "tests/fake_driver/control.h"

// Memory is reserved in granules. One that holds no block can be mapped anywhere.
struct CUmemPoolHandle_st {
  struct Idle {
    fake::Step freed;
    fake::Clock clock;
  };

  int device = 0;
  bool managed = false;
  bool exportable = false;
  uint64_t cap = 0;
  std::array<uint64_t, 9> attributes{0, 1, 1, 1};
  std::set<int> peers;
  fake::Arena arena;
  std::map<uint64_t, int> blocks_in_granule;
  std::list<Idle> idle;
};

namespace fake {
namespace {

using Pool = CUmemPoolHandle_st;
enum { kThreshold = 4, kReserved, kReservedHigh, kUsed, kUsedHigh };
constexpr int kHost = -1;

struct Allocation {
  uint64_t size = 0;
  int device = kHost;
  Pool *pool = nullptr;
  Step write;
  std::vector<Step> reads;
};

struct State {
  std::map<uint64_t, Allocation> allocations;
  std::list<Pool> pools;
  std::map<int, Pool *> default_pools;
  std::map<int, Pool *> current_pools;
  std::map<int, uint64_t> taken;
  Arena plain;
  uint64_t outstanding = 0;
};

State &state() {
  static auto *instance = new State;
  return *instance;
}

uint64_t round_up(uint64_t size) { return (size + 511) / 512 * 512; }

void adjust(Pool &pool, int attribute, int64_t change) {
  uint64_t value = pool.attributes.at(attribute) += change;
  pool.attributes.at(attribute + 1) = std::max(pool.attributes.at(attribute + 1), value);
  if (attribute == kReserved && !pool.managed) state().taken[pool.device] += change;
}

void trim(Pool &pool, uint64_t keep) {
  for (auto idle = pool.idle.begin(); idle != pool.idle.end();) {
    if (pool.attributes[kReserved] < keep + kGranule) return;
    if (settled(idle->freed)) {
      idle = pool.idle.erase(idle);
      adjust(pool, kReserved, -static_cast<int64_t>(kGranule));
    } else {
      ++idle;
    }
  }
}

bool make_room(int device, uint64_t size, const Pool *spared) {
  for (Pool &pool : state().pools) {
    if (state().taken[device] + size <= settings().capacity) break;
    if (pool.device == device && &pool != spared) trim(pool, 0);
  }
  return state().taken[device] + size <= settings().capacity;
}

// In the driver's order: memory that needs no waiting, new memory, then memory behind other work.
bool map_granule(Pool &pool, Stream &stream) {
  auto idle = std::find_if(pool.idle.begin(), pool.idle.end(), [&](const Pool::Idle &each) {
    return stream.clock.follows(each.freed) || each.clock.finished();
  });
  if (idle == pool.idle.end()) {
    bool capped = pool.cap && pool.attributes[kReserved] + kGranule > pool.cap;
    if (pool.managed || (!capped && make_room(pool.device, kGranule, &pool))) {
      adjust(pool, kReserved, kGranule);
      return true;
    }
    if (pool.idle.empty()) return false;
    idle = pool.idle.begin();
    stream.clock.merge(idle->clock);
  }
  pool.idle.erase(idle);
  return true;
}

CUresult allocate(CUdeviceptr *ptr, size_t size, Pool &pool, CUstream handle) {
  Stream *stream = nullptr;
  FAKE_TRY(resolve_for_work(handle, stream));
  if (stream->capture) violation("an allocation was captured into a graph");
  size = round_up(size);
  uint64_t address = pool.arena.take(size);
  if (!address) return CUDA_ERROR_OUT_OF_MEMORY;
  uint64_t first = address / kGranule;
  uint64_t last = (address + size - 1) / kGranule;
  int mapped = 0;
  for (uint64_t granule = first; granule <= last; granule++) {
    if (pool.blocks_in_granule.count(granule)) continue;
    if (!map_granule(pool, *stream)) {
      // What the attempt reserved stays reserved.
      pool.idle.insert(pool.idle.end(), mapped, Pool::Idle{});
      pool.arena.give(address, size);
      return CUDA_ERROR_OUT_OF_MEMORY;
    }
    mapped++;
  }
  for (uint64_t granule = first; granule <= last; granule++) pool.blocks_in_granule[granule]++;
  adjust(pool, kUsed, static_cast<int64_t>(size));
  state().allocations[address] = {
      size, pool.managed ? kHost : pool.device, &pool, enqueue(*stream), {}};
  state().outstanding += size;
  *ptr = address;
  return CUDA_SUCCESS;
}

CUresult allocate_plain(CUdeviceptr *ptr, size_t size, bool on_device) {
  int device = 0;
  FAKE_TRY(current_device(device));
  size = round_up(size);
  if (on_device && !make_room(device, size, nullptr)) return CUDA_ERROR_OUT_OF_MEMORY;
  *ptr = state().plain.take(size);
  if (!*ptr) return CUDA_ERROR_OUT_OF_MEMORY;
  if (!on_device) device = kHost;
  state().taken[device] += size;
  state().outstanding += size;
  state().allocations[*ptr] = {size, device, nullptr, {}, {}};
  return CUDA_SUCCESS;
}

// Stricter than a real driver, which would wait: the caller must have seen every use finish.
CUresult free_plain(CUdeviceptr address) {
  auto found = state().allocations.find(address);
  if (found == state().allocations.end() || found->second.pool) return kInvalidValue;
  Allocation &allocation = found->second;
  allocation.reads.push_back(allocation.write);
  for (Step step : allocation.reads) {
    if (!Clock().follows(step)) violation("%#llx was freed with work on it pending", address);
  }
  state().taken[allocation.device] -= allocation.size;
  state().outstanding -= allocation.size;
  state().plain.give(address, allocation.size);
  state().allocations.erase(found);
  return CUDA_SUCCESS;
}

Allocation *containing(uint64_t address, uint64_t size) {
  auto found = state().allocations.upper_bound(address);
  if (found == state().allocations.begin()) return nullptr;
  --found;
  return address + size <= found->first + found->second.size ? &found->second : nullptr;
}

Allocation &use(Stream &stream, CUdeviceptr address, size_t size, bool writes) {
  Allocation *allocation = containing(address, size);
  if (!allocation) violation("%#llx was used, and is not allocated", address);
  Step step = enqueue(stream);
  std::vector<Step> &reads = allocation->reads;
  reads.erase(std::remove_if(reads.begin(), reads.end(),
                             [&](Step read) { return stream.clock.follows(read); }),
              reads.end());
  if (!stream.clock.follows(allocation->write) || (writes && !reads.empty())) {
    violation("%#llx was used before earlier work on it was ordered first", address);
  }
  if (writes) {
    allocation->write = step;
  } else {
    reads.push_back(step);
  }
  return *allocation;
}

// A fill stands for a kernel, which unlike a copy needs peer access.
template <typename Word>
CUresult fill(CUdeviceptr address, Word value, size_t count, CUstream handle) {
  Stream *stream = nullptr;
  FAKE_TRY(resolve_for_work(handle, stream));
  return submit(*stream, [=](Stream &on) {
    const Allocation &target = use(on, address, count * sizeof(Word), true);
    if (target.pool && target.device != kHost && target.device != on.device &&
        !target.pool->peers.count(on.device)) {
      violation("device %d has no access to %#llx", on.device, address);
    }
    std::fill_n(reinterpret_cast<Word *>(address), count, value);
  });
}

CUresult copy(void *to, CUdeviceptr from, size_t size, CUstream handle, bool to_device) {
  Stream *stream = nullptr;
  FAKE_TRY(resolve_for_work(handle, stream));
  return submit(*stream, [=](Stream &on) {
    use(on, from, size, false);
    if (to_device) use(on, reinterpret_cast<CUdeviceptr>(to), size, true);
    memcpy(to, reinterpret_cast<void *>(from), size);
  });
}

CUresult default_pool(Pool *&pool, int device) {
  if (!settings().pools) return kNotSupported;
  Pool *&known = state().default_pools[device];
  if (!known) known = &state().pools.emplace_back();
  known->device = device;
  pool = known;
  return CUDA_SUCCESS;
}

CUresult current_pool(Pool *&pool, int device) {
  pool = state().current_pools[device];
  return pool ? CUDA_SUCCESS : default_pool(pool, device);
}

}  // namespace

void release_above_thresholds() {
  for (Pool &pool : state().pools) trim(pool, pool.attributes[kThreshold]);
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
  *free_bytes = *total - state().taken[device];
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *pool, CUdevice device) {
  FAKE_CALL(11020);
  return default_pool(*pool, device);
}

CUresult cuDeviceGetMemPool(CUmemoryPool *pool, CUdevice device) {
  FAKE_CALL(11020);
  return current_pool(*pool, device);
}

CUresult cuDeviceSetMemPool(CUdevice device, CUmemoryPool pool) {
  FAKE_CALL(11020);
  state().current_pools[device] = pool;
  return CUDA_SUCCESS;
}

CUresult cuMemPoolCreate(CUmemoryPool *created, const CUmemPoolProps *props) {
  FAKE_CALL(props->allocType == CU_MEM_ALLOCATION_TYPE_PINNED ? 11020 : 13000);
  FAKE_TRY(require_relaxed());
  uint64_t cap = 0;
  memcpy(&cap, props->reserved, sizeof cap);
  if (cap && settings().version < 12020) return kInvalidValue;
  Pool &pool = state().pools.emplace_back();
  pool.device = props->location.id;
  pool.managed = props->allocType != CU_MEM_ALLOCATION_TYPE_PINNED;
  pool.exportable = props->handleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  pool.cap = cap;
  *created = &pool;
  return CUDA_SUCCESS;
}

CUresult cuMemPoolExportToShareableHandle(void *handle, CUmemoryPool pool,
                                          CUmemAllocationHandleType, unsigned long long) {
  FAKE_CALL(11020);
  if (!pool->exportable) return kInvalidValue;
  *static_cast<int *>(handle) = memfd_create("pool", 0);
  return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
  int which = attribute;
  FAKE_CALL(which > kThreshold ? 11030 : 11020);
  FAKE_TRY(require_relaxed());
  pool->attributes.at(which) = which < kThreshold    ? *static_cast<int *>(value)
                               : which == kThreshold ? *static_cast<uint64_t *>(value)
                                                     : pool->attributes.at(which - 1);
  return CUDA_SUCCESS;
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
  int which = attribute;
  FAKE_CALL(which > kThreshold ? 11030 : 11020);
  FAKE_TRY(require_relaxed());
  memcpy(value, &pool->attributes.at(which), which < kThreshold ? sizeof(int) : sizeof(uint64_t));
  return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAccess(CUmemoryPool pool, const CUmemAccessDesc *access, size_t) {
  FAKE_CALL(11020);
  FAKE_TRY(require_relaxed());
  if (!settings().peers) return kInvalidDevice;
  pool->peers.insert(access->location.id);
  return CUDA_SUCCESS;
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t keep) {
  FAKE_CALL(11020);
  FAKE_TRY(require_relaxed());
  trim(*pool, keep);
  return CUDA_SUCCESS;
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *ptr, size_t size, CUmemoryPool pool,
                                 CUstream stream) {
  FAKE_CALL(11020);
  FAKE_TRY(require_relaxed());
  return allocate(ptr, size, *pool, stream);
}

CUresult cuMemAllocAsync(CUdeviceptr *ptr, size_t size, CUstream handle) {
  FAKE_CALL(11020);
  Stream *stream = nullptr;
  Pool *pool = nullptr;
  FAKE_TRY(resolve(handle, stream));
  FAKE_TRY(current_pool(pool, stream->device));
  return allocate(ptr, size, *pool, handle);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream handle) {
  FAKE_CALL(11020);
  FAKE_TRY(require_relaxed());
  Stream *stream = nullptr;
  FAKE_TRY(resolve_for_work(handle, stream));
  if (stream->capture) return kInvalidValue;
  if (!state().allocations.count(address))
    violation("%#llx was freed, and is not allocated", address);
  Allocation allocation = use(*stream, address, 1, true);
  if (!allocation.pool) violation("%#llx was freed to a pool that it is not from", address);
  Pool &pool = *allocation.pool;
  for (uint64_t granule = address / kGranule; granule * kGranule < address + allocation.size;
       granule++) {
    if (--pool.blocks_in_granule[granule]) continue;
    pool.blocks_in_granule.erase(granule);
    pool.idle.push_back({allocation.write, stream->clock});
  }
  pool.arena.give(address, allocation.size);
  adjust(pool, kUsed, -static_cast<int64_t>(allocation.size));
  state().outstanding -= allocation.size;
  state().allocations.erase(address);
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr *ptr, size_t size) {
  FAKE_CALL(0);
  FAKE_TRY(require_relaxed());
  return allocate_plain(ptr, size, true);
}

CUresult cuMemAllocManaged(CUdeviceptr *ptr, size_t size, unsigned) {
  FAKE_CALL(0);
  FAKE_TRY(require_relaxed());
  return allocate_plain(ptr, size, false);
}

CUresult cuMemHostAlloc(void **ptr, size_t size, unsigned) {
  FAKE_CALL(0);
  FAKE_TRY(require_relaxed());
  CUdeviceptr address = 0;
  FAKE_TRY(allocate_plain(&address, size, false));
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
  FAKE_CALL(11030);
  const Allocation *allocation = containing(address, 1);
  if (!allocation || static_cast<int>(attribute) != 17) return kInvalidValue;
  *static_cast<CUmemoryPool *>(value) = allocation->pool;
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t count, CUstream stream) {
  FAKE_CALL(0);
  return fill(address, value, count, stream);
}

CUresult cuMemsetD32Async(CUdeviceptr address, unsigned value, size_t count, CUstream stream) {
  FAKE_CALL(0);
  return fill(address, value, count, stream);
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  FAKE_CALL(0);
  return copy(reinterpret_cast<void *>(to), from, size, stream, true);
}

CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t size, CUstream stream) {
  FAKE_CALL(0);
  return copy(to, from, size, stream, false);
}
