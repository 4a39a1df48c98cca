// The sender's side of IPC: which segments can be exported, and what becomes of them.
#include "tests/core/support.h"

namespace {

using namespace support;

class Exports : public OnDevice {
 protected:
  Exports() { unipool_adapter_expect_exports(); }

  unipool_export exported = {};
  int descriptor = -1;
};

TEST(LargeExports, RefuseASegmentThatWouldCrashTheReceiver) {
  set_variable("FAKE_CUDA_MIB", 16 << 10);
  unipool_adapter_expect_exports();
  unipool_export exported;
  int descriptor;
  MUST(unipool_adapter_export(alloc(5120 * kMiB), &exported, &descriptor));
  EXPECT_FALSE(unipool_adapter_has_unexportable());
  EXPECT_EQ(unipool_adapter_export(alloc(5121 * kMiB), &exported, &descriptor),
            UNIPOOL_UNSUPPORTED);
  EXPECT_MENTIONS(unipool_last_error(), "over 5.00 GiB");
  EXPECT_TRUE(unipool_adapter_has_unexportable());
}

TEST_F(Exports, AreKeptForReuse) {
  void *ptr = alloc(128 * kMiB, a);
  MUST(unipool_adapter_export(ptr, &exported, &descriptor));
  release(ptr, a);
  MUST(wrap_trim(0));
  EXPECT_EQ(stats().cached, 128 * kMiB);
  EXPECT_EQ(alloc(128 * kMiB, a), ptr);
}

TEST_F(Exports, DoNotPileUpWithoutACache) {
  MUST(wrap_set_option("cache", "off"));
  for (int round = 0; round < 3; round++) {
    void *ptr = alloc(kMiB, a);
    MUST(unipool_adapter_export(ptr, &exported, &descriptor));
    release(ptr, a);
  }
  expect_nothing_held();
}

}  // namespace
