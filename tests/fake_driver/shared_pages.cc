#include "tests/fake_driver/shared_pages.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <cstring>
#include <string>

#include "tests/fake_driver/arena.h"

namespace fake {
namespace {

constexpr uint64_t kPage = 1 << 16;  // a multiple of every system's
constexpr size_t kHandleSize = 64;

void *map(void *at, uint64_t size, int file, uint64_t offset) {
  void *mapping = mmap(at, size, PROT_READ | PROT_WRITE, MAP_SHARED | (at ? MAP_FIXED : 0), file,
                       static_cast<off_t>(offset));
  if (mapping == MAP_FAILED) violation("shared memory cannot be mapped");
  return mapping;
}

// Pages of zeros are left out, so that memory which was never touched still costs nothing.
void share_granule(uint64_t start) {
  static const std::array<char, kPage> zeros{};
  for (uint64_t page = start; page < start + kGranule; page += kPage) {
    const void *bytes = reinterpret_cast<void *>(page);
    if (memcmp(bytes, zeros.data(), kPage) != 0 &&
        pwrite(own_pages(), bytes, kPage, static_cast<off_t>(page)) < 0) {
      violation("memory cannot be shared");
    }
  }
  map(reinterpret_cast<void *>(start), kGranule, own_pages(), start);
}

struct flock lock_on(short kind, uint64_t address, uint64_t size) {
  struct flock lock = {};
  lock.l_type = kind;
  lock.l_start = static_cast<off_t>(address);
  lock.l_len = static_cast<off_t>(size);
  return lock;
}

}  // namespace

Whereabouts Whereabouts::in(const void *handle) {
  Whereabouts where;
  memcpy(&where, handle, sizeof where);
  return where;
}

int own_pages() {
  static int file = [] {
    int made = memfd_create("fake device memory", MFD_CLOEXEC);
    if (ftruncate(made, off_t{1} << 56)) violation("there is no file for shared memory");
    return made;
  }();
  return file;
}

int reopen(pid_t process, int file) {
  std::string path = "/proc/" + std::to_string(process) + "/fd/" + std::to_string(file);
  return open(path.c_str(), O_RDWR | O_CLOEXEC);
}

void share_pages(void *handle, uint64_t address, uint64_t size, int device) {
  static auto &shared = *new std::set<uint64_t>;
  for (uint64_t start = address / kGranule * kGranule; start < address + size; start += kGranule) {
    if (shared.insert(start).second) share_granule(start);
  }
  Whereabouts where = {getpid(), own_pages(), address, size, device};
  memset(handle, 0, kHandleSize);
  memcpy(handle, &where, offsetof(Whereabouts, device) + sizeof device);
}

void mark_open(int file, uint64_t address, uint64_t size) {
  struct flock lock = lock_on(F_RDLCK, address, size);
  fcntl(file, F_OFD_SETLK, &lock);
}

bool is_open_elsewhere(int file, uint64_t address, uint64_t size) {
  struct flock lock = lock_on(F_WRLCK, address, size);
  return !fcntl(file, F_OFD_GETLK, &lock) && lock.l_type != F_UNLCK;
}

bool is_open_elsewhere(uint64_t address, uint64_t size) {
  return is_open_elsewhere(own_pages(), address, size);
}

ForeignPages::ForeignPages(int file, const Whereabouts &where)
    : file_(file),
      where_(where),
      mapping_(
          map(nullptr, where.address % kPage + where.size, file, where.address / kPage * kPage)) {
  mark_open(file, where.address, where.size);
}

void ForeignPages::close() {
  munmap(mapping_, where_.address % kPage + where_.size);
  ::close(file_);
}

uint64_t ForeignPages::address() const {
  return reinterpret_cast<uint64_t>(mapping_) + where_.address % kPage;
}

}  // namespace fake
