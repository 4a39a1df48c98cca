// Regions, sleep and wake, on the fake driver and on a real one.
#include "tests/core/support.h"

namespace {

using namespace support;

class Regions : public OnDevice {
 protected:
  static void *alloc_in(const char *region, size_t size, CUstream stream) {
    MUST(unipool_push_region(region));
    void *ptr = alloc(size, stream);
    MUST(unipool_pop_region());
    return ptr;
  }

  static uint64_t sleep(const char *name, bool keep = true) {
    uint64_t bytes = 1;
    MUST(unipool_sleep(name, keep, &bytes));
    return bytes;
  }

  static uint64_t wake(const char *name) {
    uint64_t bytes = 1;
    MUST(unipool_wake(name, &bytes));
    return bytes;
  }

  static void *last_word(void *ptr, size_t size) { return static_cast<char *>(ptr) + size - 4; }
};

TEST_F(Regions, ContentsReturnToTheSameAddressesAndOtherBlocksStay) {
  const std::vector<size_t> sizes = {512, 70 * kKiB, 3 * kMiB / 2, 5 * kMiB, 21 * kMiB};
  std::vector<void *> inside;
  std::vector<void *> outside;
  for (size_t size : sizes) {
    release(alloc(size, a), a);
    inside.push_back(alloc_in("weights", size, a));
    release(alloc_in("weights", size, a), a);
    outside.push_back(alloc(size, a));
    put(last_word(inside.back(), size), size, a);
  }
  const unipool_stats before = stats();
  const uint64_t bytes = sleep("weights");
  const unipool_stats asleep = stats();
  EXPECT_EQ(asleep.asleep, before.allocated / 2);
  EXPECT_EQ(asleep.allocated, before.allocated);
  EXPECT_GE(bytes, asleep.asleep);
  EXPECT_LE(asleep.reserved, before.reserved - bytes);
  EXPECT_EQ(asleep.used + asleep.asleep,
            asleep.allocated + asleep.rounding + asleep.cached + asleep.pending);
  EXPECT_EQ(stats(UNIPOOL_HOST).allocated, bytes);
  EXPECT_EQ(sleep("weights"), 0U);
  for (void *ptr : outside) put(ptr, 1, a);

  EXPECT_EQ(wake(nullptr), bytes);
  EXPECT_EQ(wake(nullptr), 0U);
  EXPECT_EQ(stats().asleep + stats().outside + stats(UNIPOOL_HOST).allocated, 0U);
  for (size_t index = 0; index < sizes.size(); index++) {
    EXPECT_EQ(get(last_word(inside[index], sizes[index]), b), sizes[index]);
    release(inside[index], a);
    release(outside[index], a);
  }
  expect_nothing_held();
}

TEST_F(Regions, AGraphReplaysAfterItsScratchHasBeenDropped) {
  void *input = alloc(512, a);
  MUST(unipool_push_region("graph"));
  begin_capture(a);
  void *scratch = alloc(20 * kMiB, a);
  void *output = alloc(512, a);
  copy(scratch, input, a);
  copy(output, scratch, a);
  release(scratch, a);
  EXPECT_EQ(unipool_sleep(nullptr, false, nullptr), UNIPOOL_UNSUPPORTED);
  EXPECT_MENTIONS(unipool_last_error(), "captured");
  CUgraphExec graph = end_capture(a);
  MUST(unipool_pop_region());
  for (unsigned lap = 1; lap < 4; lap++) {
    EXPECT_GT(sleep("graph", false), 20 * kMiB);
    wake("graph");
    put(input, lap, a);
    MUST(cuGraphLaunch(graph, a));
    EXPECT_EQ(get(output, a), lap);
  }
  EXPECT_FALSE(unipool_adapter_host_in_use());
  MUST(cuGraphExecDestroy(graph));
}

TEST_F(Regions, ASleepWaitsForQueuedWork) {
  void *ptr = alloc_in("weights", kMiB, a);
  MUST(cuStreamSynchronize(a));
  Gate gate(b, 300ms);
  put(ptr, 7, b);
  MUST(wrap_set_option("wait", "0"));
  EXPECT_EQ(unipool_sleep("weights", true, nullptr), UNIPOOL_DRIVER_ERROR);
  EXPECT_MENTIONS(unipool_last_error(), "still busy");
  MUST(wrap_set_option("wait", ""));
  on_other_thread([] { sleep("weights"); });
  on_other_thread([] { wake("weights"); });
  EXPECT_EQ(get(ptr, a), 7U);
}

TEST_F(Regions, EachOfTwoSleepsReturnsOnlyOnceTheMemoryHasLeft) {
  alloc_in("weights", 128 * kMiB, a);
  std::thread first([] { sleep("weights"); });
  while (!stats().asleep) std::this_thread::yield();
  sleep("weights");
  EXPECT_EQ(stats().reserved, 0U);
  first.join();
}

TEST_F(Regions, AWakeOverTheLimitLeavesTheRegionAsleepAndWhole) {
  MUST(wrap_set_option("limit", "160MiB"));
  void *ptr = alloc_in("weights", 128 * kMiB, a);
  put(ptr, 7, a);
  sleep("weights");
  void *other = alloc(128 * kMiB, a);
  const uint64_t reserved = stats().reserved;
  EXPECT_EQ(unipool_wake("weights", nullptr), UNIPOOL_OUT_OF_MEMORY);
  EXPECT_MENTIONS(unipool_last_error(), "CUDA out of memory. Tried to allocate 128");
  EXPECT_MENTIONS(unipool_last_error(), "\"weights\" stays asleep");
  EXPECT_EQ(stats().reserved, reserved);
  release(other, a);
  EXPECT_EQ(wake("weights"), 128 * kMiB);
  EXPECT_LE(stats().reserved, 160 * kMiB);
  EXPECT_EQ(get(ptr, a), 7U);
}

TEST_F(Regions, WhatTheLimitAdmittedWakesThoughItsPagesExceedIt) {
  MUST(wrap_set_option("limit", "80MiB"));
  void *ptr = alloc_in("weights", 70 * kMiB, a);
  put(ptr, 7, a);
  EXPECT_EQ(sleep("weights"), 96 * kMiB);
  release(alloc(64 * kMiB, a), a);
  EXPECT_EQ(wake("weights"), 96 * kMiB);
  EXPECT_EQ(stats().reserved, 96 * kMiB);
  EXPECT_EQ(get(ptr, a), 7U);
}

TEST_F(Regions, AShortageCallbackMayPutAnotherRegionToSleep) {
  MUST(wrap_set_option("limit", "80MiB"));
  MUST(unipool_on_shortage([](int, size_t, void *) { sleep(nullptr); }, nullptr));
  void *first = alloc_in("first", 64 * kMiB, a);
  put(first, 7, a);
  MUST(unipool_push_region("second"));
  EXPECT_EQ(wrap_alloc(64 * kMiB, 0, a).status, UNIPOOL_ASLEEP);
  MUST(unipool_pop_region());
  wake("second");
  alloc_in("second", 64 * kMiB, a);
  wake("first");
  EXPECT_EQ(stats().asleep, 64 * kMiB);
  EXPECT_EQ(get(first, a), 7U);
}

TEST_F(Regions, TooLittleHostMemoryLeavesTheRegionAwake) {
  MUST(wrap_set_option("host_limit", "40MiB"));
  void *ptr = alloc_in("weights", 64 * kMiB, a);
  put(ptr, 7, a);
  const uint64_t reserved = stats().reserved;
  EXPECT_EQ(unipool_sleep("weights", true, nullptr), UNIPOOL_OUT_OF_MEMORY);
  EXPECT_MENTIONS(unipool_last_error(), "UNIPOOL_HOST_LIMIT");
  EXPECT_EQ(stats(UNIPOOL_HOST).allocated + stats().asleep, 0U);
  EXPECT_EQ(stats().reserved, reserved);
  EXPECT_EQ(get(ptr, a), 7U);
  alloc_in("weights", 512, a);
}

TEST_F(Regions, WhatIsFreedAsleepDoesNotWake) {
  MUST(wrap_set_option("poison", "on"));
  void *large = alloc_in("weights", 32 * kMiB, a);
  void *kept = alloc_in("weights", 16 * kMiB, a);
  put(kept, 7, a);
  EXPECT_EQ(sleep("weights"), 64 * kMiB);
  release(large, a);
  EXPECT_EQ(stats().cached + stats().pending, 0U);
  MUST(wrap_trim(0));
  EXPECT_EQ(wake("weights"), 32 * kMiB);
  EXPECT_EQ(get(kept, a), 7U);
  EXPECT_EQ(stats(UNIPOOL_HOST).allocated, 0U);
}

TEST_F(Regions, TheInnermostCountsAndATagChangesNothing) {
  MUST(unipool_push_tag("outer"));
  alloc(1, a);
  MUST(unipool_pop_tag());
  MUST(unipool_push_region("outer"));
  MUST(unipool_push_tag("layer"));
  alloc(10, a);
  alloc_in("inner", 100, a);
  alloc_in(nullptr, 1000, a);
  on_other_thread([] { alloc(10000); });
  release(alloc(10, a), a);
  sleep("outer");
  EXPECT_EQ(stats().asleep, 10U);
  EXPECT_EQ(wrap_alloc(10, 0, a).status, UNIPOOL_ASLEEP);
  EXPECT_MENTIONS(unipool_last_error(), "region \"outer\" is asleep");
  sleep(nullptr);
  EXPECT_EQ(stats().asleep, 110U);
}

TEST_F(Regions, BadNamesAreRefused) {
  EXPECT_EQ(sleep(nullptr) + wake(nullptr), 0U);
  EXPECT_EQ(unipool_push_region(""), UNIPOOL_INVALID_ARGUMENT);
  EXPECT_EQ(unipool_pop_region(), UNIPOOL_INVALID_ARGUMENT);
  release(alloc_in("weights", 1, a), a);
  EXPECT_EQ(unipool_wake("wieghts", nullptr), UNIPOOL_INVALID_ARGUMENT);
  EXPECT_STREQ(unipool_last_error(), "there is no region \"wieghts\", only \"weights\"");
  for (int number = 2; number <= 255; number++) {
    MUST(unipool_push_region(std::to_string(number).c_str()));
    MUST(unipool_pop_region());
  }
  EXPECT_EQ(unipool_push_region("one more"), UNIPOOL_UNSUPPORTED);
  alloc_in("255", 3, a);
  sleep("255");
  EXPECT_EQ(stats().asleep, 3U);
}

// Its freed blocks are far over the `cache` option.
TEST_F(Regions, ALoopHitsTheCache) {
  MUST(wrap_set_option("cache", "1MiB"));
  MUST(unipool_push_region("step"));
  auto lap = [&] {
    for (size_t size : {kKiB, 3 * kMiB, 50 * kMiB, 20 * kMiB}) cycle(3, size, a);
  };
  for (int warming = 0; warming < 3; warming++) lap();
  const unipool_stats before = stats();
  for (int settled = 0; settled < 20; settled++) lap();
  EXPECT_EQ(stats().reserved, before.reserved);
  // The background thread may hold a lock that sends a request down the slow path.
  EXPECT_LE(stats().misses, before.misses + 5);
}

}  // namespace
