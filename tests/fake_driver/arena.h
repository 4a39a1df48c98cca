// Best-fit placement in a range of host addresses, whose pages exist only once they are touched.
#ifndef UNIPOOL_TESTS_FAKE_DRIVER_ARENA_H_
#define UNIPOOL_TESTS_FAKE_DRIVER_ARENA_H_

#include <sys/mman.h>

#include <map>

#include "tests/fake_driver/model.h"

namespace fake {

constexpr uint64_t kGranule = 32 << 20;

class Holes {
 public:
  // 0 if no hole is large enough.
  uint64_t take(uint64_t size, uint64_t alignment = 1) {
    auto hole = by_size_.lower_bound({size + alignment - 1, 0});
    if (hole == by_size_.end()) return 0;
    auto [length, address] = *hole;
    remove(by_address_.find(address));
    uint64_t skipped = -address % alignment;
    if (skipped) add(address, skipped);
    if (length > skipped + size) add(address + skipped + size, length - skipped - size);
    return address + skipped;
  }

  void give(uint64_t address, uint64_t size) {
    auto after = by_address_.find(address + size);
    if (after != by_address_.end()) size += remove(after);
    auto before = by_address_.lower_bound(address);
    if (before != by_address_.begin() && (--before, before->first + before->second == address)) {
      address = before->first;
      size += remove(before);
    }
    add(address, size);
  }

 private:
  void add(uint64_t address, uint64_t size) {
    by_address_[address] = size;
    by_size_.insert({size, address});
  }

  uint64_t remove(std::map<uint64_t, uint64_t>::iterator hole) {
    uint64_t size = hole->second;
    by_size_.erase({size, hole->first});
    by_address_.erase(hole);
    return size;
  }

  std::map<uint64_t, uint64_t> by_address_;
  std::set<std::pair<uint64_t, uint64_t>> by_size_;
};

class Arena : public Holes {
 public:
  explicit Arena(uint64_t size) : size_(size + kGranule) {
    base_ = mmap(nullptr, size_, PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base_ == MAP_FAILED) violation("no address space for the device's memory");
    give((reinterpret_cast<uint64_t>(base_) / kGranule + 1) * kGranule, size);
  }
  ~Arena() { munmap(base_, size_); }
  Arena(const Arena &) = delete;
  Arena &operator=(const Arena &) = delete;

 private:
  uint64_t size_;
  void *base_;
};

}  // namespace fake

#endif  // UNIPOOL_TESTS_FAKE_DRIVER_ARENA_H_
