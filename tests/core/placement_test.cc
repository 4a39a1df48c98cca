#include <utility>

#include "tests/core/support.h"
#include "tests/fake_driver/control.h"

namespace {

using namespace support;

class Placement : public testing::Test {
 protected:
  Placement() {
    set_variable("FAKE_CUDA_MIB", 32 << 10);
    use_device();
  }
};

uint64_t driver_allocations() { return fake_cuda_calls("cuMemAllocFromPoolAsync"); }
uint64_t fences() { return fake_cuda_calls("cuMemFree_v2"); }

// Keeps eight blocks of each of these sizes, in MiB, and then frees them all.
void step(const std::vector<size_t> &sizes) {
  std::vector<void *> kept;
  for (size_t size : sizes) {
    for (int layer = 0; layer < 8; layer++) kept.push_back(alloc(size * kMiB));
  }
  for (void *ptr : kept) release(ptr);
}

TEST_F(Placement, ALargerStepHasItsChunksCutAnew) {
  for (size_t unit : {200, 210}) step({unit, 2 * unit});
  EXPECT_LE(stats().reserved_peak, stats().allocated_peak * 9 / 8);
}

TEST_F(Placement, StreamsThatOverlapGetSomeRoomInsteadOfAFence) {
  CUstream side = new_stream();
  auto prefetch_and_step = [&](size_t unit) {
    release(alloc(kMiB, side));
    step({unit, 2 * unit});
  };
  prefetch_and_step(200);
  uint64_t before = fences();
  release(alloc(500 * kMiB));
  EXPECT_EQ(fences(), before);
  for (size_t unit = 210; unit < 300; unit += 10) prefetch_and_step(unit);
  EXPECT_LE(stats().reserved_peak, stats().allocated_peak * 8 / 5);
}

TEST_F(Placement, StreamsThatOverlapGetNoRoomOnACardThatIsHalfFull) {
  CUstream side = new_stream();
  for (size_t unit = 700; unit < 900; unit += 20) {
    release(alloc(kMiB, side));
    step({unit, 2 * unit});
  }
  EXPECT_LE(stats().reserved_peak, stats().allocated_peak * 9 / 8);
}

TEST_F(Placement, ASmallerStepUsesTheChunksAsTheyAre) {
  step({140, 280});
  uint64_t before = driver_allocations();
  for (size_t unit : {100, 60, 90, 30}) step({unit, 2 * unit});
  EXPECT_EQ(driver_allocations(), before);
}

TEST_F(Placement, ALoopWhosePhasesNeedOtherSizesSettles) {
  auto laps = [](int count) {
    uint64_t before = driver_allocations();
    while (count--) {
      step({300});
      step({170, 100});
    }
    return driver_allocations() - before;
  };
  laps(40);
  EXPECT_EQ(laps(5), 0U);
}

TEST_F(Placement, ALoopOfSmallAndLargeBlocksSettles) {
  uint64_t before = 0;
  for (int lap = 0; lap < 30; lap++) {
    if (lap == 20) before = driver_allocations() + fences();
    release(alloc(kKiB));
    for (size_t size : {40, 60}) step({size});
  }
  EXPECT_EQ(driver_allocations() + fences(), before);
}

TEST_F(Placement, AnotherStreamsSurvivorLeavesRoomForAHugeBlock) {
  CUstream other = new_stream();
  alloc(share(0.2));
  for (size_t survivor : {2 * kMiB, 100 * kMiB, share(0.2)}) {
    release(alloc(share(0.5)));
    alloc(survivor, other);
  }
  EXPECT_EQ(wrap_alloc(share(0.5), 0, nullptr).status, UNIPOOL_OK);
}

TEST_F(Placement, AHugeChunkThatIsPartlyInUseGetsNoOtherStreamsSurvivor) {
  alloc(share(0.2));
  release(alloc(share(0.5)));
  void *part = alloc(100 * kMiB);
  alloc(2 * kMiB, new_stream());
  release(part);
  EXPECT_EQ(wrap_alloc(share(0.5), 0, nullptr).status, UNIPOOL_OK);
}

TEST_F(Placement, WhatTheDriverHasSinceLentIsNotCountedOn) {
  step({400});
  void *own = alloc(800 * kMiB);
  unipool_stats now = stats();
  CUdeviceptr outside = 0;
  ASSERT_GT(now.reserved - now.used, 2000 * kMiB);
  MUST(cuMemAllocAsync(&outside, now.reserved - now.used, nullptr));
  release(own);
  alloc(900 * kMiB);
  EXPECT_LE(stats().reserved, now.reserved + 200 * kMiB);
}

TEST_F(Placement, IdleChunksThatWereSentAwayDoNotMakeThePoolGrow) {
  MUST(wrap_set_option("pool", "exportable"));
  std::vector<void *> sent(8);
  for (void *&ptr : sent) {
    unipool_export exported;
    int descriptor = 0;
    MUST(unipool_adapter_export(ptr = alloc(64 * kMiB), &exported, &descriptor));
  }
  for (void *ptr : sent) release(ptr);
  for (size_t size = 200; size <= 500; size += 20) release(alloc(size * kMiB));
  EXPECT_LE(stats().reserved_peak, (8 * 64 + 500 + 64) * kMiB);
}

void pin_and_free(size_t size, unipool_host_reuse reuse) { give(pinned_with(size, reuse)); }

TEST_F(Placement, ALoopOfTwoPinnedSizesSettles) {
  for (auto reuse : {UNIPOOL_REUSE_AFTER_STREAMS, UNIPOOL_REUSE_IN_SIZE_CLASS}) {
    uint64_t before = 0;
    for (int lap = 0; lap < 50; lap++) {
      if (lap == 40) before = driver_allocations() + fences();
      for (size_t size : {40, 60}) pin_and_free(size * kMiB, reuse);
    }
    EXPECT_EQ(driver_allocations() + fences(), before);
    MUST(wrap_trim(UNIPOOL_HOST));
  }
}

TEST(FullNode, PinnedChunksAreKeptAndABusyDeviceIsNotWaitedFor) {
  set_variable("FAKE_CUDA_NODE_MIB", 64);
  use_device();
  for (size_t size : {200, 100}) pin_and_free(size * kMiB, UNIPOOL_REUSE_AFTER_STREAMS);
  EXPECT_EQ(fake_cuda_calls("cuMemHostAlloc"), 1U);
  Gate gate(new_stream(), 3s);
  pin_and_free(300 * kMiB, UNIPOOL_REUSE_AFTER_STREAMS);
  EXPECT_TRUE(gate.holds());
}

TEST_F(Placement, ACacheThatGrowsByATokenFindsRoomInItsChunks) {
  std::vector<void *> layers(8);
  uint64_t before = 0;
  for (size_t token = 0; token < 100; token++) {
    if (token == 10) before = driver_allocations();
    for (void *&cache : layers) release(std::exchange(cache, alloc(200 * kMiB + token * 8 * kKiB)));
  }
  EXPECT_EQ(driver_allocations(), before);
  EXPECT_LE(stats().reserved_peak, stats().allocated_peak * 9 / 8);
}

TEST_F(Placement, TheRoomInAHugeBlocksChunkIsNoMoreThanAGranule) {
  alloc(share(0.2));
  release(alloc(share(0.4)));
  alloc(share(0.5));
  MUST(wrap_trim(0));
  EXPECT_LE(stats().reserved, stats().allocated + 64 * kMiB);
}

TEST_F(Placement, ASmallResultDoesNotKeepMuchOfTheCard) {
  for (bool busy : {false, true}) {
    release(alloc(share(0.4)));
    Gate gate(nullptr, busy ? 20s : 0s);
    void *result = alloc(64 * kMiB);
    gate.open();
    MUST(wrap_trim(0));
    EXPECT_LE(stats().reserved, 96 * kMiB);
    release(result);
    expect_nothing_held();
  }
}

TEST_F(Placement, ASurvivorStrandsNoMoreThanOneRequestsChunk) {
  for (size_t unit : {100, 110, 125}) step({unit, 2 * unit});
  alloc(12 * kMiB);
  MUST(wrap_trim(0));
  EXPECT_LE(stats().reserved, (256 + 64) * kMiB);
}

}  // namespace
