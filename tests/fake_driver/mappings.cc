// Physical pages, ranges of addresses, and the mappings between them. A page is a part of one file,
// so all of its mappings show the same bytes, and they share one history.
#include "tests/fake_driver/mappings.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tests/fake_driver/memory.h"

namespace fake {
namespace {

constexpr uint64_t kPageGranularity = 2 << 20;

struct Page {
  uint64_t size = 0;
  int device = 0;
  bool rdma = false;
  bool has_handle = true;
  int mappings = 0;
  History history;
};

struct Mapping {
  uint64_t size = 0;
  uint64_t handle = 0;
  std::set<int> devices;  // that have access
  Clock uses;
};

struct VirtualMemory {
  int file = memfd_create("fake pages", MFD_CLOEXEC);
  uint64_t file_size = kPageGranularity;
  std::map<uint64_t, Page> pages;  // by handle, which is the offset in the file
  Arena addresses{64 * settings().capacity};
  std::map<uint64_t, uint64_t> reservations;
  std::map<uint64_t, Mapping> mappings;
};

// Null until its first use, since it takes many addresses.
VirtualMemory *virtual_memory_in_use = nullptr;

VirtualMemory &virtual_memory() {
  if (!virtual_memory_in_use) virtual_memory_in_use = new VirtualMemory;
  return *virtual_memory_in_use;
}

bool is_granular(uint64_t size) { return size && size % kPageGranularity == 0; }

std::pair<const uint64_t, Mapping> *mapping_at(uint64_t address) {
  if (!virtual_memory_in_use) return nullptr;
  auto found = virtual_memory().mappings.upper_bound(address);
  if (found == virtual_memory().mappings.begin()) return nullptr;
  --found;
  return address < found->first + found->second.size ? &*found : nullptr;
}

bool has_mappings(uint64_t address, uint64_t size) {
  auto next = virtual_memory().mappings.lower_bound(address);
  return mapping_at(address) ||
         (next != virtual_memory().mappings.end() && next->first < address + size);
}

bool is_whole_mappings(uint64_t address, uint64_t size) {
  if (!size || !is_mapped(address, size)) return false;
  const auto *last = mapping_at(address + size - 1);
  return mapping_at(address)->first == address && last->first + last->second.size == address + size;
}

// A sanitizer's own mmap would write to its shadow of the whole range.
void map_on_host(uint64_t address, uint64_t size, int protection, int flags, int file,
                 uint64_t offset) {
  if (syscall(SYS_mmap, address, size, long{protection}, long{flags | MAP_FIXED}, long{file},
              offset) == -1)
    violation("the host cannot map a page");
}

void free_if_unused(uint64_t handle) {
  const Page &page = virtual_memory().pages.at(handle);
  if (page.has_handle || page.mappings) return;
  fallocate(virtual_memory().file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
            static_cast<off_t>(handle), static_cast<off_t>(page.size));
  release_to_device(page.device, page.size);
  state().outstanding -= page.size;
  virtual_memory().pages.erase(handle);
}

Page *page_of(uint64_t handle) {
  auto found = virtual_memory().pages.find(handle);
  return found != virtual_memory().pages.end() && found->second.has_handle ? &found->second
                                                                           : nullptr;
}

CUresult check_properties(const CUmemAllocationProp &properties) {
  if (!variable("FAKE_CUDA_MAPS", 1)) return kNotSupported;
  if (properties.type != CU_MEM_ALLOCATION_TYPE_PINNED ||
      properties.location.type != CU_MEM_LOCATION_TYPE_DEVICE ||
      (properties.allocFlags.gpuDirectRDMACapable && !variable("FAKE_CUDA_RDMA", 1)))
    return kInvalidValue;
  return check_device(properties.location.id);
}

}  // namespace

bool is_mapped(CUdeviceptr address, size_t size) {
  for (const auto *at = mapping_at(address); at; at = mapping_at(at->first + at->second.size)) {
    if (address + size <= at->first + at->second.size) return true;
  }
  return false;
}

void use_mapped(const Stream &stream, Step step, CUdeviceptr address, size_t size, Access access) {
  for (CUdeviceptr end = address + size; address < end;) {
    auto &[start, mapping] = *mapping_at(address);
    Page &page = virtual_memory().pages.at(mapping.handle);
    uint64_t stop = std::min<uint64_t>(end, start + mapping.size);
    if (!mapping.devices.count(page.device))
      violation("%#llx was used, and its access is not set", address);
    if (!page.history.add(stream.clock, step, address - start, stop - start, access))
      violation("%#llx was used before earlier work on its page was ordered first", address);
    mapping.uses.add(step);
    address = stop;
  }
}

void require_mapped_access(const Stream &stream, CUdeviceptr address) {
  if (!mapping_at(address)->second.devices.count(stream.device))
    violation("device %d has no access to %#llx", stream.device, address);
}

CUresult describe_mapped(void *value, int attribute, CUdeviceptr address) {
  if (attribute == 2) {  // whether it is on the host or on a device
    *static_cast<int *>(value) = 2;
  } else if (attribute == 3) {  // the address on the device
    *static_cast<CUdeviceptr *>(value) = address;
  } else if (attribute == 15) {  // whether it is capable of RDMA
    *static_cast<int *>(value) = virtual_memory().pages.at(mapping_at(address)->second.handle).rdma;
  } else if (attribute == CU_POINTER_ATTRIBUTE_CONTEXT ||
             attribute == CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE) {
    *static_cast<void **>(value) = nullptr;
  } else {
    return kInvalidValue;
  }
  return CUDA_SUCCESS;
}

}  // namespace fake

using namespace fake;

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags) {
  FAKE_CALL(0);
  *granularity = kPageGranularity;
  return check_properties(*properties);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
  FAKE_CALL(0);
  FAKE_TRY(require_relaxed());
  FAKE_TRY(check_properties(*properties));
  if (flags || !is_granular(size)) return kInvalidValue;
  if (!take_after_trimming(properties->location.id, size, nullptr)) return CUDA_ERROR_OUT_OF_MEMORY;
  VirtualMemory &all = virtual_memory();
  *handle = all.file_size;
  all.file_size += size;
  if (ftruncate(all.file, static_cast<off_t>(all.file_size))) violation("no file for the pages");
  all.pages[*handle] = {size, properties->location.id,
                        properties->allocFlags.gpuDirectRDMACapable != 0};
  state().outstanding += size;
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  FAKE_CALL(0);
  FAKE_TRY(require_relaxed());
  Page *page = page_of(handle);
  if (!page) violation("a page was released twice");
  if (!page->history.all_before(Clock())) violation("a page was released with work on it pending");
  page->has_handle = false;
  free_if_unused(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr,
                             unsigned long long flags) {
  FAKE_CALL(0);
  if (flags || alignment > kPageGranularity || !is_granular(size)) return kInvalidValue;
  // The gap keeps a range from running on into the next.
  *address = virtual_memory().addresses.take(size + kPageGranularity);
  if (!*address) return CUDA_ERROR_OUT_OF_MEMORY;
  virtual_memory().reservations[*address] = size;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  FAKE_CALL(0);
  auto found = virtual_memory().reservations.find(address);
  if (found == virtual_memory().reservations.end() || found->second != size) return kInvalidValue;
  if (has_mappings(address, size)) violation("%#llx was freed while it is mapped", address);
  virtual_memory().reservations.erase(found);
  virtual_memory().addresses.give(address, size + kPageGranularity);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  FAKE_CALL(0);
  FAKE_TRY(require_relaxed());
  VirtualMemory &all = virtual_memory();
  Page *page = page_of(handle);
  auto range = all.reservations.upper_bound(address);
  if (!page || range == all.reservations.begin()) return kInvalidValue;
  --range;
  if (flags || !is_granular(address) || address + size > range->first + range->second ||
      has_mappings(address, size))
    return kInvalidValue;
  if (offset || size != page->size) return kNotSupported;
  map_on_host(address, size, PROT_READ | PROT_WRITE, MAP_SHARED, all.file, handle);
  all.mappings[address] = {size, handle};
  page->mappings++;
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  FAKE_CALL(0);
  FAKE_TRY(require_relaxed());
  if (!is_whole_mappings(address, size)) return kInvalidValue;
  for (CUdeviceptr at = address; at < address + size;) {
    Mapping mapping = std::move(virtual_memory().mappings.extract(at).mapped());
    if (!std::all_of(mapping.uses.steps().begin(), mapping.uses.steps().end(), observed))
      violation("%#llx was unmapped with work on it pending", at);
    virtual_memory().pages.at(mapping.handle).mappings--;
    free_if_unused(mapping.handle);
    at += mapping.size;
  }
  map_on_host(address, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access,
                        size_t count) {
  FAKE_CALL(0);
  FAKE_TRY(require_relaxed());
  if (!is_whole_mappings(address, size)) return kInvalidValue;
  for (CUdeviceptr at = address; at < address + size; at += mapping_at(at)->second.size) {
    Mapping &mapping = mapping_at(at)->second;
    for (const CUmemAccessDesc *each = access; each < access + count; each++) {
      int device = each->location.id;
      FAKE_TRY(check_device(device));
      if (each->flags != CU_MEM_ACCESS_FLAGS_PROT_READWRITE) return kNotSupported;
      if (device != virtual_memory().pages.at(mapping.handle).device && !settings().peers)
        return kInvalidDevice;
      mapping.devices.insert(device);
    }
  }
  return CUDA_SUCCESS;
}
