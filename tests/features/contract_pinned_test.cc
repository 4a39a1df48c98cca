// The pool of pinned host memory, on the fake driver and on a real one.
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <random>

#include "tests/core/support.h"

namespace {

using namespace support;
using Pinned = OnDevice;

unsigned *pinned(size_t size, unipool_host_reuse reuse = UNIPOOL_REUSE_AFTER_STREAMS) {
  return static_cast<unsigned *>(pinned_with(size, reuse));
}

void upload(void *to, const void *from, CUstream stream) {
  MUST(cuMemcpyHtoDAsync_v2(address(to), from, sizeof(unsigned), stream));
}

bool overlap(const void *one, const void *other, size_t size) {
  return address(one) < address(other) + size && address(other) < address(one) + size;
}

TEST_F(Pinned, TheCpuAndTheDeviceSeeTheSameBytes) {
  void *ptr = nullptr;
  MUST(unipool_host_alloc(&ptr, 1000));
  EXPECT_EQ(address(ptr) % 256, 0U);
  *static_cast<unsigned *>(ptr) = 7;
  void *on_device = alloc(1000, a);
  upload(on_device, ptr, a);
  EXPECT_EQ(get(on_device, a), 7U);
  put(ptr, 9, a);
  MUST(cuStreamSynchronize(a));
  EXPECT_EQ(*static_cast<unsigned *>(ptr), 9U);
  EXPECT_EQ(stats(UNIPOOL_HOST).allocated, 1000U);
  EXPECT_EQ(stats(UNIPOOL_HOST).reserved, 2 * kMiB);
  EXPECT_EQ(stats().allocated, 1000U);
  give(ptr, a);
  MUST(cuStreamSynchronize(a));
  expect_nothing_held(UNIPOOL_HOST);
}

TEST_F(Pinned, ItServesAsADevicesMemory) {
  pinned(kKiB);
  unsigned *ptr = pinned(kKiB);
  unsigned seven = 7;
  upload(ptr, &seven, a);
  void *on_device = alloc(kKiB, a);
  copy(on_device, ptr, a);
  EXPECT_EQ(get(on_device, a) + get(ptr, a), 14U);
}

TEST_F(Pinned, UnderALimitSizesAreExactAndSegmentsAreSplit) {
  MUST(wrap_set_option("host_limit", "1GiB"));
  give(pinned(257 * kMiB));
  pinned(200 * kMiB);
  pinned(57 * kMiB);
  EXPECT_EQ(stats(UNIPOOL_HOST).reserved_peak, 257 * kMiB);
}

TEST_F(Pinned, ABlockWaitsUntilItsCopyHasFinished) {
  using Use = std::function<void(unsigned *, CUstream)>;
  auto by_record = [](unipool_lifetime lifetime) -> Use {
    return [=](unsigned *ptr, CUstream stream) {
      MUST(unipool_adapter_host_record(ptr + 200, stream, 0, lifetime));
      if (lifetime == UNIPOOL_STREAM_MAY_DIE) MUST(cuStreamDestroy_v2(stream));
      give(ptr);
    };
  };
  for (size_t size : {kKiB, 12 * kMiB}) {
    for (const Use &finish :
         {Use([](unsigned *ptr, CUstream stream) { give(ptr, stream); }),
          Use([](unsigned *ptr, CUstream stream) {
            MUST(wrap_record_stream(ptr, stream));
            give(ptr);
          }),
          by_record(UNIPOOL_STREAM_PERMANENT), by_record(UNIPOOL_STREAM_MAY_DIE)}) {
      CUstream stream = new_stream();
      unsigned *source = pinned(size);
      void *result = alloc(kKiB, UNIPOOL_NO_STREAM);
      *source = 7;
      Gate gate(stream);
      upload(result, source, stream);
      order_after(a, stream);
      finish(source, stream);
      unsigned *next = pinned(size);
      EXPECT_FALSE(overlap(next, source, size));
      *next = 9;
      gate.open();
      EXPECT_EQ(get(result, a), 7U);
      give(next);
      release(result, a);
    }
  }
  expect_nothing_held(UNIPOOL_HOST);
}

TEST_F(Pinned, AFinishedBlockIsUsedAgainWhileTheDeviceIsBusy) {
  void *ptr = pinned(64 * kMiB);
  Gate gate(b);
  give(ptr, a);
  MUST(cuStreamSynchronize(a));
  EXPECT_EQ(pinned(64 * kMiB), ptr);
  EXPECT_TRUE(gate.holds());
}

TEST_F(Pinned, ABlockWithUnknownUsesStaysInItsSizeClassUntilAMarkerPasses) {
  MUST(wrap_set_option("wait", "10ms"));
  void *in_class = pinned(64 * kMiB, UNIPOOL_REUSE_IN_SIZE_CLASS);
  Gate gate(a);
  give(in_class);
  for (void *other : {pinned(64 * kMiB), pinned(30 * kMiB, UNIPOOL_REUSE_IN_SIZE_CLASS)})
    EXPECT_FALSE(overlap(other, in_class, 30 * kMiB));
  EXPECT_EQ(pinned(63 * kMiB, UNIPOOL_REUSE_IN_SIZE_CLASS), in_class);
}

TEST_F(Pinned, RisingSizesInTwoClassesDoNotPileUpWhileTheDeviceIsBusy) {
  Gate gate(a);
  for (size_t size = 65 * kMiB; size <= 128 * kMiB; size += 3 * kMiB) {
    void *first = pinned(size, UNIPOOL_REUSE_IN_SIZE_CLASS);
    give(pinned(size / 4, UNIPOOL_REUSE_IN_SIZE_CLASS));
    give(first);
  }
  EXPECT_TRUE(gate.holds());
  EXPECT_LE(stats(UNIPOOL_HOST).reserved_peak, (128 + 32) * kMiB);
}

TEST_F(Pinned, RisingMediumSizesDoNotPileUp) {
  for (size_t size = kMiB + 4 * kKiB; size <= 2 * kMiB; size += 4 * kKiB) {
    for (size_t times : {1, 2, 4}) give(pinned(times * size, UNIPOOL_REUSE_IN_SIZE_CLASS));
  }
  EXPECT_EQ(stats(UNIPOOL_HOST).reserved_peak, (2 + 4 + 8) * kMiB);
}

TEST_F(Pinned, ASmallerBlockStrandsNoIdleSegment) {
  give(pinned(256 * kMiB));
  for (size_t size : {kKiB, 2 * kMiB, 11 * kMiB, 64 * kMiB}) pinned(size);
  uint64_t held = stats(UNIPOOL_HOST).reserved;
  pinned(256 * kMiB);
  EXPECT_EQ(stats(UNIPOOL_HOST).reserved, held);
}

TEST_F(Pinned, FrameworksTakeEachOthersSegments) {
  give(pinned(100 * kMiB));
  give(pinned(70 * kMiB, UNIPOOL_REUSE_IN_SIZE_CLASS));
  void *taken = nullptr;
  EXPECT_TRUE(eventually([&] {
    if (!taken) taken = unipool_adapter_host_try_alloc(90 * kMiB, 0, UNIPOOL_REUSE_AFTER_STREAMS);
    return taken != nullptr;
  }));
  EXPECT_EQ(stats(UNIPOOL_HOST).reserved_peak, 128 * kMiB);
}

TEST_F(Pinned, AGraphKeepsTheBlockThatItCopiesFrom) {
  for (bool recorded : {false, true}) {
    unsigned *source = pinned(kKiB);
    void *result = alloc(kKiB, a);
    *source = 7;
    begin_capture(a);
    upload(result, source, a);
    if (recorded) {  // as PyTorch does
      MUST(unipool_adapter_host_record(source, a, 0, UNIPOOL_STREAM_PERMANENT));
    } else {
      give(source, a);
    }
    *pinned(kKiB) = 9;
    CUgraphExec graph = end_capture(a);
    if (recorded) give(source);
    MUST(wrap_trim(UNIPOOL_HOST));
    *pinned(kKiB) = 9;
    MUST(cuGraphLaunch(graph, a));
    EXPECT_EQ(get(result, a), 7U);
    MUST(cuGraphExecDestroy(graph));
    EXPECT_TRUE(eventually([] { return stats(UNIPOOL_HOST).pending == 0; }));
  }
}

TEST_F(Pinned, LargeBlocksStartOnAPage) {
  for (size_t size : {kMiB + 1, 3 * kMiB + 512, 11 * kMiB + 1, 11 * kMiB + 1, 2 * kMiB}) {
    EXPECT_EQ(address(pinned(size)) % 4096, 0U) << size;
  }
}

// Each native allocator keeps, for every power of two, the most blocks that it has had live.
TEST_F(Pinned, RisingRaggedBatchesHoldNoMoreThanNativelyWhileTheDeviceIsBusy) {
  struct Batch {
    void *ptr;
    size_t rounded;
  };
  std::mt19937 random(1);
  std::map<size_t, int> idle[2];
  std::vector<Batch> batches(6);
  uint64_t native = 0;
  give(pinned(kKiB));  // the pool's start needs an idle device
  MUST(wrap_trim(UNIPOOL_HOST));
  Gate gate(a);
  for (size_t index = 0; index < 100; index++) {
    Batch &batch = batches[index % batches.size()];
    size_t size = (2 + random() % (index / 2 + 1)) * kMiB;
    give(batch.ptr);
    idle[index % 2][batch.rounded]++;
    batch = {pinned(size, index % 2 ? UNIPOOL_REUSE_IN_SIZE_CLASS : UNIPOOL_REUSE_AFTER_STREAMS),
             1};
    while (batch.rounded < size) batch.rounded *= 2;
    int &spare = idle[index % 2][batch.rounded];
    native += spare ? 0 : batch.rounded;
    spare -= spare > 0;
    ASSERT_LE(stats(UNIPOOL_HOST).reserved, native) << index;
  }
  EXPECT_TRUE(gate.holds());
}

TEST_F(Pinned, ALimitIsKeptAndNamedWithTheHolders) {
  MUST(wrap_set_option("host_limit", "100MiB"));
  give(pinned(90 * kMiB), a);
  void *kept = pinned(60 * kMiB);
  void *ptr = &ptr;
  EXPECT_EQ(unipool_host_alloc(&ptr, 60 * kMiB), UNIPOOL_OUT_OF_MEMORY);
  EXPECT_EQ(ptr, nullptr);
  EXPECT_MENTIONS(unipool_last_error(), "60.00 MiB of pinned host memory");
  EXPECT_MENTIONS(unipool_last_error(), ": c 60.00 MiB");
  EXPECT_MENTIONS(unipool_last_error(), "UNIPOOL_HOST_LIMIT is 100.00 MiB");
  MUST(wrap_set_option("host_limit", "off"));
  give(pinned(60 * kMiB));
  give(kept);
  EXPECT_EQ(unipool_host_alloc(&ptr, SIZE_MAX), UNIPOOL_OUT_OF_MEMORY);
  EXPECT_EQ(unipool_host_alloc(&ptr, size_t{1} << 50), UNIPOOL_OUT_OF_MEMORY);
  EXPECT_MENTIONS(unipool_last_error(), "power of two");
  expect_nothing_held(UNIPOOL_HOST);
}

TEST_F(Pinned, TrimmingEverythingReturnsItToTheSystem) {
  give(pinned(64 * kMiB));
  MUST(unipool_adapter_trim_devices());
  EXPECT_GT(stats(UNIPOOL_HOST).reserved, 0U);
  MUST(wrap_trim(UNIPOOL_ALL_DEVICES));
  EXPECT_EQ(stats(UNIPOOL_HOST).reserved, 0U);
}

TEST_F(Pinned, EachKindOfPointerIsRefusedByTheOtherFree) {
  void *on_host = pinned(kKiB);
  void *on_device = alloc(kKiB);
  EXPECT_EQ(wrap_free(on_host, a), UNIPOOL_INVALID_POINTER);
  EXPECT_MENTIONS(unipool_last_error(), "unipool_host_alloc");
  EXPECT_EQ(unipool_host_free(on_device, a), UNIPOOL_INVALID_POINTER);
  EXPECT_MENTIONS(unipool_last_error(), "a device's memory");
  give(on_host);
  EXPECT_EQ(unipool_host_free(on_host, a), UNIPOOL_INVALID_POINTER);
  EXPECT_MENTIONS(unipool_last_error(), "freed already");
  EXPECT_EQ(unipool_host_alloc(nullptr, 1), UNIPOOL_INVALID_ARGUMENT);
  EXPECT_EQ(pinned(0), nullptr);
  give(nullptr);
  EXPECT_EQ(wrap_alloc(1, UNIPOOL_HOST, a).status, UNIPOOL_INVALID_DEVICE);
}

TEST_F(Pinned, SpilledMemoryIsItsOwnersAndTakesThePlaceOfIdlePinnedMemory) {
  MUST(wrap_set_option("limit", "32MiB"));
  MUST(wrap_set_option("spill", "1GiB"));
  give(pinned(64 * kMiB));
  uint64_t held = stats(UNIPOOL_HOST).reserved;
  void *ptr = alloc(64 * kMiB, a);
  put(ptr, 7, a);
  EXPECT_EQ(get(ptr, a), 7U);
  EXPECT_EQ(stats(UNIPOOL_HOST).reserved, held);
  EXPECT_EQ(stats(UNIPOOL_HOST).allocated, 64 * kMiB);
  unipool_owner_stats owner = {sizeof owner};
  MUST(unipool_get_owner_stats(&owner, 0, 0));
  EXPECT_EQ(owner.spilled, 64 * kMiB);
  EXPECT_EQ(unipool_host_free(ptr, a), UNIPOOL_INVALID_POINTER);
  release(ptr, a);
  expect_nothing_held();
  expect_nothing_held(UNIPOOL_HOST);
}

TEST_F(Pinned, AForkedChildCanBeGivenItsOwnCopy) {
  MUST(unipool_adapter_host_copy_for_children());
  unsigned *small = pinned(kKiB);
  unsigned *large = pinned(11 * kMiB + 512);
  *small = *large = 7;
  pid_t child = fork();
  if (!child) {
    bool intact = *small == 7 && *large == 7 && unipool_adapter_inherited(small) &&
                  !unipool_adapter_inherited(&child);
    *small = *large = 9;
    void *ptr = nullptr;
    _exit(!intact || unipool_host_free(small, nullptr) ||
          unipool_host_alloc(&ptr, 1) != UNIPOOL_UNAVAILABLE);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(*small + *large, 14U);
}

}  // namespace
