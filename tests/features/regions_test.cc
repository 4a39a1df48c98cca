// What only the fake driver can show of regions: several devices, and a driver that fails.
#include "tests/core/support.h"
#include "tests/fake_driver/control.h"

namespace {

using namespace support;

class RegionsOnFake : public testing::Test {
 protected:
  RegionsOnFake() {
    set_variable("FAKE_CUDA_DEVICES", 2);
    MUST(unipool_push_region("weights"));
    for (int device : {0, 1}) {
      use_device(device);
      streams[device] = new_stream();
      blocks[device] = alloc(kKiB, streams[device], device);
      put(blocks[device], 7 + device, streams[device]);
    }
    MUST(unipool_pop_region());
    MUST(wrap_trim(UNIPOOL_ALL_DEVICES));
  }

  // Each device reaches the other's block too.
  void expect_awake_and_whole() {
    for (int device : {0, 1}) {
      EXPECT_EQ(get(blocks[device], streams[device]), 7U + device);
      MUST(fake_cuda_kernel(0, address(blocks[device]), 1, streams[1 - device]));
      EXPECT_EQ(stats(device).reserved, 32 * kMiB);
      EXPECT_EQ(stats(device).asleep, 0U);
    }
  }

  CUstream streams[2] = {};
  void *blocks[2] = {};
};

TEST_F(RegionsOnFake, AWakeThatDoesNotFitOnOneDeviceTakesNothingOfTheOther) {
  MUST(unipool_sleep("weights", true, nullptr));
  void *all = alloc(stats(1).device_total, streams[1], 1);
  EXPECT_EQ(unipool_wake("weights", nullptr), UNIPOOL_OUT_OF_MEMORY);
  EXPECT_MENTIONS(unipool_last_error(), "GPU 1");
  EXPECT_EQ(stats(0).device_free, stats(0).device_total);
  release(all, streams[1]);
  MUST(unipool_wake("weights", nullptr));
  expect_awake_and_whole();
}

TEST_F(RegionsOnFake, AfterAnyFailedDriverCallAnotherWakeBringsEverythingBack) {
  MUST(unipool_sleep("weights", true, nullptr));
  MUST(unipool_wake("weights", nullptr));
  int64_t nth = 0;
  for (int64_t left = 0; !left && !HasFailure();) {
    nth += static_cast<int64_t>(variable_or("FAULT_STRIDE", 1));
    SCOPED_TRACE(nth);
    fake_cuda_fail_call(nth, CUDA_ERROR_UNKNOWN);
    unipool_sleep("weights", true, nullptr);
    unipool_wake("weights", nullptr);
    left = fake_cuda_fail_call(0, 0);
    MUST(unipool_wake("weights", nullptr));
    expect_awake_and_whole();
  }
  EXPECT_GT(nth, 40);
}

TEST_F(RegionsOnFake, ASentBlockKeepsItsRegionAwakeUntilItIsFreed) {
  unipool_export exported;
  int descriptor;
  MUST(unipool_push_region("weights"));
  void *sent = alloc(kKiB, streams[1], 1);
  MUST(unipool_adapter_export(sent, &exported, &descriptor));
  EXPECT_EQ(unipool_sleep("weights", true, nullptr), UNIPOOL_UNSUPPORTED);
  EXPECT_MENTIONS(unipool_last_error(), "sent to another process");
  expect_awake_and_whole();
  release(sent, streams[1]);
  alloc(kKiB, streams[1], 1);
  MUST(unipool_sleep("weights", true, nullptr));
  EXPECT_EQ(unipool_adapter_export(blocks[0], &exported, &descriptor), UNIPOOL_ASLEEP);
}

TEST(RegionsWithoutPages, AreRefusedWithTheReason) {
  set_variable("FAKE_CUDA_MAPS", 0);
  use_device();
  MUST(unipool_push_region("weights"));
  EXPECT_EQ(wrap_alloc(1, 0, nullptr).status, UNIPOOL_UNSUPPORTED);
  EXPECT_MENTIONS(unipool_last_error(), "cannot map pages");
}

}  // namespace
