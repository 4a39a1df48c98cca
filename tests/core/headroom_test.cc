// However full the cache leaves the card, the driver finds room for a kernel's code.
#include <algorithm>
#include <random>
#include <thread>

#include "tests/core/support.h"
#include "tests/fake_driver/control.h"

namespace {

using namespace support;

class Headroom : public testing::Test {
 protected:
  // The default release threshold would leave a quarter of so small a card.
  Headroom() {
    set_variable("FAKE_CUDA_MIB", 40 * 1024);
    use_device();
    weights = alloc(share(0.2));
  }

  // Behind the core's back, as another process would.
  static void leave(size_t room) {
    CUdeviceptr ballast = 0;
    MUST(cuMemAlloc_v2(&ballast, stats().device_free - room));
  }

  static bool driver_finds(size_t size) {
    CUdeviceptr code = 0;
    return !cuMemAlloc_v2(&code, size) && !cuMemFree_v2(code);
  }

  static std::vector<void *> fill_with(size_t size) {
    std::vector<void *> blocks;
    while (stats().device_free > size + 32 * kMiB) blocks.push_back(alloc(size));
    return blocks;
  }

  // Fills the card and has a chunk handed back, after which large chunks are not to be split.
  static void have_a_tight_step() {
    void *activations = alloc(share(0.05));
    leave(64 * kMiB);
    MUST(wrap_set_option("cache", "auto"));  // has the headroom measured, as the monitor soon would
    release(activations);
    std::this_thread::sleep_for(150ms);  // for the monitor, which may have begun a fence too
  }

  // On a full card, whose driver has only holes, from which it can cut nothing.
  static void *leave_a_chunk_and_holes() {
    std::vector<void *> blocks(80);
    for (void *&ptr : blocks) ptr = alloc(20 * kMiB);
    void *large = alloc(600 * kMiB);
    have_a_tight_step();
    alloc(share(0.05));
    for (size_t index = 0; index < blocks.size(); index += 2) release(blocks[index]);
    alloc(30 * kMiB);
    release(large);
    return large;
  }

  static bool splits_an_empty_chunk() {
    release(alloc(600 * kMiB));
    uint64_t allocations = fake_cuda_calls("cuMemAllocFromPoolAsync");
    alloc(200 * kMiB);
    return fake_cuda_calls("cuMemAllocFromPoolAsync") == allocations;
  }

  void *weights = nullptr;  // a pool that is nearly empty would give everything back anyway
};

TEST_F(Headroom, TheCardGetsWhatTheReleaseThresholdLeavesIt) {
  uint64_t most_cached = 0;  // a monitor that looks amid a lap's frees may give all of them back
  for (int lap = 0; lap < 5; lap++) {
    cycle(127, 256 * kMiB, nullptr);
    MUST(cuCtxSynchronize());
    EXPECT_GE(stats().device_free, share(0.04) - 32 * kMiB);
    most_cached = std::max(most_cached, stats().cached);
  }
  EXPECT_GE(most_cached, share(0.6));
}

TEST_F(Headroom, AThresholdThatIsSetBindsTheCacheToo) {
  cycle(100, 128 * kMiB, nullptr);
  MUST(wrap_set_option("release_threshold", "40%"));
  for (int lap = 0; lap < 2; lap++) {
    MUST(cuCtxSynchronize());
    EXPECT_LE(stats().reserved, share(0.4));
    cycle(100, 128 * kMiB, nullptr);
  }
}

TEST_F(Headroom, TheDriverHasItWhereOthersHoldTheRestOfTheCard) {
  leave(share(0.4));
  uint64_t most_cached = 0;
  for (int lap = 0; lap < 5; lap++) {
    cycle(63, 256 * kMiB, nullptr);
    EXPECT_EQ(stats().device_free, 256 * kMiB) << "another process could take what is released";
    most_cached = std::max(most_cached, stats().cached);
  }
  EXPECT_GE(most_cached, share(0.3));
  EXPECT_TRUE(driver_finds(share(0.03)));
}

TEST_F(Headroom, HolesThatTheDriverCannotLendDoNotCount) {
  leave(share(0.3));
  std::vector<void *> blocks = fill_with(20 * kMiB);
  for (size_t first : {0, 1}) {
    for (size_t index = first; index < blocks.size(); index += 2) release(blocks[index]);
  }
  EXPECT_TRUE(driver_finds(share(0.03)));
}

TEST_F(Headroom, AChunkGoesBackWithTheLastBlockThatKeptIt) {
  leave(share(0.3));
  release(alloc(share(0.25)));
  void *most = alloc(share(0.25) - 16 * kMiB);
  void *survivor = alloc(16 * kMiB);
  alloc(stats().device_free);
  release(most);
  ASSERT_FALSE(driver_finds(share(0.03)));
  release(survivor);
  EXPECT_TRUE(driver_finds(share(0.03)));
}

TEST_F(Headroom, AGapThatIsTakenAgainHidesNoEmptyChunk) {
  leave(share(0.5));
  release(alloc(share(0.25)));
  void *most = alloc(share(0.2));
  alloc(share(0.05));
  void *whole = alloc(share(0.18));
  alloc(stats().device_free);
  release(most);
  alloc(share(0.2));
  release(whole);
  EXPECT_TRUE(driver_finds(share(0.03)));
}

TEST_F(Headroom, ALoopInsideAGapSetsNoFence) {
  leave(share(0.4));
  release(alloc(share(0.3)));
  void *most = alloc(share(0.29));
  alloc(share(0.01));
  cycle(1, kKiB, nullptr);
  alloc(stats().device_free);
  release(most);
  uint64_t markers = fake_cuda_calls("cuTexObjectCreate");
  for (int lap = 0; lap < 100; lap++) {
    cycle(1, kKiB, nullptr);
    cycle(1, share(0.2), nullptr);
  }
  EXPECT_EQ(fake_cuda_calls("cuTexObjectCreate"), markers);
}

TEST_F(Headroom, AFewBinnedBlocksDoNotKeepItFromTheDriver) {
  std::vector<void *> blocks(8000);
  for (void *&ptr : blocks) ptr = alloc(512 * kKiB);
  for (size_t index = 0; index < blocks.size(); index++) {
    if (index % 64) release(blocks[index]);
  }
  MUST(wrap_trim(0));
  leave(0);
  for (size_t index = 0; index < blocks.size(); index += 64) release(blocks[index]);
  EXPECT_TRUE(eventually([] { return driver_finds(share(0.03)); }));
}

TEST_F(Headroom, GrowthBesideIdleMemoryLeavesIt) {
  leave(share(0.6));
  CUstream other = new_stream();
  release(alloc(share(0.2), other), other);
  Gate busy(other, 200ms);
  alloc(stats().device_free);
  EXPECT_TRUE(driver_finds(share(0.03)));
}

TEST_F(Headroom, ItIsRestoredWhenOthersFillTheCardLater) {
  cycle(1, kKiB, nullptr);
  release(alloc(share(0.3)));
  leave(0);
  EXPECT_TRUE(eventually([] {
    cycle(1, kKiB, nullptr);  // the program is never quiet
    return driver_finds(share(0.03));
  }));
}

TEST_F(Headroom, SmallBlocksGoBackForItToo) {
  cycle(8000, 512 * kKiB, nullptr);
  leave(0);
  EXPECT_TRUE(eventually([] { return driver_finds(share(0.03)); }));
}

TEST_F(Headroom, WaitsThatFinishingHasUsedUpDoNotShortenItsOwn) {
  release(weights);
  leave(share(0.4));
  {
    void *all = alloc(share(0.5));
    Gate stuck(nullptr);
    release(all);
  }
  MUST(wrap_trim(0));
  alloc(share(0.2));
  void *rest = alloc(share(0.4) - 64 * kMiB);
  Gate busy(nullptr, 200ms);
  release(rest);
  MUST(cuCtxSynchronize());
  EXPECT_TRUE(driver_finds(share(0.03)));
}

TEST_F(Headroom, ASteadyLoopThatLeavesItNeitherWaitsNorAllocates) {
  size_t size = share(0.74) / 100;
  cycle(100, size, nullptr);
  uint64_t allocations = fake_cuda_calls("cuMemAllocFromPoolAsync");
  uint64_t markers = fake_cuda_calls("cuTexObjectCreate");
  uint64_t questions = fake_cuda_calls("cuMemGetInfo_v2");
  for (int lap = 0; lap < 3; lap++) cycle(100, size, nullptr);
  EXPECT_LT(fake_cuda_calls("cuMemGetInfo_v2"), questions + 30) << "only the monitor asks";
  EXPECT_EQ(fake_cuda_calls("cuTexObjectCreate"), markers);
  EXPECT_EQ(fake_cuda_calls("cuMemAllocFromPoolAsync"), allocations);
}

TEST_F(Headroom, ASteadyLoopThatFillsTheCardKeepsFittingWithFewFences) {
  std::mt19937 random(1);
  std::vector<size_t> sizes;
  leave(share(0.4));
  for (size_t left = share(0.395); left > 200 * kMiB; left -= sizes.back())
    sizes.push_back((11 + random() % 190) * kMiB);
  uint64_t fences = fake_cuda_calls("cuMemFree_v2");
  for (int lap = 0; lap < 10; lap++) {
    std::vector<void *> blocks(sizes.size());
    std::transform(sizes.begin(), sizes.end(), blocks.rbegin(),
                   [](size_t size) { return alloc(size); });
    for (void *ptr : blocks) release(ptr);
  }
  EXPECT_LE(fake_cuda_calls("cuMemFree_v2") - fences, 20U);
  EXPECT_EQ(stats().retries, 0U);
}

TEST_F(Headroom, AStepThatFillsTheCardLeavesNoSurvivorInItsLargestChunk) {
  for (int lap = 0; lap < 4; lap++) {
    void *activations = alloc(share(0.01));
    void *logits = alloc(share(0.025));
    void *gradient = alloc(share(0.025));
    void *rest = nullptr;
    ASSERT_EQ(unipool_alloc(&rest, share(0.235), 0, nullptr), UNIPOOL_OK) << "in lap " << lap;
    if (!lap) {
      leave(share(0.005));
      // This has the headroom measured, as the monitor soon would.
      MUST(wrap_set_option("cache", "auto"));
    }
    for (void *ptr : {activations, rest, logits, gradient}) release(ptr);
  }
}

TEST_F(Headroom, AJobThatHasRoomAgainSettles) {
  cycle(1, stats().device_free, nullptr);
  uint64_t allocations = 0;
  for (int lap = 0; lap < 400; lap++) {
    allocations = fake_cuda_calls("cuMemAllocFromPoolAsync");
    cycle(1, share(0.02), nullptr);
    cycle(3, share(0.005), nullptr);
  }
  EXPECT_EQ(fake_cuda_calls("cuMemAllocFromPoolAsync"), allocations);
}

TEST_F(Headroom, AChunkThatFitsIsSplitRatherThanABusyDeviceWaitedFor) {
  void *large = leave_a_chunk_and_holes();
  Gate busy(nullptr);
  EXPECT_EQ(alloc(200 * kMiB), large);
  EXPECT_TRUE(busy.holds());
}

TEST_F(Headroom, OnAnIdleDeviceThatChunkIsCutAnewBehindOneFence) {
  leave_a_chunk_and_holes();
  uint64_t fences = fake_cuda_calls("cuMemFree_v2");
  alloc(200 * kMiB);
  EXPECT_LT(stats().cached, 32 * kMiB);
  EXPECT_EQ(fake_cuda_calls("cuMemFree_v2"), fences + 1);
}

TEST_F(Headroom, AChunkIsNotSplitAfterATightStep) {
  have_a_tight_step();
  EXPECT_FALSE(splits_an_empty_chunk());
}

TEST_F(Headroom, ALowThresholdAloneLeavesChunksToBeSplit) {
  MUST(wrap_set_option("release_threshold", "10%"));
  release(alloc(share(0.05)));
  ASSERT_EQ(stats().cached, 0U);
  EXPECT_TRUE(splits_an_empty_chunk());
}

TEST_F(Headroom, ATrimOfAnEmptyPoolForgetsATightStep) {
  have_a_tight_step();
  release(weights);
  MUST(wrap_trim(0));
  alloc(share(0.2));
  EXPECT_TRUE(splits_an_empty_chunk());
}

TEST_F(Headroom, ACacheThatIsSetKeepsItAll) {
  MUST(wrap_set_option("cache", "100%"));
  for (void *ptr : fill_with(256 * kMiB)) release(ptr);
  EXPECT_FALSE(driver_finds(share(0.03)));
}

TEST_F(Headroom, AFewBinnedBlocksDoNotHideChunksFromABound) {
  MUST(wrap_set_option("cache", "3%"));
  std::vector<void *> blocks(8000);
  for (void *&ptr : blocks) ptr = alloc(512 * kKiB);
  std::shuffle(blocks.begin(), blocks.end(), std::mt19937(1));
  for (void *ptr : blocks) release(ptr);
  EXPECT_TRUE(eventually([] { return stats().cached <= share(0.03); }));
}

TEST_F(Headroom, APoolIsFinishedThoughMostOfItIsGaps) {
  release(weights);
  MUST(wrap_trim(0));
  std::vector<void *> blocks(share(0.5) / (4 * kMiB));
  for (void *&ptr : blocks) ptr = alloc(4 * kMiB);
  void *large = alloc(share(0.24));
  for (size_t index = 0; index < blocks.size(); index++) {
    if (index % 8) release(blocks[index]);
  }
  release(large);
  EXPECT_TRUE(driver_finds(share(0.4)));
}

TEST_F(Headroom, AFreeCanFinishAPoolAndEmptyNoChunk) {
  release(weights);
  void *most = alloc(share(0.15));
  alloc(share(0.045));
  release(alloc(share(0.6)));
  release(most);
  EXPECT_TRUE(driver_finds(share(0.5)));
}

TEST(ManagedHeadroom, APoolLargerThanTheCardKeepsItsCache) {
  setenv("UNIPOOL_POOL", "managed", 1);
  set_variable("FAKE_CUDA_VERSION", 12080);
  use_device();
  alloc(share(0.9));
  cycle(4, share(0.1), nullptr);
  EXPECT_GE(stats().cached, 4 * share(0.1));
}

}  // namespace
