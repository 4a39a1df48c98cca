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

TEST(PinnedPlatform, AnOlderDriverPinsEachSegmentOnce) {
  set_variable("FAKE_CUDA_VERSION", 11020);
  for (size_t size : {100 * kMiB, 40 * kMiB, 12 * kMiB, 99 * kMiB}) give(pinned(size));
  EXPECT_EQ(fake_cuda_calls("cuMemHostAlloc"), 1U);
  EXPECT_EQ(stats(UNIPOOL_HOST).reserved, 100 * kMiB);
  expect_nothing_held(UNIPOOL_HOST);
  EXPECT_EQ(fake_cuda_outstanding(), 0U);
}

TEST(PinnedPlatform, RisingSizesDoNotPileUpOnAnOlderDriverWhileTheDeviceIsBusy) {
  set_variable("FAKE_CUDA_VERSION", 12040);
  use_device();
  Gate gate(new_stream());
  for (size_t size = 65 * kMiB; size <= 128 * kMiB; size += 3 * kMiB) give(pinned(size));
  EXPECT_TRUE(gate.holds());
  EXPECT_LE(stats(UNIPOOL_HOST).reserved_peak, (65 + 128) * kMiB);
}

TEST(PinnedPlatform, BesideASpillASegmentThatCannotBeFreedServesSmallerSizes) {
  use_device();
  pinned_with(kMiB, UNIPOOL_REUSE_NEVER);
  give(pinned(256 * kMiB));
  Gate gate(new_stream());
  for (size_t size = 130 * kMiB; size < 200 * kMiB; size += 10 * kMiB) give(pinned(size));
  EXPECT_EQ(stats(UNIPOOL_HOST).reserved, (256 + 1) * kMiB);
}

TEST(PinnedPlatform, BesideASpillASmallRequestStrandsNoLargeSegment) {
  use_device();
  pinned_with(kMiB, UNIPOOL_REUSE_NEVER);
  give(pinned(512 * kMiB));
  Gate gate(new_stream());
  pinned(2 * kMiB);
  pinned(512 * kMiB);
  EXPECT_LE(stats(UNIPOOL_HOST).reserved_peak, (1 + 512 + 32) * kMiB);
}

TEST(PinnedPlatform, BesideASpillARequestThatFitsAnIdleSegmentWaitsForNoMarker) {
  use_device();
  pinned_with(kMiB, UNIPOOL_REUSE_NEVER);
  void *idle = pinned(256 * kMiB);
  give(pinned_with(64 * kMiB, UNIPOOL_REUSE_AFTER_MARKER));
  give(idle);
  Gate gate(new_stream());
  uint64_t polls = fake_cuda_calls("cuTexObjectCreate");
  EXPECT_EQ(pinned(100 * kMiB), idle);
  EXPECT_LT(fake_cuda_calls("cuTexObjectCreate") - polls,
            60U);  // a poll at the device takes a few
}

TEST(PinnedPlatform, SharingASmallSegmentIsNoReasonToSplitALargeOne) {
  use_device();
  give(pinned(30 * kMiB));
  for (int lap = 0; lap < 4; lap++) give(pinned(2 * kMiB));
  give(pinned(512 * kMiB));
  pinned(2 * kMiB);
  pinned(512 * kMiB);
  EXPECT_LE(stats(UNIPOOL_HOST).reserved_peak, (512 + 64) * kMiB);
}

TEST(PinnedPlatform, ASmallSegmentThatCannotBeReleasedIsNoReasonToSplitALargeOne) {
  use_device();
  MUST(wrap_set_option("host_limit", "1GiB"));
  give(pinned(30 * kMiB));
  for (int lap = 0; lap < 4; lap++) give(pinned(12 * kMiB));
  pinned(256 * kMiB);
  give(pinned(512 * kMiB));
  pinned(2 * kMiB);
  void *ptr = nullptr;
  EXPECT_EQ(unipool_host_alloc(&ptr, 512 * kMiB), UNIPOOL_OK);
}

TEST(PinnedPlatform, ALargeBlockStrandsNoSmallSegmentUnderALimit) {
  use_device();
  MUST(wrap_set_option("host_limit", "64MiB"));
  give(pinned(32 * kMiB));
  pinned(11 * kMiB);
  void *ptr = nullptr;
  EXPECT_EQ(unipool_host_alloc(&ptr, 40 * kMiB), UNIPOOL_OK);
}

TEST(PinnedPlatform, RoundingTakesNoRoomThatALimitLeavesForOthers) {
  set_variable("FAKE_CUDA_VERSION", 12040);
  use_device();
  MUST(wrap_set_option("host_limit", "400MiB"));
  give(pinned(129 * kMiB));
  Gate gate(new_stream(), 3s);
  pinned(130 * kMiB);
  pinned(130 * kMiB);
  EXPECT_TRUE(gate.holds());
}

TEST(PinnedPlatform, AFullNodeFailsNoRequest) {
  set_variable("FAKE_CUDA_NODE_MIB", 64);
  void *near = pinned(50 * kMiB);
  void *far = pinned(50 * kMiB);
  EXPECT_EQ(fake_cuda_calls("cuMemHostAlloc"), 1U);
  EXPECT_EQ(stats(UNIPOOL_HOST).reserved, (64 + 50) * kMiB);
  give(near);
  give(far);
  expect_nothing_held(UNIPOOL_HOST);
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

TEST(PinnedPlatform, ALargeBlockStartsOnAPage) {
  give(pinned(40 * kMiB));
  pinned(50 * kMiB + 300000);
  EXPECT_EQ(address(pinned(50 * kMiB)) % 4096, 0U);
}

TEST(PinnedPlatform, IdleMemoryPastItsBoundIsTrimmedUnasked) {
  uint64_t total = stats(UNIPOOL_HOST).device_total;
  if (total > 128 * kKiB * kMiB) GTEST_SKIP() << "the fake driver has too few addresses";
  give(pinned(total / 10));
  EXPECT_GE(stats(UNIPOOL_HOST).reserved, total / 10);
  EXPECT_TRUE(eventually([&] { return stats(UNIPOOL_HOST).reserved <= total / 16 + 32 * kMiB; }));
}

TEST(PinnedPlatform, IdleReleaseOnAnOlderDriverHoldsNoRequestUpBehindTheDevice) {
  set_variable("FAKE_CUDA_VERSION", 12040);
  use_device();
  give(pinned(100 * kMiB));
  Gate gate(new_stream(), 5s);
  MUST(wrap_set_option("idle_release", "100ms"));
  std::this_thread::sleep_for(600ms);
  give(pinned(200 * kMiB));
  EXPECT_TRUE(gate.holds());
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
