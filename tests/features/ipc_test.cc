// The sender's side of IPC: which segments can be exported, and what becomes of them.
#include "tests/core/support.h"

namespace {

using namespace support;

class Exports : public OnDevice {
 protected:
  Exports() { unipool_adapter_expect_exports(); }

  void *sent(void *ptr) {
    MUST(unipool_adapter_export(ptr, &exported, &descriptor));
    return ptr;
  }

  unipool_export exported = {};
  int descriptor = -1;
};

TEST(LargeExports, RefuseASegmentThatWouldCrashTheReceiver) {
  set_variable("FAKE_CUDA_MIB", 16 << 10);
  unipool_adapter_expect_exports();
  unipool_export exported;
  int descriptor;
  void *too_large = alloc(5121 * kMiB);
  MUST(unipool_adapter_export(alloc(5120 * kMiB), &exported, &descriptor));
  EXPECT_EQ(unipool_adapter_export(too_large, &exported, &descriptor), UNIPOOL_UNSUPPORTED);
  EXPECT_MENTIONS(unipool_last_error(), "over 5.00 GiB; set UNIPOOL_POOL=mapped");
  MUST(unipool_adapter_export(alloc(5121 * kMiB), &exported, &descriptor));
  EXPECT_EQ(exported.pages, 321U);
}

TEST_F(Exports, AreKeptForReuse) {
  void *ptr = alloc(128 * kMiB, a);
  MUST(unipool_adapter_export(ptr, &exported, &descriptor));
  release(ptr, a);
  MUST(wrap_trim(0));
  EXPECT_EQ(stats().cached, 128 * kMiB);
  EXPECT_EQ(alloc(128 * kMiB, a), ptr);
}

TEST_F(Exports, StopGrowingAfterTheFirst) {
  for (size_t size = 128; size < 200; size += 8) {
    release(sent(alloc(size * kMiB, a)), a);
    MUST(wrap_trim(0));
    EXPECT_EQ(stats().reserved, 128 * kMiB);
  }
  EXPECT_STREQ(stats().source, "mapped");
  EXPECT_MENTIONS(stats().source_reason, "has sent");
}

TEST_F(Exports, LeaveAPoolThatTheProgramChose) {
  MUST(wrap_set_option("pool", "exportable"));
  sent(alloc(kKiB, a));
  EXPECT_STREQ(stats().source, "pool");
}

TEST_F(Exports, ChangeToPagesWhileThePoolHasMemoryConfined) {
  void *word = alloc(kKiB, a);
  void *read = alloc(256 * kMiB, a);
  put(read, 7, a);
  order_after(b, a);
  Gate reader(b);
  copy(word, read, b);  // undeclared
  release(read, a);
  void *kept = alloc(40 * kMiB, a);  // a miss, which confines the freed memory
  sent(word);
  CUstream third = new_stream();
  void *other = alloc(200 * kMiB, third);
  put(other, 9, third);
  cycle(3, 50 * kMiB, a);
  EXPECT_TRUE(reader.holds());
  reader.open();
  EXPECT_EQ(get(word, b), 7U);
  release(kept, a);
  release(other, third);
  MUST(wrap_trim(0));
  EXPECT_LE(stats().reserved, 64 * kMiB);
}

TEST_F(Exports, LetPagesTakeThePlaceOfThePoolsIdleMemory) {
  cycle(4, share(0.2), a);
  sent(alloc(kKiB, a));
  MUST(cuCtxSynchronize());
  cycle(5, share(0.15), a);
  EXPECT_LE(stats().reserved, share(0.85));
}

TEST_F(Exports, AreJoinedByThePoolWhenNothingElseHasRoom) {
  std::vector<void *> model(12);
  for (void *&ptr : model) ptr = alloc(share(0.05), a);
  for (void *ptr : model) release(sent(ptr), a);
  void *on_pages = alloc(share(0.1), a);
  EXPECT_EQ(wrap_alloc(share(0.95), 0, a).status, UNIPOOL_OUT_OF_MEMORY);
  EXPECT_STREQ(stats().source, "mapped") << "a request that cannot fit changes nothing";
  void *joined = alloc(share(0.8), a);
  sent(on_pages);
  EXPECT_STREQ(stats().source, "pool");
  release(on_pages, a);
  release(joined, a);
  expect_nothing_held();
}

TEST_F(Exports, AreJoinedByThePoolWhenTheLimitLeavesNoOtherRoom) {
  MUST(wrap_set_option("limit", "512MiB"));
  std::vector<void *> model(6);
  for (void *&ptr : model) ptr = alloc(64 * kMiB, a);
  for (void *ptr : model) release(sent(ptr), a);
  EXPECT_EQ(wrap_alloc(256 * kMiB, 0, a).status, UNIPOOL_OK) << unipool_last_error();
  EXPECT_LE(stats().reserved, 512 * kMiB);
}

TEST_F(Exports, NameOnlyThePagesOfTheBlock) {
  MUST(wrap_set_option("pool", "mapped"));
  alloc(12 * kMiB, a);
  auto *ptr = static_cast<char *>(alloc(24 * kMiB, a));
  sent(ptr + 23 * kMiB);
  EXPECT_EQ(exported.segment + 12 * kMiB, address(ptr));
  EXPECT_EQ(exported.pages, 3U);
}

TEST_F(Exports, DoNotPileUpWithoutACache) {
  MUST(wrap_set_option("cache", "off"));
  for (int round = 0; round < 3; round++) {
    void *ptr = alloc(kMiB, a);
    MUST(unipool_adapter_export(ptr, &exported, &descriptor));
    release(ptr, a);
  }
  expect_nothing_held();
  EXPECT_STREQ(stats().source, "pool") << "only the pool can reuse what was sent";
}

}  // namespace
