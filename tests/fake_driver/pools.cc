// Memory pools. They place, confine and remap as the contract test shows the real ones to.
#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "tests/fake_driver/control.h"
#include "tests/fake_driver/memory.h"

namespace fake {
namespace {

enum {
  kFollowEvents = 1,
  kOpportunistic,
  kInternalDependencies,
  kThreshold,
  kReserved,
  kReservedHigh,
  kUsed,
  kUsedHigh
};

void adjust(Pool &pool, int attribute, int64_t change) {
  uint64_t value = pool.attributes.at(attribute) += change;
  pool.attributes.at(attribute + 1) = std::max(pool.attributes.at(attribute + 1), value);
}

using Hole = std::map<uint64_t, Pool::Hole>::iterator;

// Calls `visit` with each granule of the range, and the range's bytes in it.
template <typename Visit>
void for_granules(uint64_t address, uint64_t size, Visit visit) {
  for (uint64_t granule = address / kGranule; granule * kGranule < address + size; granule++) {
    visit(granule, std::min(address + size, (granule + 1) * kGranule) -
                       std::max(address, granule * kGranule));
  }
}

// From now on the pool may give the bytes to anyone, remap them or trim them.
Hole release(Pool &pool, Hole hole) {
  auto &[address, freed] = *hole;
  if (!freed.history.all_before(freed.clock)) {
    violation("%#lx was left to the pool to remap or trim before earlier work on it ended",
              address);
  }
  pool.arena.give(address, freed.size);
  for_granules(address, freed.size, [&](uint64_t granule, uint64_t bytes) {
    if (pool.bytes_in_granule[granule] -= bytes) return;
    pool.bytes_in_granule.erase(granule);
    pool.idle.push_back(granule);
  });
  return pool.holes.erase(hole);
}

template <typename Condition>
void release_if(Pool &pool, Condition holds) {
  for (auto hole = pool.holes.begin(); hole != pool.holes.end();)
    hole = holds(hole->second) ? release(pool, hole) : std::next(hole);
}

void trim(Pool &pool, uint64_t keep) {
  while (!pool.idle.empty() && pool.attributes[kReserved] - kGranule >= keep) {
    uint64_t granule = pool.idle.back();
    if (granule && !pool.bytes_in_granule.count(granule))
      madvise(reinterpret_cast<void *>(granule * kGranule), kGranule, MADV_DONTNEED);
    pool.idle.pop_back();
    adjust(pool, kReserved, -static_cast<int64_t>(kGranule));
    if (!pool.managed) release_to_device(pool.device, kGranule);
  }
}

// The best fit among the stream's own holes, which comes before any released memory.
uint64_t take_own(Pool &pool, const Stream &stream, uint64_t size, History &history) {
  auto best = pool.holes.end();
  for (auto hole = pool.holes.begin(); hole != pool.holes.end(); ++hole) {
    if (hole->second.freed.timeline == stream.timeline && hole->second.size >= size &&
        (best == pool.holes.end() || hole->second.size < best->second.size))
      best = hole;
  }
  if (best == pool.holes.end()) return 0;
  auto rest = pool.holes.extract(best);
  uint64_t address = rest.key();
  history = rest.mapped().history.cut(rest.key() += size);
  if (rest.mapped().size -= size) pool.holes.insert(std::move(rest));
  return address;
}

// Released granules are remapped before the pool grows. What a failure has reserved stays reserved.
uint64_t take_released(Pool &pool, uint64_t size) {
  uint64_t address = pool.arena.take(size);
  if (!address) return 0;
  uint64_t lacking = 0;
  for_granules(address, size, [&](uint64_t granule, uint64_t) {
    lacking += !pool.bytes_in_granule.count(granule);
  });
  while (pool.idle.size() < lacking) {
    bool capped = pool.cap && pool.attributes[kReserved] + kGranule > pool.cap;
    if (capped || !(pool.managed || take_after_trimming(pool.device, kGranule, &pool))) {
      pool.arena.give(address, size);
      return 0;
    }
    adjust(pool, kReserved, kGranule);
    pool.idle.push_back(0);
  }
  pool.idle.resize(pool.idle.size() - lacking);
  for_granules(address, size,
               [&](uint64_t granule, uint64_t bytes) { pool.bytes_in_granule[granule] += bytes; });
  return address;
}

// In the driver's order: its own memory, others' that needs no waiting, new memory, and then memory
// behind other work.
uint64_t place(Pool &pool, Stream &stream, uint64_t size, History &history) {
  static const bool confines = variable("FAKE_CUDA_CONFINES", 1);
  if (uint64_t address = take_own(pool, stream, size, history)) return address;
  release_if(pool, [&](const Pool::Hole &hole) {
    return hole.freed.timeline != stream.timeline &&
           (((pool.attributes[kOpportunistic] || !confines) && hole.clock.finished()) ||
            (pool.attributes[kFollowEvents] && !observed(hole.freed) &&
             stream.clock.follows(hole.freed)));
  });
  uint64_t address = take_released(pool, size);
  if (address || !pool.attributes[kInternalDependencies]) return address;
  release_if(pool, [&](const Pool::Hole &hole) {
    order_after(stream, hole.clock);
    return true;
  });
  return take_released(pool, size);
}

// Holes of one stream merge, and the whole is then as recent as its latest part.
void add_hole(Pool &pool, uint64_t address, Pool::Hole freed) {
  auto joins = [&](Hole other) { return other->second.freed.timeline == freed.freed.timeline; };
  if (auto after = pool.holes.find(address + freed.size);
      after != pool.holes.end() && joins(after)) {
    freed.history.append(after->second.history, after->first);
    freed.size += after->second.size;
    pool.holes.erase(after);
  }
  auto before = pool.holes.lower_bound(address);
  if (before != pool.holes.begin() && joins(--before) &&
      before->first + before->second.size == address) {
    before->second.history.append(freed.history, address);
    freed.history = std::move(before->second.history);
    freed.size += before->second.size;
    address = before->first;
  }
  pool.holes[address] = std::move(freed);
}

CUresult allocate(CUdeviceptr *ptr, size_t size, Pool &pool, CUstream handle) {
  Stream *stream = nullptr;
  FAKE_TRY(resolve_for_work(handle, stream));
  if (pool.imported_from >= 0) return kInvalidValue;
  if (stream->capture) violation("an allocation was captured into a graph");
  size = round_up(size);
  History history;
  uint64_t address = place(pool, *stream, size, history);
  if (!address) return CUDA_ERROR_OUT_OF_MEMORY;
  history.restart(enqueue(*stream));
  adjust(pool, kUsed, static_cast<int64_t>(size));
  state().allocations[address] = {size,    pool.managed ? kHost : pool.device, &pool,
                                  nullptr, ++state().allocations_made,         std::move(history)};
  state().outstanding += size;
  *ptr = address;
  return CUDA_SUCCESS;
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

bool take_after_trimming(int device, uint64_t size, const Pool *spared) {
  for (Pool &pool : state().pools) {
    if (size <= device_free(device)) break;
    if (pool.device == device && &pool != spared) trim(pool, 0);
  }
  return take_from_device(device, size);
}

void release_settled_memory() {
  for (Pool &pool : state().pools) {
    release_if(pool, [](const Pool::Hole &hole) { return settled(hole.freed); });
    trim(pool, pool.attributes[kThreshold]);
  }
}

void release_memory_freed_on(const Stream &destroyed) {
  for (Pool &pool : state().pools) {
    release_if(pool, [&](const Pool::Hole &hole) {
      return hole.freed.timeline == destroyed.timeline && hole.clock.finished();
    });
  }
}

}  // namespace fake

using namespace fake;

void fake_cuda_refuse_access(int result) {
  under_lock_and_wake([&] { state().access_refusal = static_cast<CUresult>(result); });
}

uint64_t fake_cuda_peers_with_access(int device) {
  uint64_t peers = 0;
  under_lock_and_wake([&] {
    Pool *pool = nullptr;
    if (current_pool(pool, device)) return;
    for (int peer : pool->peers) peers |= uint64_t{peer != device} << peer;
  });
  return peers;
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
  const char *exports = getenv("FAKE_CUDA_EXPORTS");
  if (props->handleTypes && exports && *exports == '0') return kNotSupported;
  Pool &pool = state().pools.emplace_back(cap);
  pool.device = props->location.id;
  pool.managed = props->allocType != CU_MEM_ALLOCATION_TYPE_PINNED;
  pool.exportable = props->handleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  *created = &pool;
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

CUresult cuMemPoolSetAccess(CUmemoryPool pool, const CUmemAccessDesc *access, size_t count) {
  FAKE_CALL(11020);
  FAKE_TRY(require_relaxed());
  if (!settings().peers) return kInvalidDevice;
  FAKE_TRY(state().access_refusal);
  for (size_t i = 0; i < count; i++) pool->peers.insert(access[i].location.id);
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
  auto found = state().allocations.find(address);
  if (found == state().allocations.end())
    violation("%#llx was freed, and is not allocated", address);
  Allocation &allocation = found->second;
  if (!allocation.pool) violation("%#llx was freed to a pool that it is not from", address);
  if (allocation.foreign) return kNotSupported;
  if (allocation.pool->exported && is_open_elsewhere(address, allocation.size))
    violation("%#llx was freed while another process had it open", address);
  Step freed = enqueue(*stream);
  mark_free(*stream);
  Pool &pool = *allocation.pool;
  add_hole(pool, address, {allocation.size, freed, stream->clock, std::move(allocation.history)});
  adjust(pool, kUsed, -static_cast<int64_t>(allocation.size));
  state().outstanding -= allocation.size;
  state().allocations.erase(found);
  return CUDA_SUCCESS;
}
