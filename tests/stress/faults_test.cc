// Makes each driver call and each host allocation of one script fail in turn. The library's calls
// to the allocator are routed here by the linker's --wrap.
#include <sys/wait.h>
#include <unipool/hooks.h>
#include <unistd.h>

#include <atomic>
#include <map>

#include "tests/core/support.h"
#include "tests/fake_driver/control.h"

namespace {

std::atomic<int64_t> allocations_to_failure = 0;

bool allocation_fails() { return allocations_to_failure > 0 && --allocations_to_failure == 0; }

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): the linker dictates these names
extern "C" {
void *__real_malloc(size_t);
void *__real_calloc(size_t, size_t);
void *__real_aligned_alloc(size_t, size_t);
int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

void *__wrap_malloc(size_t size) { return allocation_fails() ? nullptr : __real_malloc(size); }
void *__wrap_calloc(size_t count, size_t size) {
  return allocation_fails() ? nullptr : __real_calloc(count, size);
}
void *__wrap_aligned_alloc(size_t alignment, size_t size) {
  return allocation_fails() ? nullptr : __real_aligned_alloc(alignment, size);
}
int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                          void *argument) {
  return allocation_fails() ? EAGAIN : __real_pthread_create(thread, attributes, run, argument);
}
}
// NOLINTEND(bugprone-reserved-identifier)

namespace {

using namespace support;

// With CUDA_SUCCESS as the fault, host allocations fail instead of driver calls.
class Script {
 public:
  Script(int fault, int64_t nth) : fault_(fault), countdown_(nth) {}

  void run() {
    use_device(1);
    CUstream far = new_stream();
    use_device(0);
    CUstream a = new_stream();
    CUstream b = new_stream();
    set_option("spill", "700M");
    drop(take(kKiB, far, UNIPOOL_STREAM_MAY_DIE, 1), far);
    for (size_t size : {kKiB, kKiB, 100 * kMiB}) {
      drop(take(size, a), a);
      drop(take(size, a), b);
      drop(take(size, UNIPOOL_NO_STREAM), UNIPOOL_NO_STREAM);
      void *shared = take(size, nullptr);
      if (!armed([&] {
            return unipool_adapter_record(shared, b, 0, UNIPOOL_STREAM_OUTLIVES_BLOCK);
          }) &&
          shared) {
        order_after(b, nullptr);
        put(shared, 1, b);
      }
      armed([&] { return wrap_record_stream(shared, far); });
      drop(shared, nullptr);
    }
    MUST(cuStreamDestroy_v2(a));
    a = new_stream();

    void *older = take(kKiB, b);
    begin_capture(b);
    drop(take(kKiB, b), b);
    drop(older, b);
    CUgraph graph = nullptr;
    if (!cuStreamEndCapture(b, &graph)) MUST(cuGraphDestroy(graph));

    void *most = take(1500 * kMiB, a);
    drop(take(600 * kMiB, a), a);
    drop(take(1000 * kMiB, a), a);
    drop(most, a);
    set_option("reserve", "64M");
    set_option("poison", "on");
    drop(take(kKiB, CU_STREAM_PER_THREAD), CU_STREAM_PER_THREAD);
    unipool_stats unused;
    armed([&] { return wrap_stats(&unused, 0); });
    armed([] { return unipool_reset_peaks(0); });
    armed([] { return wrap_trim(UNIPOOL_ALL_DEVICES); });

    release(alloc(kKiB, a), a);
    MUST(wrap_set_option("reserve", "off"));
    MUST(cuCtxSynchronize());
    // The monitor may have blocks in hand, which one trim would miss.
    eventually([] { return !wrap_trim(UNIPOOL_ALL_DEVICES) && !fake_cuda_outstanding(); });
    expect_nothing_held(0);
    expect_nothing_held(1);
    EXPECT_EQ(fake_cuda_outstanding(), 0U);
  }

  bool struck() const { return countdown_ == 0; }

 private:
  unipool_status armed(const std::function<unipool_status()> &call) {
    if (fault_) {
      fake_cuda_fail_call(countdown_, fault_);
    } else {
      allocations_to_failure = countdown_;
    }
    unipool_status status = call();
    countdown_ = fault_ ? fake_cuda_fail_call(0, 0) : allocations_to_failure.exchange(0);
    EXPECT_TRUE(!status || *unipool_last_error());
    return status;
  }

  void set_option(const char *name, const char *value) {
    armed([&] { return wrap_set_option(name, value); });
  }

  void *take(size_t size, CUstream stream, unipool_lifetime lifetime = UNIPOOL_STREAM_MAY_DIE,
             int device = 0) {
    wrapped_alloc result = {};
    armed([&] {
      return (result = wrap_adapter_alloc({size, device, stream, lifetime, 0})).status;
    });
    EXPECT_EQ(result.ptr == nullptr, result.status != UNIPOOL_OK);
    if (!result.ptr) return nullptr;
    put(result.ptr, 1, stream == UNIPOOL_NO_STREAM ? CU_STREAM_PER_THREAD : stream);
    live_[result.ptr] = device ? 0 : size;
    return result.ptr;
  }

  // A failed free changes nothing, so the same free must work afterwards.
  void drop(void *ptr, CUstream stream) {
    if (armed([&] { return unipool_adapter_free(ptr, stream, nullptr); })) {
      MUST(unipool_adapter_free(ptr, stream, nullptr));
    }
    live_.erase(ptr);
    uint64_t bytes = 0;
    for (auto [unused, size] : live_) bytes += size;
    if (struck()) {
      EXPECT_EQ(stats().allocated, bytes);
    }
  }

  int fault_;
  int64_t countdown_;
  std::map<void *, size_t> live_;
};

class Faults : public testing::TestWithParam<std::tuple<int, int, const char *>> {};
INSTANTIATE_TEST_SUITE_P(Drivers, Faults,
                         testing::Combine(testing::Values(11080, 13000),
                                          testing::Values(CUDA_SUCCESS, CUDA_ERROR_OUT_OF_MEMORY,
                                                          CUDA_ERROR_UNKNOWN),
                                          testing::Values("auto")));
INSTANTIATE_TEST_SUITE_P(MappedPages, Faults,
                         testing::Combine(testing::Values(13000),
                                          testing::Values(CUDA_SUCCESS, CUDA_ERROR_OUT_OF_MEMORY,
                                                          CUDA_ERROR_UNKNOWN),
                                          testing::Values("mapped")));

TEST_P(Faults, LeaveACleanStatusTrueCountersAndAUsableLibrary) {
  constexpr int kPastTheEnd = 77;
  auto [version, fault, pool] = GetParam();
  setenv("UNIPOOL_POOL", pool, 1);
  set_variable("FAKE_CUDA_VERSION", version);
  set_variable("FAKE_CUDA_DEVICES", 2);
  // Most calls for mapped pages repeat for each page, so a sample will do.
  const uint64_t every = variable_or("FAULT_STRIDE", 1) * (on_mapped_pages() ? 5 : 1);
  const int64_t stride = fault ? static_cast<int64_t>(every) : 1;
  int64_t nth = 1;
  for (int status = 0;; nth += stride) {
    if (!fork()) {
      Script script(fault, nth);
      script.run();
      fflush(nullptr);
      _exit(HasFailure() ? 1 : script.struck() ? 0 : kPastTheEnd);
    }
    wait(&status);
    if (WIFEXITED(status) && WEXITSTATUS(status) == kPastTheEnd) break;
    ASSERT_EQ(status, 0) << "when call " << nth << " fails";
  }
  EXPECT_GT(nth, fault ? 300 : 10);
}

}  // namespace
