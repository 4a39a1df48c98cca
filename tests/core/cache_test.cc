#include <unipool/hooks.h>

#include <vector>

#include "tests/core/support.h"
#include "tests/fake_driver/control.h"

namespace {

using namespace support;
using Cache = OnDevice;

uint64_t driver_allocations() { return fake_cuda_calls("cuMemAllocFromPoolAsync"); }

void cycle(int count, size_t size, CUstream stream) {
  std::vector<void *> blocks(count);
  for (void *&ptr : blocks) ptr = alloc(size, stream);
  for (void *ptr : blocks) release(ptr, stream);
}

TEST(SizeClasses, AreDenseAndLoseAtMostASixteenth) {
  int last_bin = -1;
  size_t last_rounded = 0;
  for (size_t size = 1; size <= 16 * kMiB; size += 256 - size % 2) {
    size_t rounded = 0;
    int bin = wrap_cache_bin(size, &rounded);
    ASSERT_GE(rounded, size);
    ASSERT_LT(rounded - size, std::max<size_t>(512, size / 16 + 1));
    ASSERT_EQ(bin, last_bin + (rounded != last_rounded));
    last_bin = bin;
    last_rounded = rounded;
  }
  EXPECT_EQ(wrap_cache_bin(16 * kMiB + 1, &last_rounded), last_bin + 1);
  EXPECT_EQ(last_rounded, 16 * kMiB + 512);
}

TEST_F(Cache, AHitMakesNoAllocatingCall) {
  for (CUstream stream : {a, CUstream{}, CU_STREAM_LEGACY, CU_STREAM_PER_THREAD}) {
    cycle(1, 1000, stream);
    uint64_t before = driver_allocations() + fake_cuda_calls("cuMemFreeAsync");
    cycle(1, 1024, stream);
    EXPECT_EQ(driver_allocations() + fake_cuda_calls("cuMemFreeAsync"), before);
  }
  EXPECT_EQ(stats().hits, 5U);
  EXPECT_EQ(stats().misses, 3U);
}

TEST_F(Cache, AKeptStreamAsksTheDriverNothing) {
  release(alloc_as(UNIPOOL_KEPT, kKiB, a), a);
  uint64_t before = fake_cuda_calls(nullptr);
  release(alloc_as(UNIPOOL_KEPT, kKiB, a), a);
  EXPECT_EQ(fake_cuda_calls(nullptr), before);
}

TEST_F(Cache, AnAnnouncedCaptureIsNoticedOnAKeptStream) {
  void *older = alloc_as(UNIPOOL_KEPT, kKiB, a);
  unipool_adapter_announce_capture(0, 1);
  begin_capture(a);
  release(older, a);
  CUgraphExec exec = end_capture(a, true);
  EXPECT_NE(alloc_as(UNIPOOL_KEPT, kKiB, a), older);
  MUST(cuGraphExecDestroy(exec));
}

TEST_F(Cache, IsBoundedAcrossStreams) {
  for (CUstream stream : {a, b, CUstream{}}) cycle(200, kMiB, stream);
  EXPECT_EQ(stats().cache_limit, stats().device_total * 3 / 100);
  EXPECT_LE(stats().cached, stats().cache_limit);
  EXPECT_GT(stats().cached, 0U);
}

TEST_F(Cache, MakesRoomForNewSizesAndNewStreams) {
  cycle(200, kMiB, a);
  for (CUstream stream : {a, b}) {
    for (int lap = 0; lap < 30; lap++) cycle(20, 2 * kMiB, stream);
    uint64_t before = driver_allocations();
    cycle(20, 2 * kMiB, stream);
    EXPECT_EQ(driver_allocations(), before);
  }
}

TEST_F(Cache, IsEmptiedBeforeALargePoolGrows) {
  cycle(48, kMiB, a);
  alloc(512 * kMiB, a);
  EXPECT_EQ(stats().cached, 0U);
  EXPECT_EQ(stats().reserved, 512 * kMiB);
}

TEST_F(Cache, IsEmptiedWhenShapesChangeAndNotWhileTheyRepeat) {
  MUST(wrap_set_option("cache", "5%"));
  cycle(1, 1024 * kMiB, a);
  for (int lap = 0; lap < 2; lap++) {
    cycle(80, kMiB, a);
    cycle(1, 100 * kMiB, a);
    EXPECT_EQ(stats().cached, lap * 80 * kMiB);
  }
}

TEST_F(Cache, AGrowingPoolWaitsForItsFreesOnlyWhileASizeIsNew) {
  for (int lap = 0; lap < 10; lap++) cycle(1, 512 * kMiB, a);
  uint64_t waits = fake_cuda_calls("cuEventSynchronize");
  cycle(1, 512 * kMiB, a);
  EXPECT_EQ(fake_cuda_calls("cuEventSynchronize"), waits);
  cycle(1, 600 * kMiB, a);
  EXPECT_EQ(fake_cuda_calls("cuEventSynchronize"), waits + 1);
}

TEST_F(Cache, LendsABlockThatIsAtMostAnEighthLarger) {
  void *cached = alloc(72 * kKiB, a);
  release(cached, a);
  EXPECT_NE(alloc(73 * kKiB, a), cached);
  EXPECT_NE(alloc(62 * kKiB, a), cached);
  EXPECT_NE(alloc(64 * kKiB, b), cached);
  EXPECT_EQ(alloc(64 * kKiB, a), cached);
  EXPECT_EQ(stats().cached, 0U);
  EXPECT_EQ(stats().rounding, (3 + 8) * kKiB);
  release(cached, a);
  EXPECT_EQ(alloc(72 * kKiB, a), cached);
}

TEST_F(Cache, KeepsALargeBlockOnlyForTheSameSize) {
  MUST(wrap_set_option("cache", "25%"));
  cycle(1, 20 * kMiB, a);
  cycle(1, 20 * kMiB, a);
  EXPECT_EQ(stats().hits, 1U);
  cycle(1, 21 * kMiB, a);
  EXPECT_EQ(stats().cached, 21 * kMiB);
  cycle(1, 17 * kMiB, a);
  cycle(1, 16 * kMiB, a);
  EXPECT_EQ(stats().hits, 1U);
}

TEST_F(Cache, WhenOffTheDriverSeesEveryFree) {
  cycle(1, kKiB, a);
  MUST(wrap_set_option("cache", "off"));
  cycle(3, 100, a);
  unipool_onnxruntime_free(unipool_onnxruntime_alloc(100));
  EXPECT_EQ(fake_cuda_outstanding(), 0U);
}

TEST_F(Cache, WorksWithMoreStreamsThanLanes) {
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
