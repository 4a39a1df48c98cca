#include <unipool/hooks.h>

#include <atomic>

#include "tests/core/support.h"
#include "tests/fake_driver/control.h"

namespace {

using namespace support;
using Misuse = OnDevice;

TEST_F(Misuse, ADoubleFreeIsRefusedWhetherOrNotTheBlockWasCached) {
  for (size_t size : {kKiB, 100 * kMiB}) {
    void *ptr = alloc(size, a);
    release(ptr, a);
    EXPECT_EQ(wrap_free(ptr, a), UNIPOOL_INVALID_POINTER);
    EXPECT_MENTIONS(unipool_last_error(), "freed already");
    EXPECT_EQ(wrap_record_stream(ptr, b), UNIPOOL_INVALID_POINTER);
  }
  EXPECT_NE(alloc(kKiB, a), alloc(kKiB, a));
}

TEST_F(Misuse, OnlyOneOfTwoRacingFreesSucceeds) {
  for (int round = 0; round < 300; round++) {
    void *ptr = alloc(kKiB);
    std::atomic<int> successes = 0;
    auto race = [&] { successes += wrap_free(ptr, nullptr) == UNIPOOL_OK; };
    std::thread other(race);
    race();
    other.join();
    ASSERT_EQ(successes, 1);
  }
}

TEST_F(Misuse, ForeignAndInteriorPointersAreRefused) {
  CUdeviceptr foreign = 0;
  MUST(cuMemAllocAsync(&foreign, kKiB, a));
  char *ours = static_cast<char *>(alloc(4 * kKiB, a));
  for (char *ptr : {reinterpret_cast<char *>(foreign), ours + 1, ours + 2, ours + 512}) {
    EXPECT_EQ(wrap_free(ptr, a), UNIPOOL_INVALID_POINTER);
    EXPECT_MENTIONS(unipool_last_error(), "not allocated by unipool");
  }
  EXPECT_EQ(stats().allocated, 4 * kKiB);
  EXPECT_EQ(stats().outside, kKiB);
  release(ours, a);
}

TEST_F(Misuse, ABadDeviceIsNamed) {
  unipool_stats unused;
  for (int device : {-2, 1, 64, 1 << 30}) {
    EXPECT_EQ(wrap_alloc(1, device, a).status, UNIPOOL_INVALID_DEVICE);
    EXPECT_EQ(wrap_alloc(0, device, a).status, UNIPOOL_INVALID_DEVICE);
    EXPECT_EQ(wrap_trim(device), UNIPOOL_INVALID_DEVICE);
    EXPECT_EQ(wrap_stats(&unused, device), UNIPOOL_INVALID_DEVICE);
    EXPECT_MENTIONS(unipool_last_error(), "no device " + std::to_string(device));
  }
}

TEST_F(Misuse, NullArgumentsAndUnknownOwnersAreRefused) {
  void *ptr = nullptr;
  unipool_owner owner = 0;
  EXPECT_EQ(unipool_alloc(nullptr, 1, 0, a), UNIPOOL_INVALID_ARGUMENT);
  EXPECT_EQ(unipool_get_stats(nullptr, 0), UNIPOOL_INVALID_ARGUMENT);
  EXPECT_EQ(unipool_get_pool(nullptr, 0), UNIPOOL_INVALID_ARGUMENT);
  EXPECT_EQ(unipool_set_option(nullptr, "1"), UNIPOOL_INVALID_ARGUMENT);
  EXPECT_EQ(unipool_alloc_as(&ptr, 1, 0, a, 5), UNIPOOL_INVALID_ARGUMENT);
  for (const char *name : {"", "a,b", "=1+1", "a_name_that_is_longer_than_the_limit"}) {
    EXPECT_EQ(unipool_get_owner(&owner, name), UNIPOOL_INVALID_ARGUMENT);
  }
  for (int i = 1; i < 16; i++) MUST(unipool_get_owner(&owner, ("o" + std::to_string(i)).c_str()));
  EXPECT_EQ(unipool_get_owner(&owner, "another"), UNIPOOL_UNSUPPORTED);
}

TEST(Hooks, OurTableDecidesWhatIsFreed) {
  set_variable("FAKE_CUDA_DEVICES", 2);
  void *ptr = unipool_torch_alloc(100 * kMiB, 0, nullptr);
  use_device(1);
  EXPECT_EQ(unipool_torch_alloc(0, 0, nullptr), nullptr);
  unipool_torch_record_stream(nullptr, nullptr);
  unipool_torch_record_stream(&ptr, nullptr);
  unipool_torch_free(nullptr, 8, 0, nullptr);
  unipool_torch_free(ptr, 0, 1, reinterpret_cast<CUstream>(0xdead0));
  EXPECT_EQ(alloc(0), nullptr);
  release(nullptr);
  expect_nothing_held(0);
}

TEST_F(Misuse, AFreeAfterTheDriverHasShutDownIsSilent) {
  void *ptr = alloc(100 * kMiB, a);
  fake_cuda_fail_call(1, CUDA_ERROR_DEINITIALIZED);
  EXPECT_EQ(wrap_free(ptr, a), UNIPOOL_OK);
}

// The ordering check itself: every other suite relies on it to fail.
void after_a_write_on_a_second_stream(const std::function<void(void *, CUstream, CUstream)> &next) {
  use_device();
  CUstream first = new_stream();
  CUstream second = new_stream();
  void *ptr = alloc(kKiB, first);
  order_after(second, first);
  put(ptr, 1, second);
  next(ptr, first, second);
}

TEST(FakeDriver, CatchesTheReuseOfABlockWhoseOtherStreamWasNotRecorded) {
  EXPECT_DEATH(after_a_write_on_a_second_stream([](void *ptr, CUstream first, CUstream) {
                 release(ptr, first);
                 put(alloc(kKiB, first), 2, first);
               }),
               "before earlier work");
}

TEST(FakeDriver, CatchesAnEarlyFreeAndADeadStream) {
  EXPECT_DEATH(after_a_write_on_a_second_stream([](void *ptr, CUstream first, CUstream) {
                 cuMemFreeAsync(address(ptr), first);
                 cuStreamSynchronize(first);
               }),
               "before earlier work");
  EXPECT_DEATH(after_a_write_on_a_second_stream([](void *ptr, CUstream, CUstream second) {
                 cuStreamDestroy_v2(second);
                 put(ptr, 1, second);
               }),
               "destroyed stream");
}

}  // namespace
