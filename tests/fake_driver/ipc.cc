// Exporting memory to other processes, and opening theirs.
#include "tests/fake_driver/memory.h"

namespace fake {
namespace {

// As on a GPU, an allocation that is opened twice is lost to both at the first close.
CUresult open_foreign(CUdeviceptr *ptr, int file, const Whereabouts &where, Pool *pool) {
  if (where.process == getpid()) return kInvalidContext;
  for (const auto &[address, each] : state().allocations) {
    if (each.foreign && each.foreign->maps(where)) violation("%#lx was imported twice", address);
  }
  Allocation opened = {where.size, where.device, pool, nullptr, ++state().allocations_made};
  *ptr = opened.foreign.emplace(file, where).address();
  state().allocations.emplace(*ptr, std::move(opened));
  return CUDA_SUCCESS;
}

}  // namespace

CUresult close_foreign(Allocations::iterator found) {
  if (!found->second.history.all_before(Clock())) {
    violation("%#lx was closed with work on it pending", found->first);
  }
  found->second.foreign->close();
  state().allocations.erase(found);
  return CUDA_SUCCESS;
}

}  // namespace fake

using namespace fake;

CUresult cuMemPoolExportToShareableHandle(void *handle, CUmemoryPool pool,
                                          CUmemAllocationHandleType, unsigned long long) {
  FAKE_CALL(11020);
  if (!pool->exportable) return kInvalidValue;
  pool->exported = true;
  *static_cast<int *>(handle) = dup(own_pages());
  return CUDA_SUCCESS;
}

CUresult cuMemPoolImportFromShareableHandle(CUmemoryPool *imported, void *handle,
                                            CUmemAllocationHandleType, unsigned long long) {
  FAKE_CALL(11020);
  FAKE_TRY(require_relaxed());
  int file = reopen(getpid(), static_cast<int>(reinterpret_cast<intptr_t>(handle)));
  if (file < 0) return kInvalidValue;
  *imported = &state().pools.emplace_back();
  (*imported)->imported_from = file;
  return CUDA_SUCCESS;
}

CUresult cuMemPoolDestroy(CUmemoryPool pool) {
  FAKE_CALL(11020);
  FAKE_TRY(require_relaxed());
  for (const auto &[address, each] : state().allocations) {
    if (each.pool == pool) violation("%#lx outlived its pool", address);
  }
  if (pool->imported_from >= 0) close(pool->imported_from);
  if (!pool->managed)
    release_to_device(pool->device, pool->attributes[CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT]);
  state().pools.remove_if([&](const Pool &each) { return &each == pool; });
  return CUDA_SUCCESS;
}

CUresult cuMemPoolExportPointer(CUmemPoolPtrExportData *data, CUdeviceptr address) {
  FAKE_CALL(11020);
  auto found = state().allocations.find(address);
  if (found == state().allocations.end() || !found->second.pool || !found->second.pool->exported)
    return kInvalidValue;
  share_pages(data, address, found->second.size, found->second.device);
  return CUDA_SUCCESS;
}

CUresult cuMemPoolImportPointer(CUdeviceptr *ptr, CUmemoryPool pool, CUmemPoolPtrExportData *data) {
  FAKE_CALL(11020);
  FAKE_TRY(require_relaxed());
  if (pool->imported_from < 0) return kInvalidValue;
  return open_foreign(ptr, reopen(getpid(), pool->imported_from), Whereabouts::in(data), pool);
}

// The older way, for plain memory. A handle has 64 bytes.
extern "C" CUresult fake_cuda_ipc_export(void *handle, CUdeviceptr address) {
  FAKE_CALL(0);
  const auto *found = containing(address);
  if (!found || found->second.pool || found->second.foreign) return kInvalidValue;
  share_pages(handle, found->first, found->second.size, found->second.device);
  return CUDA_SUCCESS;
}

extern "C" CUresult cuIpcGetMemHandle(void *handle, CUdeviceptr address) {
  return fake_cuda_ipc_export(handle, address);
}

extern "C" CUresult cuMemGetAddressRange_v2(CUdeviceptr *start, size_t *size, CUdeviceptr address) {
  FAKE_CALL(0);
  const auto *found = containing(address);
  if (!found) return kInvalidValue;
  *start = found->first;
  *size = found->second.size;
  return CUDA_SUCCESS;
}

extern "C" CUresult fake_cuda_ipc_open(CUdeviceptr *ptr, const void *handle) {
  FAKE_CALL(0);
  Whereabouts where = Whereabouts::in(handle);
  int file = reopen(where.process, where.file);
  return file < 0 ? kInvalidValue : open_foreign(ptr, file, where, nullptr);
}
