// Start-up, devices and the controls.
#include <pthread.h>

#include <condition_variable>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <utility>

#include "tests/fake_driver/control.h"
#include "tests/fake_driver/model.h"

namespace fake {
namespace {

struct Process {
  std::mutex lock;
  std::condition_variable_any changed;
  std::map<std::string, uint64_t> calls;
  uint64_t total_calls = 0;
  uint64_t waits = 0;
  int64_t calls_to_failure = 0;
  CUresult failure = CUDA_SUCCESS;
  bool started = false;
  bool has_context = false;  // the first one takes FAKE_CUDA_CONTEXT_MIB of device 0
  bool forked = false;
  bool shut_down = false;
};

// The core's background threads make calls too, at moments that no test chooses.
thread_local int64_t calls_to_interruption = 0;
thread_local void (*interruption)() = nullptr;

// Never destroyed, because calls can come during exit.
Process &process() {
  static auto *instance = new Process;
  return *instance;
}

struct HostFunction {
  CUhostFn function;
  void *argument;
};

thread_local bool inside_host_function = false;
// A plain pointer, because calls can come while a thread's objects are being destroyed.
thread_local std::vector<HostFunction> *due_after_call = nullptr;

}  // namespace

int variable(const char *name, int fallback) {
  const char *value = getenv(name);
  return value ? static_cast<int>(strtol(value, nullptr, 10)) : fallback;
}

CUresult check_device(int device) {
  if (!process().started) return kNotInitialized;
  return device >= 0 && device < settings().devices ? CUDA_SUCCESS : kInvalidDevice;
}

const Settings &settings() {
  static const Settings read = {variable("FAKE_CUDA_VERSION", 13000),
                                variable("FAKE_CUDA_DEVICES", 1),
                                static_cast<uint64_t>(variable("FAKE_CUDA_MIB", 2048)) << 20,
                                variable("FAKE_CUDA_POOLS", 1) != 0,
                                variable("FAKE_CUDA_PEERS", 1) != 0,
                                variable("FAKE_CUDA_INTEGRATED", 0) != 0,
                                static_cast<Textures>(variable("FAKE_CUDA_TEXTURES", 1))};
  return read;
}

void violation(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  fputs("fake driver: ", stderr);
  vfprintf(stderr, format, arguments);
  fputc('\n', stderr);
  va_end(arguments);
  abort();
}

Call::Call(const char *name, uint64_t *&counter, int since) : lock_(process().lock) {
  Process &all = process();
  if (all.forked) violation("%s was called in a forked child", name);
  if (since > settings().version) violation("%s is newer than the driver", name);
  if (calls_to_interruption && !--calls_to_interruption) interruption();
  lock_.lock();
  if (!counter) counter = &all.calls[name];
  ++*counter;
  all.total_calls++;
  if (all.calls_to_failure && !--all.calls_to_failure) injected_ = all.failure;
  if (!all.has_context && !injected_ && !strcmp(name, "cuDevicePrimaryCtxRetain")) {
    uint64_t size = static_cast<uint64_t>(variable("FAKE_CUDA_CONTEXT_MIB", 0)) << 20;
    all.has_context = take_from_device(0, size);
    if (!all.has_context) injected_ = CUDA_ERROR_OUT_OF_MEMORY;
  }
  if (all.shut_down) injected_ = CUDA_ERROR_DEINITIALIZED;
}

Call::~Call() {
  lock_.unlock();
  std::unique_ptr<std::vector<HostFunction>> due(std::exchange(due_after_call, nullptr));
  if (!due) return;
  for (HostFunction each : *due) run_as_host_function(each.function, each.argument);
}

void wait_until(const std::function<bool()> &done) { process().changed.wait(process().lock, done); }

void wait_for_work(const Clock &work, bool of_any_stream) {
  std::array<char, 16> thread{};
  pthread_getname_np(pthread_self(), thread.data(), thread.size());
  bool waits = !work.finished();
  if ((waits || of_any_stream) && !strncmp(thread.data(), "unipool-", strlen("unipool-")))
    violation("the thread %s waited for the device", thread.data());
  process().waits += waits;
  wait_until([&] { return work.finished(); });
}

void under_lock_and_wake(const std::function<void()> &action) {
  std::lock_guard<std::mutex> held(process().lock);
  action();
  process().changed.notify_all();
}

void wake_waiters() { process().changed.notify_all(); }

bool in_host_function() { return inside_host_function; }

void run_as_host_function(CUhostFn function, void *argument) {
  bool before = std::exchange(inside_host_function, true);
  function(argument);
  inside_host_function = before;
}

void run_after_call(CUhostFn function, void *argument) {
  if (!due_after_call) due_after_call = new std::vector<HostFunction>;
  due_after_call->push_back({function, argument});
}

}  // namespace fake

using namespace fake;

uint64_t fake_cuda_calls(const char *name) {
  std::lock_guard<std::mutex> held(process().lock);
  return name ? process().calls[name] : process().total_calls;
}

uint64_t fake_cuda_waits() {
  std::lock_guard<std::mutex> held(process().lock);
  return process().waits;
}

int64_t fake_cuda_fail_call(int64_t nth, int result) {
  std::lock_guard<std::mutex> held(process().lock);
  std::swap(nth, process().calls_to_failure);
  process().failure = static_cast<CUresult>(result);
  return nth;
}

void fake_cuda_interrupt(int64_t nth, void (*action)()) {
  calls_to_interruption = nth;
  interruption = action;
}

CUresult cuDriverGetVersion(int *version) {
  FAKE_CALL(0);
  *version = settings().version;
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned) {
  FAKE_CALL(0);
  if (!settings().devices) return kNoDevice;
  if (!process().started) {
    pthread_atfork(nullptr, nullptr, [] { process().forked = true; });
    atexit([] { under_lock_and_wake([] { process().shut_down = true; }); });
  }
  process().started = true;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult result, const char **name) {
  *name = result == kNoDevice                  ? "CUDA_ERROR_NO_DEVICE"
          : result == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY"
                                               : "CUDA_ERROR_UNKNOWN";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
  FAKE_CALL(0);
  *count = settings().devices;
  return check_device(0);
}

CUresult cuDeviceGetName(char *name, int capacity, CUdevice device) {
  FAKE_CALL(0);
  snprintf(name, capacity, "Fake GPU");
  return check_device(device);
}

CUresult cuDeviceTotalMem_v2(size_t *total, CUdevice device) {
  FAKE_CALL(0);
  *total = settings().capacity;
  return check_device(device);
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  FAKE_CALL(0);
  // Compute capability 9.0, and a plausible number for each limit that TensorFlow reads.
  int which = attribute;
  *value = which == 115                 ? settings().pools
           : which == 102               ? variable("FAKE_CUDA_MAPS", 1)
           : which == 110               ? variable("FAKE_CUDA_RDMA", 1)
           : which == 18                ? settings().integrated
           : which == 75                ? 9
           : which == 76 || which > 126 ? 0
                                        : 1024;
  return check_device(device);
}

CUresult cuDeviceCanAccessPeer(int *possible, CUdevice device, CUdevice peer) {
  FAKE_CALL(0);
  *possible = settings().peers && device != peer;
  FAKE_TRY(check_device(device));
  return check_device(peer);
}
