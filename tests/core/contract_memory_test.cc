// Sharing, recovery and policy. Runs on the fake driver and on a real GPU.
#include <sys/wait.h>
#include <unistd.h>

#include <random>
#include <vector>

#include "tests/core/support.h"

namespace {

using namespace support;
using Memory = OnDevice;

std::vector<void *> fill_the_device(size_t size, CUstream stream) {
  std::vector<void *> blocks;
  for (wrapped_alloc next; !(next = wrap_alloc(size, 0, stream)).status;)
    blocks.push_back(next.ptr);
  return blocks;
}

TEST_F(Memory, APlainAsyncAllocationIsInThePoolAndItsTotals) {
  if (on_mapped_pages()) GTEST_SKIP() << "our blocks are in no pool";
  void *ours = alloc(kMiB, a);
  CUdeviceptr theirs = 0;
  MUST(cuMemAllocAsync(&theirs, 64 * kMiB, b));
  unipool_pool shared = nullptr;
  unipool_pool found = nullptr;
  MUST(unipool_get_pool(&shared, 0));
  for (void *ptr : {ours, reinterpret_cast<void *>(theirs)}) {
    MUST(unipool_adapter_pool_of(&found, ptr));
    EXPECT_EQ(found, shared);
  }
  EXPECT_EQ(stats().used, 65 * kMiB + stats().cached);
  EXPECT_EQ(stats().outside, 64 * kMiB);
}

TEST_F(Memory, FreedMemoryStaysInThePoolAcrossASynchronization) {
  release(alloc(share(0.5), a), a);
  MUST(cuCtxSynchronize());
  EXPECT_GE(stats().reserved, share(0.5));
  expect_nothing_held();
}

TEST_F(Memory, AThreadWithNoContextCanAllocateAndFree) {
  void *ptr = alloc(share(0.05), a);
  on_other_thread([&] {
    release(ptr, a);
    release(alloc(kKiB));
    release(alloc(kKiB, CU_STREAM_PER_THREAD), CU_STREAM_PER_THREAD);
    CUcontext current = context;
    MUST(cuCtxGetCurrent(&current));
    EXPECT_EQ(current, nullptr);
  });
  expect_nothing_held();
}

TEST_F(Memory, AFailureLeavesNothingReservedAndSaysWhoHoldsWhat) {
  unipool_owner owner = 0;
  void *held = nullptr;
  MUST(unipool_get_owner(&owner, "solver"));
  MUST(unipool_alloc_as(&held, 256 * kMiB, 0, a, owner));
  for (size_t size : {stats().device_total - 128 * kMiB, share(2), SIZE_MAX}) {
    wrapped_alloc failed = wrap_alloc(size, 0, a);
    EXPECT_EQ(failed.status, UNIPOOL_OUT_OF_MEMORY);
    EXPECT_EQ(failed.ptr, nullptr);
    EXPECT_MENTIONS(unipool_last_error(), "CUDA out of memory. Tried to allocate");
    EXPECT_MENTIONS(unipool_last_error(), "solver 256.00 MiB");
    EXPECT_EQ(stats().reserved, 256 * kMiB);
  }
  EXPECT_EQ(stats().failures, 3U);
}

TEST_F(Memory, APlainAllocationFindsRoomAfterThePoolWasFull) {
  if (on_mapped_pages()) GTEST_SKIP() << "idle pages are not lent";
  for (void *ptr : fill_the_device(64 * kMiB, a)) release(ptr, a);
  CUdeviceptr plain = 0;
  EXPECT_TRUE(eventually([&] { return plain || !cuMemAlloc_v2(&plain, share(0.25)); }));
}

TEST_F(Memory, ATrimReleasesWhatAnUnroutedLibraryHasFreed) {
  CUdeviceptr theirs = 0;
  release(alloc(kKiB, a), a);
  MUST(cuMemAllocAsync(&theirs, 256 * kMiB, b));
  MUST(cuMemsetD32Async(theirs, 1, 1, b));
  MUST(cuMemFreeAsync(theirs, b));
  expect_nothing_held();
}

TEST_F(Memory, ChurnDoesNotCreepAndLeavesRoomForAHugeRequest) {
  std::mt19937 random(3);
  std::vector<void *> live(share(0.2) / (84 * kMiB));
  uint64_t early = 0;
  const uint64_t steps = variable_or("CHURN_STEPS", 40000);
  for (uint64_t step = 0; step < steps; step++) {
    void *&slot = live[random() % live.size()];
    release(slot, a);
    slot = alloc(kMiB + random() % (83 * kMiB), a);
    if (step == steps / 4) early = stats().reserved_peak;
  }
  EXPECT_LE(stats().reserved_peak, early + early / 5);
  for (void *ptr : live) release(ptr, a);
  release(alloc(share(0.8), b), b);
  expect_nothing_held();
}

TEST_F(Memory, TheCacheOfADeadStreamIsRecovered) {
  std::vector<void *> blocks = fill_the_device(8 * kMiB, a);
  for (void *ptr : blocks) release(ptr, a);
  MUST(cuStreamDestroy_v2(a));
  EXPECT_EQ(wrap_alloc((blocks.size() - 4) * 8 * kMiB, 0, b).status, UNIPOOL_OK);
}

class RunningAhead : public OnDevice, public testing::WithParamInterface<const char *> {};
INSTANTIATE_TEST_SUITE_P(Limits, RunningAhead, testing::Values("off", "50%"));

TEST_P(RunningAhead, WaitsForASlowSideStream) {
  MUST(wrap_set_option("limit", GetParam()));
  Gate slow(b, 300ms);
  for (unsigned step = 0; step < 20; step++) {
    void *ptr = alloc(share(0.2), a);
    put(ptr, step, a);
    order_after(b, a);
    put(ptr, 0, b);
    MUST(wrap_record_stream(ptr, b));
    release(ptr, a);
  }
  EXPECT_EQ(stats().failures, 0U);
  expect_nothing_held();
}

TEST_F(Memory, TheWaitIsBoundedAndOthersGoOnMeanwhile) {
  MUST(wrap_set_option("wait", "1s"));
  void *held = alloc(share(0.6), a);
  release(alloc(kKiB, a), a);
  CUstream third = new_stream();
  Gate stuck(b);
  auto starved =
      std::async(std::launch::async, [&] { return wrap_alloc(share(0.6), 0, a).status; });
  ASSERT_TRUE(eventually([] { return stats().retries == 1; }));
  release(alloc(kKiB, third), third);
  EXPECT_EQ(stats().failures, 0U);
  EXPECT_EQ(starved.get(), UNIPOOL_OUT_OF_MEMORY);
  EXPECT_TRUE(stuck.holds());
  stuck.open();
  release(held, a);
  expect_nothing_held();
}

TEST_F(Memory, IdleReleaseReturnsEverythingDuringAnotherCapture) {
  MUST(wrap_set_option("idle_release", "200ms"));
  CUstream blocking = new_stream(0);
  release(alloc(kKiB));
  release(alloc(kKiB, a), a);
  release(alloc(share(0.7), a), a);
  MUST(cuStreamDestroy_v2(a));
  begin_capture(blocking);
  EXPECT_TRUE(eventually([] { return stats().reserved == 0; }));
  MUST(cuGraphExecDestroy(end_capture(blocking)));
}

TEST_F(Memory, SpillServesAnOversizedRequestAndThenStops) {
  MUST(wrap_set_option("limit", "256MiB"));
  MUST(wrap_set_option("spill", "128MiB"));
  void *fits = alloc(200 * kMiB, a);
  void *spilled = alloc(100 * kMiB, a);
  put(spilled, 4, a);
  copy(fits, spilled, a);
  EXPECT_EQ(get(fits, a), 4U);
  EXPECT_EQ(stats().spilled, 100 * kMiB);
  EXPECT_EQ(wrap_alloc(100 * kMiB, 0, a).status, UNIPOOL_OUT_OF_MEMORY);
  release(spilled, a);
  release(fits, a);
  release(alloc(100 * kMiB, a), a);
  EXPECT_EQ(stats().spilled, 0U);
  EXPECT_EQ(stats().spills, 1U);
  expect_nothing_held();
}

TEST_F(Memory, TheLimitCountsUnroutedLibrariesAndReclaimsTheCache) {
  MUST(wrap_set_option("limit", "512MiB"));
  CUdeviceptr theirs = 0;
  release(alloc(8 * kMiB, a), a);
  MUST(cuMemAllocAsync(&theirs, 256 * kMiB, b));
  alloc(256 * kMiB, b);
  EXPECT_EQ(wrap_alloc(1, 0, b).status, UNIPOOL_OUT_OF_MEMORY);
  EXPECT_MENTIONS(unipool_last_error(), "other 256.00 MiB");
  EXPECT_MENTIONS(unipool_last_error(), "UNIPOOL_LIMIT is 512.00 MiB");
}

TEST_F(Memory, ReserveIsTakenUpFrontAndKept) {
  MUST(wrap_set_option("reserve", "256MiB"));
  MUST(wrap_set_option("release_threshold", "0"));
  EXPECT_EQ(stats().reserved, 256 * kMiB);
  MUST(cuCtxSynchronize());
  EXPECT_EQ(stats().reserved, 256 * kMiB);
  EXPECT_EQ(stats().used, 0U);
  EXPECT_EQ(wrap_set_option("reserve", "1000GiB"), UNIPOOL_OUT_OF_MEMORY);
  EXPECT_MENTIONS(unipool_last_error(), "UNIPOOL_RESERVE");
  EXPECT_EQ(stats().release_threshold, 256 * kMiB);
}

TEST_F(Memory, APrivatePoolIsCurrentAndTheDriverEnforcesItsCap) {
  MUST(wrap_set_option("pool", "private"));
  MUST(wrap_set_option("limit", "256MiB"));
  unipool_pool ours = nullptr;
  CUmemoryPool current = nullptr;
  CUmemoryPool standard = nullptr;
  testing::internal::CaptureStderr();
  MUST(unipool_get_pool(&ours, 0));
  EXPECT_MENTIONS(testing::internal::GetCapturedStderr(), "directly stay outside");
  MUST(cuDeviceGetMemPool(&current, 0));
  MUST(cuDeviceGetDefaultMemPool(&standard, 0));
  EXPECT_EQ(ours, current);
  EXPECT_NE(ours, standard);
  alloc(200 * kMiB, a);
  CUdeviceptr theirs = 0;
  EXPECT_EQ(cuMemAllocAsync(&theirs, 100 * kMiB, a), CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_EQ(wrap_set_option("pool", "default"), UNIPOOL_INVALID_ARGUMENT);
}

TEST_F(Memory, AnExportablePoolGivesAFileDescriptor) {
  MUST(wrap_set_option("pool", "exportable"));
  unipool_pool pool = nullptr;
  int descriptor = -1;
  release(alloc(kMiB, a), a);
  MUST(unipool_get_pool(&pool, 0));
  MUST(cuMemPoolExportToShareableHandle(&descriptor, pool, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                        0));
  EXPECT_EQ(close(descriptor), 0);
}

TEST_F(Memory, PoisonOverwritesAFreedBlock) {
  MUST(wrap_set_option("poison", "on"));
  void *ptr = alloc(kKiB, a);
  put(ptr, 1, a);
  release(ptr, a);
  EXPECT_EQ(get(alloc(kKiB, a), a), 0xFFFFFFFFU);
}

TEST_F(Memory, TheLibraryWorksAfterADeviceReset) {
  release(alloc_as(UNIPOOL_STREAM_PERMANENT, kKiB, a), a);
  void *survivor = alloc(share(0.05), a);
  MUST(cuDevicePrimaryCtxReset_v2(0));
  release(survivor);
  void *ptr = alloc(kMiB);
  put(ptr, 3, nullptr);
  EXPECT_EQ(get(ptr, nullptr), 3U);
  release(ptr);
  expect_nothing_held();
}

TEST_F(Memory, ARecordedStreamIsWaitedForAfterADeviceReset) {
  release(alloc(kMiB), b);
  ASSERT_TRUE(eventually([] { return !stats().pending; }));
  MUST(cuDevicePrimaryCtxReset_v2(0));
  use_device(0);
  CUstream reader = new_stream();
  void *ptr = alloc(kMiB);
  Gate gate(reader);
  release(ptr, reader);
  EXPECT_NE(alloc(kMiB), ptr);
  gate.open();
  MUST(cuStreamSynchronize(reader));
  EXPECT_EQ(stats().pending, 0U);
}

TEST_F(Memory, AForkedChildMakesNoDriverCall) {
  MUST(wrap_set_option("idle_release", "1s"));
  void *ptr = alloc(kKiB, a);
  release(alloc(kKiB));
  pid_t child = fork();
  if (!child) {
    _exit(wrap_free(ptr, a) || wrap_trim(UNIPOOL_ALL_DEVICES) ||
          wrap_alloc(kKiB, 0, nullptr).status != UNIPOOL_UNAVAILABLE);
  }
  int status = 1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  release(ptr, a);
}

}  // namespace
