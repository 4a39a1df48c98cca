// Which of the driver's pools `auto` takes, and what the default pool's own users then see.
#include "tests/core/support.h"
#include "tests/fake_driver/control.h"

namespace {

using namespace support;

class AutomaticPool : public OnDevice {
 protected:
  AutomaticPool() {
    unipool_adapter_expect_exports();
    MUST(cuDeviceGetDefaultMemPool(&standard, 0));
  }

  static unipool_pool ours() {
    unipool_pool pool = nullptr;
    MUST(unipool_get_pool(&pool, 0));
    return pool;
  }

  static CUmemoryPool current() {
    CUmemoryPool pool = nullptr;
    MUST(cuDeviceGetMemPool(&pool, 0));
    return pool;
  }

  CUmemoryPool standard = nullptr;
  CUdeviceptr theirs = 0;
  unipool_export exported = {};
  int descriptor = -1;
};

TEST_F(AutomaticPool, IsExportableAndSilent) {
  testing::internal::CaptureStderr();
  auto *ptr = static_cast<char *>(alloc(kKiB, a));
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
  EXPECT_NE(ours(), standard);
  EXPECT_EQ(current(), standard) << "a graph cannot allocate from an exportable pool";
  EXPECT_FALSE(unipool_adapter_has_unexportable());
  MUST(unipool_adapter_export(ptr + 100, &exported, &descriptor));
  EXPECT_EQ(exported.segment, address(ptr));
}

TEST_F(AutomaticPool, FollowsALimitThatIsRaisedLater) {
  MUST(wrap_set_option("limit", "64MiB"));
  alloc(kKiB, a);
  MUST(wrap_set_option("limit", "512MiB"));
  EXPECT_EQ(wrap_alloc(256 * kMiB, 0, a).status, UNIPOOL_OK);
}

TEST_F(AutomaticPool, IsTheDefaultOneWhereNoneCanBeExported) {
  set_variable("FAKE_CUDA_EXPORTS", 0);
  EXPECT_EQ(unipool_adapter_export(alloc(kKiB, a), &exported, &descriptor), UNIPOOL_UNSUPPORTED);
  EXPECT_EQ(ours(), standard);
  EXPECT_TRUE(unipool_adapter_has_unexportable());
}

TEST_F(AutomaticPool, IsTheDefaultOneForANamedUnroutedLibrary) {
  unipool_adapter_name_unrouted("solver");
  EXPECT_EQ(ours(), standard);
}

TEST_F(AutomaticPool, IsTheDefaultOneIfThatIsInUse) {
  MUST(cuMemAllocAsync(&theirs, kMiB, a));
  EXPECT_EQ(ours(), standard);
}

TEST_F(AutomaticPool, LeavesTheProgramsOwnPoolCurrent) {
  CUmemPoolProps props = {CU_MEM_ALLOCATION_TYPE_PINNED, {}, {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  CUmemoryPool own = nullptr;
  MUST(cuMemPoolCreate(&own, &props));
  MUST(cuDeviceSetMemPool(0, own));
  EXPECT_NE(ours(), own);
  EXPECT_EQ(current(), own);
}

TEST_F(AutomaticPool, CountsLimitsAndTrimsALaterUserOfTheDefaultOne) {
  MUST(wrap_set_option("limit", "512MiB"));
  release(alloc(kKiB, a), a);
  MUST(cuMemAllocFromPoolAsync(&theirs, 384 * kMiB, standard, b));
  EXPECT_EQ(stats().outside, 384 * kMiB);
  EXPECT_EQ(wrap_alloc(256 * kMiB, 0, a).status, UNIPOOL_OUT_OF_MEMORY);
  MUST(cuMemFreeAsync(theirs, b));
  MUST(cuStreamSynchronize(b));
  EXPECT_GE(stats().reserved, 384 * kMiB) << "it keeps memory, as ours does";
  release(alloc(256 * kMiB, a), a);
  EXPECT_LE(stats().reserved_peak, 512 * kMiB);
  expect_nothing_held();
}

TEST_F(AutomaticPool, TakesBackWhatAUserOfTheDefaultOneHasFreedAndNeverWaitedFor) {
  MUST(wrap_set_option("limit", "512MiB"));
  release(alloc(kKiB, a), a);
  for (bool trims : {true, false}) {
    MUST(cuMemAllocAsync(&theirs, 384 * kMiB, b));
    Gate gate(b, 100ms);
    MUST(cuMemFreeAsync(theirs, b));
    if (trims) expect_nothing_held();
    if (!trims) alloc(400 * kMiB, a);
    EXPECT_LE(stats().reserved, 512 * kMiB);
  }
}

class InARank : public AutomaticPool, public testing::WithParamInterface<const char *> {};
INSTANTIATE_TEST_SUITE_P(Launchers, InARank,
                         testing::Values("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE",
                                         "SLURM_NTASKS", "RAY_RAYLET_PID"));

TEST_P(InARank, ItTakesMappedPagesAndGivesTheDefaultPoolsHandle) {
  setenv(GetParam(), "2", 1);
  EXPECT_STREQ(stats().source, "mapped");
  EXPECT_STRNE(stats().source_reason, "it is the default");
  EXPECT_EQ(ours(), standard);
}

TEST_F(AutomaticPool, StaysThePoolInAJobOfOneRank) {
  setenv("WORLD_SIZE", "1", 1);
  EXPECT_STREQ(stats().source, "pool");
}

TEST_F(AutomaticPool, GivesWayToPlainMemoryInARankThatCannotMap) {
  setenv("WORLD_SIZE", "2", 1);
  set_variable("FAKE_CUDA_MAPS", 0);
  EXPECT_STREQ(stats().source, "plain");
}

TEST_F(AutomaticPool, CanBeSetAsideForPlainMemory) {
  MUST(wrap_set_option("pool", "plain"));
  testing::internal::CaptureStderr();
  alloc(kKiB, a);
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
  EXPECT_STREQ(stats().source, "plain");
  EXPECT_EQ(fake_cuda_calls("cuMemAllocFromPoolAsync"), 0U);
}

TEST_F(AutomaticPool, CannotChangeOnceInUse) {
  alloc(kKiB, a);
  EXPECT_EQ(wrap_set_option("pool", "auto"), UNIPOOL_OK);
  EXPECT_EQ(wrap_set_option("pool", "default"), UNIPOOL_INVALID_ARGUMENT);
}

}  // namespace
