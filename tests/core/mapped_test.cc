// What only the fake driver can show of `pool=mapped`: its calls, its peers and other platforms.
#include <random>

#include "tests/core/support.h"
#include "tests/fake_driver/control.h"

namespace {

using namespace support;

class MappedOnFake : public testing::Test {
 protected:
  MappedOnFake() { setenv("UNIPOOL_POOL", "mapped", 1); }

  static void *written(size_t size, CUstream stream) {
    void *ptr = alloc_as(UNIPOOL_STREAM_PERMANENT, size, stream);
    MUST(fake_cuda_kernel(address(ptr), 0, size, stream));
    return ptr;
  }

  static uint64_t mappings() { return fake_cuda_calls("cuMemMap") - fake_cuda_calls("cuMemUnmap"); }
};

TEST_F(MappedOnFake, ALoopOfFixedShapesSettlesEvenUnderALimitAndAfterTrims) {
  set_variable("FAKE_CUDA_MIB", 8192);
  MUST(wrap_set_option("limit", "90%"));
  use_device();
  for (int survivors = 0; survivors < 5; survivors++) {
    drop(alloc(6000 * kMiB));
    alloc(16 * kMiB);
    MUST(wrap_trim(0));
  }
  CUstream stream = new_stream();
  auto lap = [&] {
    std::mt19937 random(1);
    std::vector<void *> live(12);
    for (int step = 0; step < 200; step++) {
      void *&slot = live[random() % live.size()];
      if (slot) drop(slot, stream);
      slot = written(2 * kMiB + random() % (150 * kMiB), stream);
    }
    for (void *ptr : live) drop(ptr, stream);
  };
  for (int warming = 0; warming < 4; warming++) lap();
  const uint64_t maps = fake_cuda_calls("cuMemMap");
  const uint64_t misses = stats().misses;
  EXPECT_GT(maps, fake_cuda_calls("cuMemCreate")) << "no page was moved";
  for (int settled = 0; settled < 4; settled++) lap();
  EXPECT_EQ(fake_cuda_calls("cuMemMap"), maps);
  // The background thread may hold a lock that sends a request down the slow path.
  EXPECT_LE(stats().misses, misses + 40);
}

TEST_F(MappedOnFake, ABlockOfWholePagesMapsNoOther) {
  use_device();
  alloc(20 * kMiB);
  alloc(32 * kMiB);
  EXPECT_EQ(mappings(), 4U);
  alloc(28 * kMiB);
  EXPECT_EQ(stats().reserved, 80 * kMiB) << "the first block's last page stayed partly idle";
}

TEST_F(MappedOnFake, OldViewsAreUnmappedOnlyBehindAMarker) {
  use_device();
  CUstream stream = new_stream();
  written(kKiB, stream);
  size_t size = 0;
  auto outgrow_every_view = [&] { drop(written(size += 16 * kMiB, stream), stream); };
  Gate busy(stream);
  for (int count = 0; count < 60; count++) outgrow_every_view();
  EXPECT_EQ(fake_cuda_calls("cuMemUnmap"), 0U);
  EXPECT_EQ(fake_cuda_waits(), 0U);
  busy.open();
  MUST(cuStreamSynchronize(stream));
  EXPECT_TRUE(eventually([] { return mappings() <= 16 * stats().reserved / (16 * kMiB); }));
  EXPECT_EQ(fake_cuda_calls("cuMemRelease"), 0U);
}

TEST_F(MappedOnFake, ABusyStreamsLongIdlePagesAreReleased) {
  MUST(wrap_set_option("idle_release", "100ms"));
  use_device();
  CUstream stream = new_stream();
  drop(written(512 * kMiB, stream), stream);
  size_t size = 4 * kMiB;
  EXPECT_TRUE(eventually([&] {
    drop(written(size += 512, stream), stream);
    return stats().reserved <= 64 * kMiB;
  }));
}

TEST_F(MappedOnFake, TheLimitBoundsPagesThatSurvivorsKeep) {
  MUST(wrap_set_option("limit", "512MiB"));
  use_device();
  std::vector<void *> blocks(120);
  for (void *&ptr : blocks) ptr = alloc(4 * kMiB);
  for (size_t index = 0; index < blocks.size(); index++)
    if (index % 4) release(blocks[index]);
  wrap_alloc(350 * kMiB, 0, nullptr);
  EXPECT_LE(stats().reserved_peak, 576 * kMiB);
}

TEST_F(MappedOnFake, APeerReachesOldAndNewViews) {
  set_variable("FAKE_CUDA_DEVICES", 2);
  use_device(1);
  CUstream far = new_stream();
  use_device(0);
  void *before = alloc(40 * kMiB);
  MUST(unipool_adapter_open_to_peer(0, 1));
  for (void *ptr : {before, alloc(80 * kMiB)}) {
    put(ptr, 4, far);
    EXPECT_EQ(get(ptr, far), 4U);
  }
}

TEST_F(MappedOnFake, WorksWithoutRdmaOrPools) {
  set_variable("FAKE_CUDA_RDMA", 0);
  set_variable("FAKE_CUDA_POOLS", 0);
  use_device();
  drop(written(40 * kMiB, nullptr));
  EXPECT_GT(fake_cuda_calls("cuMemCreate"), 0U);
  expect_nothing_held();
}

TEST_F(MappedOnFake, SaysWhenTheDeviceCannotMap) {
  set_variable("FAKE_CUDA_MAPS", 0);
  EXPECT_EQ(wrap_alloc(kKiB, 0, nullptr).status, UNIPOOL_UNSUPPORTED);
  EXPECT_MENTIONS(unipool_last_error(), "UNIPOOL_POOL=mapped");
}

}  // namespace
