#include <unipool/hooks.h>

#include <optional>

#include "tests/core/support.h"
#include "tests/fake_driver/control.h"

namespace {

using namespace support;
using Cache = OnDevice;

uint64_t driver_allocations() { return fake_cuda_calls("cuMemAllocFromPoolAsync"); }

TEST(SizeClasses, AreDenseAndLoseAtMostASixteenth) {
  int last_bin = -1;
  size_t last_rounded = 0;
  for (size_t size = 1; size <= kMiB; size += 256 - size % 2) {
    size_t rounded = 0;
    int bin = wrap_cache_bin(size, &rounded);
    ASSERT_GE(rounded, size);
    ASSERT_LT(rounded - size, std::max<size_t>(512, size / 16 + 1));
    ASSERT_EQ(bin, last_bin + (rounded != last_rounded));
    last_bin = bin;
    last_rounded = rounded;
  }
  EXPECT_EQ(wrap_cache_bin(kMiB + 1, &last_rounded), last_bin + 1);
  EXPECT_EQ(last_rounded, kMiB + 512);
}

TEST_F(Cache, AHitMakesNoAllocatingCall) {
  for (CUstream stream : {a, CUstream{}, CU_STREAM_LEGACY, CU_STREAM_PER_THREAD}) {
    cycle(1, 1000, stream);
    uint64_t before = driver_allocations() + fake_cuda_calls("cuMemFreeAsync");
    cycle(1, 1024, stream);
    EXPECT_EQ(driver_allocations() + fake_cuda_calls("cuMemFreeAsync"), before);
  }
  EXPECT_EQ(stats().hits, 7U);
  EXPECT_EQ(stats().misses, 1U);
}

TEST_F(Cache, APermanentStreamIsAskedOnlyWhetherItCaptures) {
  drop(alloc_as(UNIPOOL_STREAM_PERMANENT, kKiB, a));
  uint64_t before = fake_cuda_calls(nullptr) - fake_cuda_calls("cuStreamIsCapturing");
  drop(alloc_as(UNIPOOL_STREAM_PERMANENT, kKiB, a));
  EXPECT_EQ(fake_cuda_calls(nullptr) - fake_cuda_calls("cuStreamIsCapturing"), before);
}

TEST_F(Cache, ACaptureIsNoticedOnAPermanentStream) {
  drop(alloc_as(UNIPOOL_STREAM_PERMANENT, kKiB, a));
  begin_capture(a);
  void *temporary = alloc_as(UNIPOOL_STREAM_PERMANENT, kKiB, a);
  drop(temporary, a);
  CUgraphExec exec = end_capture(a);
  for (int i = 0; i < 200; i++) EXPECT_NE(alloc_as(UNIPOOL_STREAM_PERMANENT, kKiB, a), temporary);
  MUST(cuGraphExecDestroy(exec));
}

TEST_F(Cache, ABoundHoldsAcrossStreams) {
  MUST(wrap_set_option("cache", "100M"));
  for (CUstream stream : {a, b, CUstream{}}) {
    cycle(200, kMiB, stream);
    cycle(20, 20 * kMiB, stream);
    EXPECT_LE(stats().cached, 100 * kMiB + 32 * kMiB);
  }
  EXPECT_EQ(stats().cache_limit, 100 * kMiB);
  cycle(1, 20 * kMiB, a);
  EXPECT_GT(stats().cached, 0U);
}

TEST_F(Cache, IsASmallPartOfTheDeviceByDefault) {
  EXPECT_EQ(stats().cache_limit, stats().device_total * 3 / 100);
  cycle(1, 300 * kMiB, a);
  EXPECT_EQ(stats().used, 0U);
}

TEST_F(Cache, ABusyStreamsFreedMemoryIsSplitAndMergedForIt) {
  Gate busy(a);
  cycle(1, 600 * kMiB, a);
  for (size_t size : {40 * kMiB, 41 * kMiB, 300 * kMiB, 600 * kMiB}) {
    cycle(static_cast<int>(600 * kMiB / size), size, a);
  }
  EXPECT_EQ(stats().reserved_peak, 608 * kMiB);
  EXPECT_TRUE(busy.holds());
}

TEST_F(Cache, SmallBlocksMergeWhenTheirSizesChange) {
  for (size_t size = 3 * kKiB; size <= kMiB; size += size / 3) {
    cycle(static_cast<int>(40 * kMiB / size), size, a);
  }
  EXPECT_LE(stats().reserved_peak, 128 * kMiB);  // each size alone takes 40
}

TEST_F(Cache, ASteadyLoopThatFitsTheCacheStopsCallingTheDriver) {
  MUST(wrap_set_option("cache", "50%"));
  auto step = [&] {
    std::vector<void *> blocks;
    for (size_t size : {kKiB, 300 * kKiB, 2 * kMiB, 7 * kMiB, 12 * kMiB, 90 * kMiB}) {
      blocks.push_back(alloc(size, a));
      blocks.push_back(alloc(size / 2, a));
    }
    for (void *ptr : blocks) release(ptr, a);
  };
  Gate busy(a);
  for (int lap = 0; lap < 3; lap++) step();
  uint64_t before = driver_allocations();
  for (int lap = 0; lap < 9; lap++) step();
  EXPECT_EQ(driver_allocations(), before);
}

TEST_F(Cache, AnIdleDeviceLetsPiecesJoinAndPassToAnotherStream) {
  cycle(10, 40 * kMiB, a);
  cycle(1, 400 * kMiB, a);
  cycle(2, 200 * kMiB, b);
  EXPECT_EQ(stats().reserved_peak, 416 * kMiB);
}

TEST_F(Cache, ABusyDeviceWithRoomIsNotWaitedFor) {
  cycle(1, 100 * kMiB, a);
  Gate busy(a, 3s);
  for (size_t size : {120 * kMiB, 140 * kMiB, 160 * kMiB}) cycle(1, size, a);
  cycle(1, 100 * kMiB, b);
  EXPECT_TRUE(busy.holds());
}

TEST_F(Cache, TwoOwnersOnOneStreamShareMemoryOnceItsWorkHasFinished) {
  unipool_owner second = 0;
  MUST(unipool_get_owner(&second, "second"));
  auto take_turns = [&] {
    for (int turn = 0; turn < 16; turn++) {
      void *ptr = nullptr;
      MUST(unipool_alloc_as(&ptr, 256 * kMiB, 0, a, turn % 2 ? second : 0));
      release(ptr, a);
    }
  };
  take_turns();
  EXPECT_EQ(stats().reserved_peak, 256 * kMiB);
  Gate busy(b);
  take_turns();
  EXPECT_EQ(stats().reserved_peak, 512 * kMiB);
  EXPECT_TRUE(busy.holds());
}

TEST_F(Cache, SmallSurvivorsStrandNoLargeBlocks) {
  for (size_t survivor : {4 * kKiB, 900 * kKiB, 2 * kMiB}) {
    std::vector<void *> large;
    std::vector<void *> small;
    for (int i = 0; i < 50; i++) {
      large.push_back(alloc(24 * kMiB, a));
      small.push_back(alloc(survivor, a));
    }
    for (void *ptr : large) release(ptr, a);
    MUST(wrap_trim(0));
    // Each segment of survivors may lie across two of the driver's steps.
    size_t segments = stats().allocated / (32 * kMiB) + 1;
    EXPECT_LE(stats().reserved, segments * 64 * kMiB) << survivor;
    for (void *ptr : small) release(ptr, a);
    expect_nothing_held();
  }
}

TEST_F(Cache, DeferredFreesAreReusedWithNoFurtherCall) {
  unipool_onnxruntime_free(unipool_onnxruntime_alloc(100 * kMiB));
  EXPECT_TRUE(eventually([] { return fake_cuda_outstanding() == 0; }));
}

TEST_F(Cache, AStreamPerTaskDoesNotGrowThePool) {
  for (int task = 0; task < 100; task++) {
    CUstream stream = new_stream();
    cycle(1, 64 * kMiB, stream);
    MUST(cuStreamDestroy_v2(stream));
  }
  EXPECT_EQ(stats().reserved_peak, 64 * kMiB);
}

TEST_F(Cache, AStreamsBlocksPassToTheNextOnlyIfItsWorkHasFinished) {
  Gate no_marker(a);
  void *last = nullptr;
  for (bool finished : {true, true, false, true}) {
    CUstream stream = new_stream();
    std::optional<Gate> busy;
    void *block = alloc(64 * kMiB, stream);
    EXPECT_TRUE(!last || block == last);
    if (!finished) busy.emplace(stream);
    release(block, stream);
    unipool_adapter_leave_stream(stream, 0);
    MUST(cuStreamDestroy_v2(stream));
    last = finished ? block : nullptr;
    if (finished) continue;
    stream = new_stream();
    EXPECT_NE(alloc(64 * kMiB, stream), block);
  }
}

TEST_F(Cache, ARecordOfABlocksOwnStreamDoesNotOutliveThatStream) {
  void *block = alloc(2 * kMiB, a);
  for (int cache = 0; cache < 600; cache++) cycle(1, kKiB, new_stream());
  MUST(unipool_adapter_record(block, a, 0, UNIPOOL_STREAM_OUTLIVES_BLOCK));
  MUST(cuStreamDestroy_v2(a));
  drop(block);
  expect_nothing_held();
}

TEST_F(Cache, GivesABlockThatIsAtMostAnEighthLarger) {
  void *cached = alloc(72 * kKiB, a);
  release(cached, a);
  EXPECT_NE(alloc(73 * kKiB, a), cached);
  EXPECT_NE(alloc(62 * kKiB, a), cached);
  EXPECT_NE(alloc(64 * kKiB, b), cached);
  EXPECT_EQ(alloc(64 * kKiB, a), cached);
  EXPECT_EQ(stats().rounding, (3 + 8) * kKiB);
  release(cached, a);
  EXPECT_EQ(alloc(72 * kKiB, a), cached);
}

TEST_F(Cache, WhenOffTheDriverSeesEveryFree) {
  cycle(1, kKiB, a);
  MUST(wrap_set_option("cache", "off"));
  cycle(3, 100, a);
  unipool_onnxruntime_free(unipool_onnxruntime_alloc(100));
  EXPECT_EQ(fake_cuda_outstanding(), 0U);
}

TEST_F(Cache, WhenOffAFreeQueuesNothingOnTheProgramsStreams) {
  MUST(wrap_set_option("cache", "off"));
  drop(alloc(kKiB));
  EXPECT_EQ(fake_cuda_calls("cuEventRecord"), 0U);
}

TEST_F(Cache, WhenOffTheSanitizerSeesAWaitForEachStreamBeforeTheFree) {
  set_variable("NV_SANITIZER_INJECTION_PORT_BASE", 1);
  MUST(wrap_set_option("cache", "off"));
  void *block = alloc(kKiB, a);
  MUST(wrap_record_stream(block, b));
  release(block, a);
  drop(alloc(kKiB));
  EXPECT_EQ(fake_cuda_calls("cuEventRecord"), 3U);
  EXPECT_EQ(fake_cuda_calls("cuEventSynchronize"), 3U);
  EXPECT_EQ(fake_cuda_outstanding(), 0U);
}

TEST_F(Cache, WorksWithMoreStreamsThanCaches) {
  std::vector<std::pair<CUstream, void *>> all;
  for (int i = 0; i < 600; i++) {
    CUstream stream = new_stream();
    all.emplace_back(stream, alloc(kKiB, stream));
    put(all.back().second, 1, stream);
    cycle(1, kKiB, stream);
  }
  EXPECT_EQ(stats().allocated, 600 * kKiB);
  for (auto [stream, ptr] : all) release(ptr, stream);
  expect_nothing_held();
}

using Counters = OnDevice;

TEST_F(Counters, PeaksAreExactAcrossStreamsAndOwners) {
  unipool_owner owner = 0;
  MUST(unipool_get_owner(&owner, "second"));
  for (int lap = 0; lap < 3; lap++) {
    cycle(3, 1000, a);
    cycle(2, 1000, b);
  }
  EXPECT_EQ(stats().allocated_peak, 3000U);
  void *held = nullptr;
  MUST(unipool_alloc_as(&held, 1000, 0, b, owner));
  cycle(3, 1000, a);
  EXPECT_EQ(stats().allocated_peak, 4000U);
  EXPECT_EQ(stats().rounding, 24U);

  unipool_owner_stats first;
  unipool_owner_stats second;
  MUST(wrap_owner_stats(&first, 0, "c"));
  MUST(wrap_owner_stats(&second, 0, "second"));
  EXPECT_EQ(first.allocated, 0U);
  EXPECT_EQ(first.allocated_peak, 3000U);
  EXPECT_EQ(second.allocated, 1000U);

  MUST(unipool_reset_peaks(0));
  cycle(1, 1000, a);
  EXPECT_EQ(stats().allocated_peak, 2000U);
}

TEST_F(Counters, AnOwnersLimitAlsoBindsCacheHits) {
  cycle(3, kKiB, a);
  MUST(unipool_adapter_limit_owner(0, 0, 2 * kKiB));
  alloc(kKiB, a);
  alloc(kKiB, a);
  EXPECT_EQ(wrap_alloc(kKiB, 0, a).status, UNIPOOL_OUT_OF_MEMORY);
  EXPECT_MENTIONS(unipool_last_error(), "c is limited to 2.00 KiB");
}

TEST_F(Counters, AnOlderCallersStructIsNotOverrun) {
  unipool_stats older = {};
  older.struct_size = offsetof(unipool_stats, device_free);
  older.device_free = 42;
  MUST(unipool_get_stats(&older, 0));
  EXPECT_EQ(older.device_total, 2048 * kMiB);
  EXPECT_EQ(older.device_free, 42U);
  older.struct_size = 0;
  EXPECT_EQ(unipool_get_stats(&older, 0), UNIPOOL_INVALID_ARGUMENT);
}

}  // namespace
