// Each step between a refusal and a failure is needed.
#include "tests/core/support.h"
#include "tests/fake_driver/control.h"

namespace {

using namespace support;
using Recovery = OnDevice;

TEST_F(Recovery, TwoThreadsCannotBothPassTheLimit) {
  MUST(wrap_set_option("limit", "500M"));
  // Two requests together pass the limit by too little to show in what is reserved.
  CUdeviceptr theirs = 0;
  MUST(cuMemAllocAsync(&theirs, 60 * kMiB, b));
  static std::future<wrapped_alloc> rival;
  int races = 0;
  for (int nth = 1;; nth++) {
    fake_cuda_interrupt(nth, [] {
      rival = std::async(std::launch::async, [] { return wrap_alloc(230 * kMiB, 0, nullptr); });
      rival.wait_for(20ms);
    });
    wrapped_alloc own = wrap_alloc(230 * kMiB, 0, a);
    fake_cuda_interrupt(0, nullptr);
    if (!rival.valid()) break;
    wrapped_alloc other = rival.get();
    ASSERT_NE(own.status, other.status) << "when the rival comes before call " << nth;
    release(own.ptr, a);
    release(other.ptr);
    MUST(wrap_trim(0));
    races++;
  }
  EXPECT_GT(races, 5);
}

TEST_F(Recovery, AnUnroutedLibrarysFreeInFlightDoesNotTakeTheDevicePastTheLimit) {
  MUST(wrap_set_option("limit", "512M"));
  EXPECT_EQ(stats().limit, 512 * kMiB);
  CUdeviceptr theirs = 0;
  MUST(cuMemAllocAsync(&theirs, 300 * kMiB, b));
  Gate slow(b, 100ms);
  MUST(cuMemFreeAsync(theirs, b));
  alloc(500 * kMiB, a);
  MUST(cuCtxSynchronize());
  EXPECT_EQ(stats().retries, 1U);
  EXPECT_LE(stats().reserved, 512 * kMiB);
}

TEST_F(Recovery, GapsInOurSegmentsDoNotCountAgainstTheLimit) {
  MUST(wrap_set_option("limit", "1G"));
  alloc(4 * kKiB, a);
  EXPECT_EQ(wrap_alloc(1024 * kMiB - 4 * kKiB, 0, a).status, UNIPOOL_OK);
  EXPECT_LE(stats().reserved, 1024 * kMiB + 32 * kMiB);
}

TEST_F(Recovery, AnAdapterIsAskedForWhatItHoldsOutsideThePool) {
  static CUdeviceptr plain = 0;
  MUST(cuMemAlloc_v2(&plain, share(0.6)));
  unipool_adapter_on_shortage([] { MUST(cuMemFree_v2(plain)); });
  EXPECT_EQ(wrap_alloc(share(0.6), 0, a).status, UNIPOOL_OK);
}

TEST_F(Recovery, GoesRoundAgainForWhatIsFreedMeanwhile) {
  static std::vector<void *> held;
  alloc(share(0.4), b);
  held.reserve(3);
  for (int i = 0; i < 3; i++) held.push_back(alloc(share(0.15), b));
  unipool_adapter_on_shortage([] {
    drop(held.back());
    held.pop_back();
  });
  EXPECT_EQ(wrap_alloc(share(0.55), 0, a).status, UNIPOOL_OK);
  EXPECT_TRUE(held.empty());
}

TEST_F(Recovery, ASmallRequestTakesAGapInALargeSegmentRatherThanFail) {
  MUST(wrap_set_option("cache", "100%"));
  void *whole = alloc(stats().device_total, a);
  Gate busy(a, 1100ms);
  release(whole, a);
  alloc(stats().device_total - 64 * kMiB, a);
  EXPECT_EQ(wrap_alloc(kKiB, 0, b).status, UNIPOOL_OK);
}

}  // namespace
