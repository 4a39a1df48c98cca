// The library waits for the GPU only when it is out of memory, and shares memory all the same. Runs
// on the fake driver and on a real one. A gate stands for a collective that waits for its peer.
#include <vector>

#include "tests/core/support.h"

namespace {

using namespace support;

// Long enough for the background thread to release memory that lies idle.
constexpr auto kIdleTime = 600ms;

void *alloc_for(const char *name, size_t size, CUstream stream) {
  unipool_owner owner = 0;
  void *ptr = nullptr;
  MUST(unipool_get_owner(&owner, name));
  MUST(unipool_alloc_as(&ptr, size, 0, stream, owner));
  return ptr;
}

class BesideACollective : public OnDevice, public testing::WithParamInterface<const char *> {
 protected:
  // Starting a pool and loading a kernel come first, since the driver itself may wait in them.
  BesideACollective() {
    MUST(wrap_set_option("cache", GetParam()));
    give(pinned_with(kKiB, UNIPOOL_REUSE_AFTER_STREAMS));
    word = alloc(kKiB, a);
    put(word, 0, a);
    MUST(cuCtxSynchronize());
  }

  void TearDown() override {
    EXPECT_EQ(stats().retries, 0U);
    MUST(cuCtxSynchronize());
  }

  // Between the two halves of a collective, a wait for the device would never end.
  void between_halves(const std::function<void()> &work) {
    Gate collective(b, 10s);
    work();
    EXPECT_TRUE(collective.holds());
  }

  void *word = nullptr;
  size_t large = share(0.02);
};

INSTANTIATE_TEST_SUITE_P(Caches, BesideACollective, testing::Values("auto", "off"));

TEST_P(BesideACollective, ARequestLargerThanTheFreedPiecesDoesNotWait) {
  cycle(40, 512, a);
  cycle(4, large, a);
  between_halves([&] {
    alloc(3 * large, a);
    alloc(3 * large, new_stream());
    alloc_for("second", 3 * large, a);
  });
}

TEST_P(BesideACollective, NoFreeWaits) {
  between_halves([&] {
    for (size_t size : {kKiB, 4 * kMiB, share(0.1)}) {
      release(alloc(size, a), a);
      release(alloc(size, a), b);
      release(alloc(size, UNIPOOL_NO_STREAM), UNIPOOL_NO_STREAM);
      drop(alloc(size, b));
    }
  });
}

TEST_P(BesideACollective, RisingPinnedSizesDoNotWait) {
  between_halves([&] {
    for (size_t size = 12 * kMiB; size < 64 * kMiB; size += 12 * kMiB)
      give(pinned_with(size, UNIPOOL_REUSE_AFTER_STREAMS), b);
  });
}

// A device synchronization in any thread would hold up the launches of this one.
TEST_P(BesideACollective, TheBackgroundThreadHoldsUpNoLaunchOrRequest) {
  between_halves([&] {
    release(alloc(4 * kMiB, UNIPOOL_NO_STREAM), UNIPOOL_NO_STREAM);
    cycle(4, large, a);
    for (unsigned lap = 0; lap < 10; lap++) {
      std::this_thread::sleep_for(kIdleTime / 10);
      put(word, lap, a);
    }
    alloc(3 * large, a);
  });
}

TEST_P(BesideACollective, APrefetchingThreadHoldsUpNoLaunch) {
  CUstream loading = new_stream();
  between_halves([&] {
    auto prefetcher = std::async(std::launch::async, [&] {
      for (size_t batch = 0; batch < 12; batch++)
        cycle(1, large + batch * 5 % 12 * large / 8, loading);
    });
    for (unsigned lap = 0; lap < 20; lap++) {
      put(word, lap, a);
      std::this_thread::sleep_for(100us);
    }
    prefetcher.get();
  });
}

// Natively, a program may free a graph's input and go on replaying, if it allocates nothing more on
// the input's stream.
class GraphInput : public OnDevice {
 protected:
  // The temporary shows the library the capture.
  CUgraphExec capture_a_copy(const std::vector<void *> &inputs) {
    begin_capture(a);
    drop(alloc(kKiB, a), a);
    for (size_t index = 0; index < inputs.size(); index++)
      copy(static_cast<unsigned *>(seen) + index, inputs[index], a);
    return end_capture(a);
  }

  void *freed_input(size_t size) {
    void *input = alloc(size, a);
    put(input, 7, a);
    MUST(cuGraphExecDestroy(capture_a_copy({input})));
    drop(input, a);
    return input;
  }

  void *seen = alloc(kKiB, a);
};

TEST_F(GraphInput, GoesToNoOtherStreamOrOwnerOnceFreed) {
  const std::vector<size_t> sizes = {kMiB, 4 * kMiB, 20 * kMiB, share(0.05)};
  std::vector<void *> inputs;
  for (size_t size : sizes) put(inputs.emplace_back(alloc(size, a)), 7, a);
  CUgraphExec graph = capture_a_copy(inputs);
  for (void *input : inputs) drop(input, a);
  MUST(cuCtxSynchronize());
  std::this_thread::sleep_for(kIdleTime);
  for (size_t size : sizes) {
    for (int count = 0; count < 3; count++) {
      put(alloc(size, b), 9, b);
      put(alloc_for("second", size, a), 9, a);
    }
  }
  MUST(cuCtxSynchronize());
  MUST(cuGraphLaunch(graph, a));
  for (size_t index = 0; index < sizes.size(); index++)
    EXPECT_EQ(get(static_cast<unsigned *>(seen) + index, a), 7U) << "of " << sizes[index];
  MUST(cuGraphExecDestroy(graph));
  EXPECT_EQ(alloc(sizes.back(), a), inputs.back());
}

TEST_F(GraphInput, ServesAnotherStreamWhenOutOfMemory) {
  freed_input(share(0.6));
  EXPECT_EQ(wrap_alloc(share(0.6), 0, b).status, UNIPOOL_OK);
  EXPECT_EQ(stats().retries, 1U);
}

TEST_F(GraphInput, IsReleasedByATrim) {
  freed_input(share(0.05));
  release(seen, a);
  expect_nothing_held();
}

using WithoutWaiting = OnDevice;

// Frameworks take streams from a pool of their own, so the streams stay alive.
TEST_F(WithoutWaiting, AStreamForEachTaskDoesNotPileMemoryUp) {
  const size_t unit = share(0.01);
  for (size_t task = 0; task < 40; task++) {
    CUstream stream = new_stream();
    void *ptr = alloc((4 + task % 5) * unit, stream);
    put(ptr, 1, stream);
    drop(ptr, stream);
    MUST(cuStreamSynchronize(stream));
  }
  EXPECT_LE(stats().reserved_peak, 32 * unit);
  EXPECT_EQ(stats().retries, 0U);
}

TEST_F(WithoutWaiting, AnUnknownLibraryGetsFreedMemorySoonAfterItsWorkHasFinished) {
  if (on_mapped_pages()) GTEST_SKIP() << "idle pages are not lent";
  alloc(share(0.1), a);
  const size_t most = share(0.6);
  void *scratch = alloc(most, a);
  Gate busy(a);
  put(scratch, 1, a);
  drop(scratch, a);
  busy.open();
  // The promise is a second. The rest is for a machine under load.
  auto deadline = std::chrono::steady_clock::now() + 5s;
  CUdeviceptr theirs = 0;
  while (cuMemAlloc_v2(&theirs, most)) {
    ASSERT_TRUE(std::chrono::steady_clock::now() < deadline);
    std::this_thread::sleep_for(50ms);
  }
}

using NoRoom = OnDevice;

TEST_F(NoRoom, AHopelessRequestFailsWithoutMappingTheDevice) {
  alloc(share(0.4), a);
  release(alloc(share(0.1), a), a);
  const uint64_t peak = stats().reserved_peak;
  for (size_t size : {share(0.7), share(2)}) {
    EXPECT_EQ(wrap_alloc(size, 0, a).status, UNIPOOL_OUT_OF_MEMORY);
    EXPECT_EQ(stats().reserved_peak, peak);
  }
}

// Each round's blocks are too large for the holes between earlier survivors. Together they span
// more than twice the device, which is all the addresses that a pool has by default.
TEST_F(NoRoom, IsNeverForLackOfAddresses) {
  unipool_adapter_expect_exports();
  const size_t unit = share(1.0 / 64);
  auto scatter = [&](int count, size_t size, int survivor_in) {
    std::vector<void *> blocks(count);
    for (void *&ptr : blocks) ptr = alloc(size, a);
    for (int index = 0; index < count; index++) {
      if ((index + 1) % survivor_in) release(blocks[index], a);
    }
  };
  scatter(56, unit, 8);
  scatter(6, 8 * unit, 3);
  EXPECT_EQ(wrap_alloc(32 * unit, 0, a).status, UNIPOOL_OK);
}

}  // namespace
