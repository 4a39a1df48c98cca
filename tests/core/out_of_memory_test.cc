// The `available` statistic, and the program's out-of-memory callbacks.
#include "tests/core/support.h"

namespace {

using namespace support;

class OutOfMemory : public OnDevice {
 protected:
  static constexpr size_t kLimit = 256 * kMiB;
  static constexpr size_t kMost = 160 * kMiB;
  using Action = std::function<void(size_t)>;

  OutOfMemory() { MUST(wrap_set_option("limit", "256MiB")); }
  static void call(int, size_t size, void *action) { (*static_cast<Action *>(action))(size); }
};

TEST_F(OutOfMemory, WhatIsAvailableCanBeHadAndLittleMore) {
  EXPECT_EQ(stats().available, kLimit);
  alloc(50 * kMiB, a);
  release(alloc(100 * kMiB, b), b);
  release(alloc(1000, b), b);
  size_t available = stats().available;
  EXPECT_EQ(wrap_alloc(available + 32 * kMiB, 0, a).status, UNIPOOL_OUT_OF_MEMORY);
  alloc(available, a);
  EXPECT_EQ(stats().available, 0U);
}

TEST_F(OutOfMemory, FreedMemoryBetweenLiveBlocksIsAvailable) {
  std::vector<void *> blocks(5);
  for (void *&ptr : blocks) ptr = alloc(50 * kMiB, a);
  for (int index : {0, 2, 4}) release(blocks[index], a);
  EXPECT_GE(stats().available, 50 * kMiB);
  EXPECT_EQ(wrap_alloc(stats().available, 0, b).status, UNIPOOL_OK);
}

TEST_F(OutOfMemory, ACallbackThatFreesSavesTheRequestBeforeItSpills) {
  MUST(wrap_set_option("spill", "1GiB"));
  void *cache = alloc(kMost, b);
  std::vector<size_t> asked;
  Action evict = [&](size_t size) {
    asked.push_back(size);
    release(cache, b);
  };
  MUST(unipool_on_shortage(call, &evict));
  MUST(unipool_on_shortage(call, &evict));
  release(alloc(kMiB, a), a);
  alloc(kMost, a);
  EXPECT_EQ(asked, std::vector<size_t>{kMost});
  EXPECT_EQ(stats().failures + stats().spills, 0U);
}

TEST_F(OutOfMemory, ACallbackIsAskedAtAnOwnersLimitToo) {
  MUST(unipool_adapter_limit_owner(0, 0, 3 * kMiB));
  void *cache = alloc(2 * kMiB, a);
  Action evict = [&](size_t) { release(cache, a); };
  MUST(unipool_on_shortage(call, &evict));
  alloc(2 * kMiB, a);
  EXPECT_EQ(stats().allocated, 2 * kMiB);
}

TEST_F(OutOfMemory, ACallbackMayCallAnythingAndChangeTheList) {
  alloc(kMost, a);
  std::string calls;
  Action removed = [&](size_t) { calls += "removed "; };
  Action last = [&](size_t) { calls += "last "; };
  Action first = [&](size_t) {
    calls += "first ";
    EXPECT_EQ(wrap_alloc(kMost, 0, a).status, UNIPOOL_OUT_OF_MEMORY);
    release(alloc(kMiB, b), b);
    MUST(wrap_trim(0));
    int holders = 0;
    MUST(unipool_visit_holders(
        0, 1, [](const unipool_holder *, void *count) { ++*static_cast<int *>(count); }, &holders));
    EXPECT_EQ(holders, 1);
    MUST(unipool_remove_on_shortage(call, &first));
    MUST(unipool_remove_on_shortage(call, &removed));
  };
  for (Action *action : {&first, &removed, &last}) MUST(unipool_on_shortage(call, action));
  EXPECT_EQ(wrap_alloc(kMost, 0, a).status, UNIPOOL_OUT_OF_MEMORY);
  EXPECT_MENTIONS(unipool_last_error(), "Tried to allocate 160.00 MiB");
  EXPECT_EQ(calls, "first last ");
}

TEST(Available, LeavesOutTheGranulesThatLiveSegmentsLieIn) {
  use_device();
  std::vector<void *> blocks(90);
  for (void *&ptr : blocks) ptr = alloc(20 * kMiB);
  for (size_t index = 0; index < blocks.size(); index += 2) release(blocks[index]);
  MUST(wrap_trim(0));
  size_t available = stats().available;
  EXPECT_EQ(wrap_alloc(available + 96 * kMiB, 0, nullptr).status, UNIPOOL_OUT_OF_MEMORY);
  EXPECT_EQ(wrap_alloc(available, 0, nullptr).status, UNIPOOL_OK);
}

}  // namespace
