// Drivers, devices and kinds of memory that one real device cannot show.
#include "tests/core/support.h"
#include "tests/fake_driver/control.h"

namespace {

using namespace support;

TEST(Platform, AnOldDriverIsNamed) {
  set_variable("FAKE_CUDA_VERSION", 11010);
  EXPECT_EQ(wrap_alloc(1, 0, nullptr).status, UNIPOOL_UNAVAILABLE);
  EXPECT_MENTIONS(unipool_last_error(), "CUDA 11.1, and memory pools need 11.2");
}

TEST(Platform, NoGpuIsNamed) {
  set_variable("FAKE_CUDA_DEVICES", 0);
  EXPECT_EQ(wrap_alloc(1, 0, nullptr).status, UNIPOOL_UNAVAILABLE);
  EXPECT_MENTIONS(unipool_last_error(), "CUDA_ERROR_NO_DEVICE");
  EXPECT_EQ(wrap_trim(UNIPOOL_ALL_DEVICES), UNIPOOL_OK);
}

class WithoutPools : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Maps, WithoutPools, testing::Values(0, 1));

TEST_P(WithoutPools, ADeviceGetsMappedPagesOrCachedPlainAllocations) {
  set_variable("FAKE_CUDA_POOLS", 0);
  set_variable("FAKE_CUDA_MAPS", GetParam());
  use_device();
  testing::internal::CaptureStderr();
  for (int i = 0; i < 3; i++) release(alloc(kKiB));
  EXPECT_MENTIONS(testing::internal::GetCapturedStderr(), "no memory pools");
  EXPECT_STREQ(stats().source, GetParam() ? "mapped" : "plain");
  EXPECT_EQ(stats().misses, 1U);
  for (int i = 0; i < 3; i++) {
    void *ptr = alloc(share(0.7));
    put(ptr, 1, nullptr);
    release(ptr);
  }
  unipool_pool pool = nullptr;
  EXPECT_EQ(unipool_get_pool(&pool, 0), UNIPOOL_UNSUPPORTED);
  expect_nothing_held();
}

TEST(Platform, ThreadsThatStartTogetherShareOneDevice) {
  std::vector<std::thread> threads(8);
  for (std::thread &thread : threads) thread = std::thread([] { alloc(kKiB); });
  for (std::thread &thread : threads) thread.join();
  EXPECT_EQ(fake_cuda_calls("cuDevicePrimaryCtxRetain"), 1U);
  EXPECT_EQ(stats().allocated, 8 * kKiB);
}

class Version : public testing::TestWithParam<int> {
 protected:
  Version() { set_variable("FAKE_CUDA_VERSION", GetParam()); }
};
INSTANTIATE_TEST_SUITE_P(Drivers, Version,
                         testing::Values(11020, 11080, 12000, 12040, 12080, 13000));

TEST_P(Version, AReusedHandleIsSafeAndTheCacheServesWhatItCan) {
  use_device();
  for (int i = 0; i < 4; i++) {
    CUstream stream = new_stream();
    void *ptr = alloc(kKiB, stream);
    put(ptr, i, stream);
    release(ptr, stream);
    MUST(cuStreamDestroy_v2(stream));
  }
  CUstream kept = new_stream();
  for (CUstream stream : {kept, CUstream{}}) {
    void *first = alloc_as(UNIPOOL_STREAM_PERMANENT, kKiB, stream);
    release(first, stream);
    EXPECT_EQ(alloc_as(UNIPOOL_STREAM_PERMANENT, kKiB, stream), first);
    release(first, stream);
  }
  expect_nothing_held();
  EXPECT_EQ(fake_cuda_outstanding(), 0U);
}

TEST_P(Version, TheWaitIsBounded) {
  use_device();
  MUST(wrap_set_option("wait", "0"));
  alloc(share(0.6));
  Gate stuck(new_stream());
  EXPECT_EQ(wrap_alloc(share(0.6), 0, nullptr).status, UNIPOOL_OUT_OF_MEMORY);
  EXPECT_TRUE(stuck.holds());
  stuck.open();
  MUST(cuCtxSynchronize());
}

TEST_P(Version, ManagedMemoryMayExceedTheDevice) {
  setenv("UNIPOOL_POOL", "managed", 1);
  use_device();
  void *ptr = alloc(share(1.5));
  put(ptr, 6, nullptr);
  EXPECT_EQ(get(ptr, nullptr), 6U);
  EXPECT_EQ(fake_cuda_calls("cuMemAllocManaged"), GetParam() < 13000);
  EXPECT_EQ(fake_cuda_calls("cuMemPoolCreate"), GetParam() >= 13000);
  release(ptr);
  expect_nothing_held();
}

TEST_P(Version, APrivatePoolKeepsToTheLimit) {
  setenv("UNIPOOL_POOL", "private", 1);
  setenv("UNIPOOL_LIMIT", "100M", 1);
  alloc(60 * kMiB);
  EXPECT_EQ(wrap_alloc(60 * kMiB, 0, nullptr).status, UNIPOOL_OUT_OF_MEMORY);
}

TEST(Platform, AnIntegratedGpuKeepsLittleOfTheSystemsMemory) {
  set_variable("FAKE_CUDA_INTEGRATED", 1);
  use_device();
  cycle(1, share(0.4), nullptr);
  EXPECT_TRUE(eventually([] { return stats().reserved == stats().device_total / 16; }));
}

class Markers : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(RefusedOrReturnedAtOnce, Markers, testing::Values(0, 2));

TEST_P(Markers, AreNotTrustedIfTheyDoNotWork) {
  set_variable("FAKE_CUDA_TEXTURES", GetParam());
  use_device();
  CUstream first = new_stream();
  CUstream second = new_stream();
  void *ptr = alloc(share(0.6), first);
  Gate slow(first, 50ms);
  put(ptr, 1, first);
  release(ptr, first);
  put(alloc(share(0.6), second), 2, second);
  EXPECT_FALSE(slow.holds());
}

TEST(Peers, GetAccessOnlyWhenTheCallerAsksOrCannotAsk) {
  set_variable("FAKE_CUDA_DEVICES", 3);
  for (int device : {0, 1, 2})
    MUST(wrap_adapter_alloc({kKiB, device, nullptr, UNIPOOL_STREAM_PERMANENT, 0, true}).status);
  EXPECT_EQ(fake_cuda_peers_with_access(0), 0U);
  MUST(unipool_adapter_open_to_peer(0, 2));
  EXPECT_EQ(fake_cuda_peers_with_access(0), 0b100U);
  EXPECT_EQ(fake_cuda_peers_with_access(2), 0U);
  alloc(kKiB, CU_STREAM_PER_THREAD);
  EXPECT_EQ(fake_cuda_peers_with_access(2), 0b011U);
}

TEST(Peers, ARefusalCostsAWarningAndNoAllocation) {
  set_variable("FAKE_CUDA_DEVICES", 2);
  fake_cuda_refuse_access(CUDA_ERROR_UNKNOWN);
  testing::internal::CaptureStderr();
  for (int device : {0, 1}) alloc(kKiB, nullptr, device);
  EXPECT_MENTIONS(testing::internal::GetCapturedStderr(),
                  "kernels on device 1 cannot reach the pool of device 0");
}

class TwoDevices : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Peers, TwoDevices, testing::Values(0, 1));

TEST(Platform, ASpilledBlockWaitsForAnotherDevicesStream) {
  set_variable("FAKE_CUDA_DEVICES", 2);
  setenv("UNIPOOL_LIMIT", "1M", 1);
  setenv("UNIPOOL_SPILL", "8M", 1);
  use_device(1);
  CUstream far = new_stream();
  void *ptr = alloc(2 * kMiB, nullptr, 0);
  MUST(unipool_adapter_record(ptr, far, 1, UNIPOOL_STREAM_OUTLIVES_BLOCK));
  put(ptr, 1, far);
  release(ptr);
  expect_nothing_held(0);
}

TEST_P(TwoDevices, ABlockThatTheOtherStillCopiesGoesToNoOtherStream) {
  set_variable("FAKE_CUDA_DEVICES", 2);
  set_variable("FAKE_CUDA_PEERS", GetParam());
  use_device(1);
  CUstream far = new_stream();
  void *to = alloc(kKiB, far, 1);
  use_device(0);
  void *from = alloc(100 * kMiB);
  Gate slow(far);
  copy(to, from, far);
  drop(from);
  EXPECT_NE(alloc(100 * kMiB, new_stream()), from);
}

TEST_P(TwoDevices, TheBytesArrive) {
  set_variable("FAKE_CUDA_DEVICES", 2);
  set_variable("FAKE_CUDA_PEERS", GetParam());
  use_device(1);
  CUstream far = new_stream();
  use_device(0);
  CUstream near = new_stream();
  for (size_t size : {kKiB, 100 * kMiB}) {
    void *from = alloc(size, near, 0);
    void *to = alloc(size, far, 1);
    EXPECT_EQ(stats(1).allocated, size);
    put(from, 8, near);
    order_after(far, near);
    copy(to, from, far);
    if (GetParam()) put(from, 1, far);
    MUST(wrap_record_stream(from, far));
    release(from, near);
    void *next = alloc(size, near, 0);
    put(next, 2, near);
    EXPECT_EQ(get(to, far), 8U);
    release(next, near);
    release(to, far);
  }
  expect_nothing_held(0);
  expect_nothing_held(1);
}

}  // namespace
