// Helpers that work the same on the fake driver and on a real one.
#ifndef UNIPOOL_TESTS_CORE_SUPPORT_H_
#define UNIPOOL_TESTS_CORE_SUPPORT_H_

#include <gtest/gtest.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <future>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "tests/core/wrappers.h"
#include "tests/fake_driver/cuda.h"

// For steps that a test cannot go on without, from any thread or helper.
#define MUST(call) support::must((call), #call, __FILE__, __LINE__)
#define EXPECT_MENTIONS(text, part) EXPECT_PRED_FORMAT2(testing::IsSubstring, part, text)

namespace support {

using namespace std::chrono_literals;

constexpr size_t kKiB = 1 << 10;
constexpr size_t kMiB = 1 << 20;

inline void must(int result, const char *call, const char *file, int line) {
  if (!result) return;
  fprintf(stderr, "%s:%d: %s gave %d (%s)\n", file, line, call, result, unipool_last_error());
  abort();
}

inline void set_variable(const char *name, int value) {
  setenv(name, std::to_string(value).c_str(), 1);
}

inline uint64_t variable_or(const char *name, uint64_t fallback) {
  const char *value = getenv(name);
  return value ? strtoull(value, nullptr, 10) : fallback;
}

// The contract tests also run with UNIPOOL_POOL=mapped, where there is no driver's pool to share.
inline bool on_mapped_pages() {
  const char *pool = getenv("UNIPOOL_POOL");
  return pool && std::string(pool) == "mapped";
}

inline CUcontext use_device(int device = 0) {
  CUcontext context = nullptr;
  MUST(cuInit(0));
  MUST(cuDevicePrimaryCtxRetain(&context, device));
  MUST(cuCtxSetCurrent(context));
  return context;
}

// One with a few of the device's multiprocessors.
inline CUcontext green_context(int device, CUgreenCtx *handle = nullptr) {
  enum { kMultiprocessors = 1, kDefaultStream = 1 };
  uint64_t whole[128] = {};  // room for a CUdevResource
  uint64_t part[128] = {};
  unsigned parts = 1;
  CUdevResourceDesc description = nullptr;
  CUgreenCtx green = nullptr;
  CUcontext context = nullptr;
  MUST(cuDeviceGetDevResource(device, whole, kMultiprocessors));
  MUST(cuDevSmResourceSplitByCount(part, &parts, whole, nullptr, 0, 16));
  MUST(cuDevResourceGenerateDesc(&description, part, 1));
  MUST(cuGreenCtxCreate(&green, description, device, kDefaultStream));
  MUST(cuCtxFromGreenCtx(&context, green));
  if (handle) *handle = green;
  return context;
}

inline CUstream new_stream(unsigned flags = CU_STREAM_NON_BLOCKING) {
  CUstream stream = nullptr;
  MUST(cuStreamCreate(&stream, flags));
  return stream;
}

inline CUdeviceptr plain_block() {
  CUdeviceptr address = 0;
  MUST(cuMemAlloc_v2(&address, 512));
  return address;
}

inline void *pinned_with(size_t size, unipool_host_reuse reuse) {
  void *ptr = nullptr;
  MUST(unipool_adapter_host_alloc(&ptr, size, 0, reuse, 0));
  return ptr;
}

inline void give(void *ptr, CUstream stream = UNIPOOL_NO_STREAM) {
  MUST(unipool_host_free(ptr, stream));
}

inline CUdeviceptr address(const void *ptr) { return reinterpret_cast<CUdeviceptr>(ptr); }

inline void *alloc(size_t size, CUstream stream = nullptr, int device = 0) {
  wrapped_alloc result = wrap_alloc(size, device, stream);
  MUST(result.status);
  return result.ptr;
}

inline void *alloc_as(unipool_lifetime lifetime, size_t size, CUstream stream) {
  wrapped_alloc result = wrap_adapter_alloc({size, 0, stream, lifetime, 0});
  MUST(result.status);
  return result.ptr;
}

inline void release(void *ptr, CUstream stream = nullptr) { MUST(wrap_free(ptr, stream)); }

// As when a framework's array dies while `current` is the thread's stream.
inline void drop(void *ptr, CUstream current = nullptr) {
  MUST(unipool_adapter_drop(ptr, current, UNIPOOL_STREAM_OUTLIVES_BLOCK, nullptr));
}

inline void cycle(int count, size_t size, CUstream stream) {
  std::vector<void *> blocks(count);
  for (void *&ptr : blocks) ptr = alloc(size, stream);
  for (void *ptr : blocks) release(ptr, stream);
}

inline unipool_stats stats(int device = 0) {
  unipool_stats result;
  MUST(wrap_stats(&result, device));
  return result;
}

inline size_t share(double fraction) {
  return static_cast<size_t>(static_cast<double>(stats().device_total) * fraction) / kMiB * kMiB;
}

inline void put(void *ptr, unsigned value, CUstream stream) {
  MUST(cuMemsetD32Async(address(ptr), value, 1, stream));
}

inline void copy(void *to, const void *from, CUstream stream) {
  MUST(cuMemcpyDtoDAsync_v2(address(to), address(from), sizeof(unsigned), stream));
}

inline unsigned get(const void *ptr, CUstream stream) {
  unsigned value = 0;
  MUST(cuMemcpyDtoHAsync_v2(&value, address(ptr), sizeof value, stream));
  MUST(cuStreamSynchronize(stream));
  return value;
}

inline void order_after(CUstream later, CUstream earlier) {
  CUevent event = nullptr;
  MUST(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  MUST(cuEventRecord(event, earlier));
  MUST(cuStreamWaitEvent(later, event, 0));
  MUST(cuEventDestroy_v2(event));
}

inline void on_other_thread(const std::function<void()> &work) { std::thread(work).join(); }

// Holds a stream up until it is opened, destroyed, or `longest` has passed.
class Gate {
 public:
  explicit Gate(CUstream stream, std::chrono::milliseconds longest = 20s) {
    auto *wait = new std::function<void()>(
        [opened = opened_.get_future().share(), passed = passed_, longest] {
          opened.wait_for(longest);
          *passed = true;
        });
    MUST(cuLaunchHostFunc(
        stream,
        [](void *argument) {
          (*std::unique_ptr<std::function<void()>>(
              static_cast<std::function<void()> *>(argument)))();
        },
        wait));
  }
  void open() { opened_ = {}; }
  bool holds() const { return !*passed_; }

 private:
  std::promise<void> opened_;
  std::shared_ptr<std::atomic<bool>> passed_ = std::make_shared<std::atomic<bool>>(false);
};

inline void begin_capture(CUstream stream) { MUST(cuStreamBeginCapture_v2(stream, 0)); }

inline CUgraphExec end_capture(CUstream stream) {
  CUgraph graph = nullptr;
  CUgraphExec exec = nullptr;
  MUST(cuStreamEndCapture(stream, &graph));
  MUST(cuGraphInstantiateWithFlags(&exec, graph, 0));
  MUST(cuGraphDestroy(graph));
  return exec;
}

inline bool eventually(const std::function<bool()> &condition) {
  for (int tries = 0; tries < 2000 && !condition(); tries++) std::this_thread::sleep_for(10ms);
  return condition();
}

inline void expect_nothing_held(int device = 0) {
  MUST(wrap_trim(device));
  unipool_stats after = stats(device);
  EXPECT_EQ(after.allocated + after.rounding + after.cached + after.pending + after.spilled, 0U);
  EXPECT_EQ(after.reserved, 0U);
}

class OnDevice : public testing::Test {
 protected:
  CUcontext context = use_device();
  CUstream a = new_stream();
  CUstream b = new_stream();
};

}  // namespace support

#endif  // UNIPOOL_TESTS_CORE_SUPPORT_H_
