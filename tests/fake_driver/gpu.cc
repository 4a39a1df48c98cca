// Which physical device each ordinal is, and how much of it is taken. A process has its devices to
// itself, under UUIDs of their own, unless these are set:
//   FAKE_CUDA_GPU        a file; all processes that name it share their devices
//   FAKE_CUDA_FIRST_GPU  which of them is device 0, as with CUDA_VISIBLE_DEVICES
//   FAKE_NVML_PID_OFFSET added to the process IDs that NVML gives, as in a container
// A process shows what it has taken as the length of a lock on that file. So the kernel forgets one
// that is killed, and one that is stopped holds nobody up.
#include <fcntl.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "tests/fake_driver/model.h"

namespace fake {
namespace {

// A lock's offset is made of the device, the process and a length in units.
constexpr int kDeviceShift = 58;
constexpr int kProcessShift = 34;
constexpr uint64_t kUnit = 512;

struct PhysicalDevices {
  PhysicalDevices() {
    const char *path = getenv("FAKE_CUDA_GPU");
    const char *number = getenv("FAKE_CUDA_FIRST_GPU");
    if (number) first = strtol(number, nullptr, 10);
    struct stat status = {};
    if (!path) {
      if (getrandom(identity.data(), sizeof identity, 0) < 0) violation("there is no randomness");
    } else if ((file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600)) < 0 ||
               fstat(file, &status)) {
      violation("FAKE_CUDA_GPU cannot be opened");
    } else {
      identity = {status.st_ino, status.st_dev};
    }
  }

  int file = -1;
  off_t first = 0;
  std::array<uint64_t, 2> identity{};
  std::map<int, uint64_t> taken;
};

PhysicalDevices &physical_devices() {
  static auto *instance = new PhysicalDevices;
  return *instance;
}

off_t start_of(int device) { return (physical_devices().first + device) << kDeviceShift; }

struct flock lock_range(int command, short type, off_t from, off_t to) {
  struct flock range = {type, SEEK_SET, from, to - from};
  if (fcntl(physical_devices().file, command, &range)) violation("FAKE_CUDA_GPU cannot be locked");
  return range;
}

struct ListedProcess {
  unsigned pid;
  uint64_t taken;
};

// The kernel names any one lock in a range, so both sides of its process's part are searched too.
void find_between(off_t from, off_t to, std::vector<ListedProcess> &processes) {
  if (from >= to) return;
  struct flock found = lock_range(F_GETLK, F_WRLCK, from, to);
  if (found.l_type == F_UNLCK) return;
  processes.push_back({static_cast<unsigned>(found.l_pid), found.l_len * kUnit});
  find_between(from, found.l_start, processes);
  find_between(found.l_start + (off_t{1} << kProcessShift), to, processes);
}

std::vector<ListedProcess> others_on(int device) {
  std::vector<ListedProcess> others;
  if (physical_devices().file >= 0) find_between(start_of(device), start_of(device + 1), others);
  return others;
}

uint64_t taken_by_all(int device) {
  uint64_t taken = physical_devices().taken[device];
  for (const ListedProcess &other : others_on(device)) taken += other.taken;
  return taken;
}

void change(int device, int64_t bytes) {
  uint64_t &taken = physical_devices().taken[device];
  off_t own = start_of(device) + (off_t{getpid()} << kProcessShift);
  off_t before = own + static_cast<off_t>(taken / kUnit);
  off_t after = own + static_cast<off_t>((taken += bytes) / kUnit);
  if (physical_devices().file < 0) return;
  if (after > before) lock_range(F_SETLK, F_WRLCK, before, after);
  if (after < before) lock_range(F_SETLK, F_UNLCK, after, before);
}

}  // namespace

CUuuid uuid_of(int device) {
  std::array<uint64_t, 2> words = physical_devices().identity;
  words[1] ^= start_of(device);
  CUuuid uuid;
  memcpy(&uuid, words.data(), sizeof uuid);
  return uuid;
}

uint64_t device_free(int device) {
  return settings().capacity - std::min(taken_by_all(device), settings().capacity);
}

// It takes first and looks afterwards, so that two processes cannot both have the last bytes.
bool take_from_device(int device, uint64_t size) {
  if (size > device_free(device)) return false;
  change(device, static_cast<int64_t>(size));
  if (!size || taken_by_all(device) <= settings().capacity) return true;
  release_to_device(device, size);
  return false;
}

void release_to_device(int device, uint64_t size) { change(device, -static_cast<int64_t>(size)); }

}  // namespace fake

using namespace fake;

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
  FAKE_CALL(0);
  *uuid = uuid_of(device);
  return check_device(device);
}

// The fake driver is NVML too. A handle is the device's number.
extern "C" int nvmlDeviceGetHandleByUUID(const char *text, intptr_t *handle) {
  constexpr int kNotFound = 6;
  CUuuid wanted = {};
  text += strlen("GPU");
  for (char &byte : wanted.bytes) {
    if (*text == '-') text++;
    byte = static_cast<char>(std::stoi(std::string(text, 2), nullptr, 16));
    text += 2;
  }
  for (*handle = 0; *handle < settings().devices; ++*handle) {
    CUuuid each = uuid_of(static_cast<int>(*handle));
    if (!memcmp(&each, &wanted, sizeof each)) return 0;
  }
  return kNotFound;
}

extern "C" int nvmlDeviceGetMemoryInfo(intptr_t handle, uint64_t total_free_used[3]) {
  under_lock_and_wake([&] { total_free_used[1] = device_free(static_cast<int>(handle)); });
  total_free_used[0] = settings().capacity;
  total_free_used[2] = total_free_used[0] - total_free_used[1];
  return 0;
}

static int list_processes(intptr_t handle, unsigned *count, ListedProcess *found) {
  constexpr int kInsufficientSize = 7;
  int device = static_cast<int>(handle);
  std::vector<ListedProcess> all;
  under_lock_and_wake([&] {
    all = others_on(device);
    all.push_back({static_cast<unsigned>(getpid()), physical_devices().taken[device]});
  });
  unsigned room = *count;
  *count = all.size();
  if (*count > room) return kInsufficientSize;
  const char *offset = getenv("FAKE_NVML_PID_OFFSET");
  for (ListedProcess each : all) {
    if (offset) each.pid += strtol(offset, nullptr, 10);
    *found++ = each;
  }
  return 0;
}

extern "C" int nvmlDeviceGetComputeRunningProcesses(intptr_t handle, unsigned *count, void *found) {
  return list_processes(handle, count, static_cast<ListedProcess *>(found));
}

// Every process draws too, so each is in both lists.
extern "C" int nvmlDeviceGetGraphicsRunningProcesses(intptr_t handle, unsigned *count,
                                                     void *found) {
  return list_processes(handle, count, static_cast<ListedProcess *>(found));
}
