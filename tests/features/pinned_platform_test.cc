// The host pool on platforms that only the fake driver has.
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/core/support.h"
#include "tests/fake_driver/control.h"

namespace {

using namespace support;

void *pinned(size_t size) {
  void *ptr = nullptr;
  MUST(unipool_host_alloc(&ptr, size));
  return ptr;
}

TEST(PinnedPlatform, ItPinsAPowerOfTwoOnceAndMakesNoPool) {
  for (size_t size : {70 * kMiB, 100 * kMiB, 65 * kMiB, 128 * kMiB}) give(pinned(size));
  EXPECT_EQ(fake_cuda_calls("cuMemHostAlloc"), 1U);
  EXPECT_EQ(fake_cuda_calls("cuMemPoolCreate"), 0U);
  EXPECT_EQ(stats(UNIPOOL_HOST).reserved, 128 * kMiB);
  expect_nothing_held(UNIPOOL_HOST);
  EXPECT_EQ(fake_cuda_outstanding(), 0U);
}

TEST(PinnedPlatform, UnderALimitOutgrownSegmentsMakeWay) {
  MUST(wrap_set_option("host_limit", "200MiB"));
  for (size_t size = 20 * kMiB; size <= 200 * kMiB; size += 20 * kMiB) give(pinned(size));
  EXPECT_EQ(stats(UNIPOOL_HOST).reserved_peak, 200 * kMiB);
}

TEST(PinnedPlatform, RoundingTakesNoRoomThatALimitLeavesForOthers) {
  use_device();
  MUST(wrap_set_option("host_limit", "400MiB"));
  give(pinned(129 * kMiB));
  Gate gate(new_stream(), 3s);
  pinned(130 * kMiB);
  pinned(130 * kMiB);
  EXPECT_TRUE(gate.holds());
}

TEST(PinnedPlatform, ItStartsNoOtherDeviceAndEveryOneCanReachIt) {
  set_variable("FAKE_CUDA_DEVICES", 3);
  use_device(1);
  void *ptr = pinned(kKiB);
  EXPECT_EQ(fake_cuda_calls("cuDevicePrimaryCtxRetain"), 2U);
  use_device(2);
  put(ptr, 7, nullptr);
  Gate gate(nullptr);
  MUST(unipool_host_free(ptr, nullptr));
  EXPECT_NE(pinned(kKiB), ptr);
}

TEST(PinnedPlatform, ASmallPairMakesNoDriverCall) {
  give(pinned(kKiB));
  uint64_t before = fake_cuda_calls("cuCtxGetCurrent");
  for (int lap = 0; lap < 1000; lap++) give(pinned(kKiB));
  EXPECT_LT(fake_cuda_calls("cuCtxGetCurrent") - before, 100U);  // the monitor makes a few
}

TEST(PinnedPlatform, ABufferThatIsCopiedAgainAndAgainGathersNoEvents) {
  use_device();
  CUstream stream = new_stream();
  void *ptr = pinned(kKiB);
  for (int lap = 0; lap < 100; lap++) {
    MUST(unipool_adapter_host_record(ptr, stream, 0, UNIPOOL_STREAM_MAY_DIE));
  }
  EXPECT_EQ(fake_cuda_calls("cuEventCreate") - fake_cuda_calls("cuEventDestroy_v2"), 1U);
}

TEST(PinnedPlatform, ALoopOfCopiesReusesItsEventAndDoesNotGrow) {
  use_device();
  CUstream stream = new_stream();
  for (int lap = 0; lap < 100; lap++) {
    void *ptr = pinned(8 * kMiB);
    MUST(unipool_host_free(ptr, stream));
    MUST(cuStreamSynchronize(stream));
  }
  EXPECT_LT(fake_cuda_calls("cuEventCreate"), 10U);
  EXPECT_EQ(unipool_adapter_host_growths(), 1U);
  EXPECT_EQ(stats(UNIPOOL_HOST).misses, 1U);
  EXPECT_EQ(fake_cuda_calls("cuMemGetInfo_v2"), 0U);
}

TEST(PinnedPlatform, CopiesThatAreStillQueuedCostOneQueryEachAndAllCount) {
  use_device();
  CUstream slow = new_stream();
  CUstream quick = new_stream();
  void *ptr = pinned(kKiB);
  Gate gate(slow);
  for (int lap = 0; lap < 100; lap++) {
    for (CUstream stream : {slow, quick})
      MUST(unipool_adapter_host_record(ptr, stream, 0, UNIPOOL_STREAM_MAY_DIE));
  }
  EXPECT_LE(fake_cuda_calls("cuEventQuery"), 300U);
  EXPECT_EQ(fake_cuda_calls("cuEventCreate") - fake_cuda_calls("cuEventDestroy_v2"), 101U);
  give(ptr);
  EXPECT_NE(pinned(kKiB), ptr);
}

TEST(PinnedPlatform, AForkedChildSharesPinnedMemoryUnlessItIsGivenACopy) {
  auto *word = static_cast<unsigned *>(pinned(2 * kMiB));
  // A real driver maps it shared, and the fake driver does not.
  ASSERT_EQ(
      mmap(word, 2 * kMiB, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
      word);
  auto after_a_child_adds_one = [&] {
    pid_t child = fork();
    if (!child) {
      *word = *word + 1;
      _exit(0);
    }
    waitpid(child, nullptr, 0);
    return *word;
  };
  EXPECT_EQ(after_a_child_adds_one(), 1U);
  MUST(unipool_adapter_host_copy_for_children());
  EXPECT_EQ(after_a_child_adds_one(), 1U);
}

TEST(PinnedPlatform, ATrimWaitsForAKernelThatNobodyRecorded) {
  use_device();
  CUstream stream = new_stream();
  void *ptr = pinned(64 * kMiB);
  Gate gate(stream, 300ms);
  put(ptr, 7, stream);
  give(ptr);
  MUST(wrap_trim(UNIPOOL_HOST));
  EXPECT_FALSE(gate.holds());
}

TEST(PinnedPlatform, APeriodicCheckpointPinsOnceEvenWithIdleRelease) {
  use_device();
  MUST(wrap_set_option("idle_release", "100ms"));
  for (int lap = 0; lap < 2; lap++) {
    for (void *ptr : {pinned(256 * kMiB), pinned(256 * kMiB)}) give(ptr);
    if (!lap) std::this_thread::sleep_for(700ms);
  }
  EXPECT_EQ(fake_cuda_calls("cuMemHostAlloc"), 2U);
  EXPECT_EQ(fake_cuda_calls("cuMemFreeHost"), 0U);
}

TEST(PinnedPlatform, ACallerThatCanDoWithoutIsRefusedAtOnce) {
  use_device();
  MUST(wrap_set_option("host_limit", "64M"));
  pinned(64 * kMiB);
  Gate gate(new_stream(), 5s);
  void *ptr = nullptr;
  EXPECT_EQ(unipool_adapter_host_alloc_if_room(&ptr, 16 * kMiB, 0, UNIPOOL_REUSE_AFTER_STREAMS, 0),
            UNIPOOL_OUT_OF_MEMORY);
  EXPECT_TRUE(gate.holds());
  EXPECT_EQ(stats(UNIPOOL_HOST).failures, 0U);
}

}  // namespace
