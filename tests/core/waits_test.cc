// When the library waits for the GPU, on devices and drivers that only the fake driver can supply.
#include <sys/resource.h>
#include <unistd.h>

#include <fstream>
#include <optional>
#include <utility>

#include "tests/core/support.h"
#include "tests/fake_driver/control.h"

namespace {

using namespace support;

// Long enough for the background thread to release memory that lies idle.
constexpr auto kIdleTime = 600ms;

void write_all(void *ptr, size_t size, CUstream stream) {
  MUST(fake_cuda_kernel(address(ptr), 0, size, stream));
}

// Leaves freed memory behind work that cannot finish until the gate is opened.
Gate free_behind_a_gate(size_t size, CUstream stream, std::chrono::milliseconds longest = 10s) {
  void *ptr = alloc(size, stream);
  Gate gate(stream, longest);
  write_all(ptr, size, stream);
  release(ptr, stream);
  return gate;
}

class TwoRanks : public testing::Test {
 protected:
  TwoRanks() {
    set_variable("FAKE_CUDA_DEVICES", 2);
    for (int device : {0, 1}) {
      use_device(device);
      streams[device] = new_stream();
    }
  }

  // As PyTorch asks, which says when another device is to use the memory.
  void *alloc_without_peers(size_t size, int device) {
    wrapped_alloc result =
        wrap_adapter_alloc({size, device, streams[device], UNIPOOL_STREAM_PERMANENT, 0, true});
    MUST(result.status);
    return result.ptr;
  }

  CUstream streams[2] = {};
};

TEST_F(TwoRanks, ARequestWaitsNeitherForItsOwnDeviceNorForThePeersCollective) {
  alloc(kKiB, streams[0], 0);
  void *pieces[4] = {};
  for (void *&ptr : pieces) ptr = alloc(40 * kMiB, streams[1], 1);
  for (void *ptr : pieces) release(ptr, streams[1]);
  Gate computing(streams[1], 10s);
  Gate collective(streams[0], 10s);
  alloc(100 * kMiB, streams[1], 1);
  EXPECT_TRUE(computing.holds() && collective.holds());
  EXPECT_EQ(fake_cuda_waits(), 0U);
}

// One background thread serves both devices.
TEST_F(TwoRanks, AStuckDeviceDoesNotStopTheOthersMemoryBeingReleased) {
  const size_t most = share(0.6);
  void *blocks[2] = {alloc_without_peers(most, 0), alloc_without_peers(most, 1)};
  Gate stuck(streams[0], 60s);
  release(blocks[0], streams[0]);
  std::this_thread::sleep_for(kIdleTime);
  release(blocks[1], streams[1]);
  CUdeviceptr theirs = 0;
  EXPECT_TRUE(eventually([&] { return theirs || !cuMemAlloc_v2(&theirs, most); }));
  use_device(0);
  EXPECT_EQ(cuMemAlloc_v2(&theirs, most), CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_TRUE(stuck.holds());
}

using BusyDevice = OnDevice;

// Each task ends only once the next has begun, so no poll ever finds the device idle.
TEST_F(BusyDevice, AStreamForEachTaskDoesNotPileMemoryUp) {
  const size_t size = share(0.07);
  std::optional<Gate> running;
  CUstream previous = a;
  for (int task = 0; task < 40; task++) {
    CUstream stream = new_stream();
    running = free_behind_a_gate(size, stream);
    MUST(cuStreamSynchronize(std::exchange(previous, stream)));
  }
  EXPECT_LE(stats().reserved_peak, 6 * size);
  EXPECT_EQ(stats().retries, 0U);
}

TEST_F(BusyDevice, AStreamBeyondThePrivateOnesSplitsItsOwnMemory) {
  Gate stuck(b, 10s);
  for (int count = 0; count < 16; count++) {
    CUstream stream = new_stream();
    cycle(1, 33 * kMiB, stream);
    alloc(32 * kMiB, stream);
  }
  uint64_t before = stats().reserved;
  for (size_t size = 200; size > 180; size--) cycle(1, size * kMiB, a);
  EXPECT_LE(stats().reserved_peak, before + 224 * kMiB);
  EXPECT_TRUE(stuck.holds());
}

// Its stream is always behind, so that its latest free has never finished.
TEST_F(BusyDevice, AThreadThatKeepsFreeingDoesNotStarveAWaitingRequest) {
  std::atomic<bool> done = false;
  Gate running = free_behind_a_gate(share(0.7), a);
  std::thread loop([&] {
    use_device();
    for (size_t step = 0; !done; step++) {
      running = free_behind_a_gate((70 + step % 7) * kMiB, a);
      std::this_thread::sleep_for(2ms);
    }
    running.open();
  });
  EXPECT_EQ(wrap_alloc(share(0.5), 0, b).status, UNIPOOL_OK);
  done = true;
  loop.join();
}

TEST_F(BusyDevice, AnotherUsersReusePoliciesDoNotGiveUsConfinedMemory) {
  Gate reading = free_behind_a_gate(share(0.3), a);
  unipool_pool pool = nullptr;
  MUST(unipool_get_pool(&pool, 0));
  int on = 1;
  MUST(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC, &on));
  write_all(alloc(share(0.3), b), share(0.3), b);
  EXPECT_GE(stats().reserved, 2 * share(0.3));
}

TEST_F(BusyDevice, ARequestWaitsForAGraphThatDiesWithItsLaunch) {
  const size_t most = share(0.6);
  begin_capture(a);
  cycle(1, most, a);
  CUgraphExec exec = end_capture(a);
  Gate launch(a, 10s);
  auto ending = std::async(std::launch::async, [&] {
    std::this_thread::sleep_for(200ms);
    MUST(cuGraphExecDestroy(exec));
    launch.open();
  });
  EXPECT_EQ(wrap_alloc(most, 0, a).status, UNIPOOL_OK);
}

TEST_F(BusyDevice, ARequestThatNoWaitCanHelpFailsAtOnce) {
  alloc(share(0.5), a);
  Gate stuck(b, 10s);
  for (size_t size : {share(0.6), share(2)})
    EXPECT_EQ(wrap_alloc(size, 0, a).status, UNIPOOL_OUT_OF_MEMORY);
  EXPECT_TRUE(stuck.holds());
}

TEST_F(BusyDevice, TheDefaultWaitOutlastsASlowStream) {
  Gate slow = free_behind_a_gate(share(0.6), a, 1200ms);
  write_all(alloc(share(0.6), b), share(0.6), b);
  EXPECT_FALSE(slow.holds());
  char wait[16] = "";
  MUST(unipool_get_option("wait", wait, sizeof wait));
  EXPECT_STREQ(wait, "auto");
}

TEST_F(BusyDevice, TheWaitOptionBoundsARequestAndATrim) {
  MUST(wrap_set_option("wait", "200ms"));
  Gate stuck = free_behind_a_gate(share(0.6), a);
  auto start = std::chrono::steady_clock::now();
  EXPECT_EQ(wrap_alloc(share(0.6), 0, b).status, UNIPOOL_OUT_OF_MEMORY);
  EXPECT_TRUE(std::chrono::steady_clock::now() - start >= 200ms);
  EXPECT_EQ(wrap_trim(0), UNIPOOL_OK);
  EXPECT_GE(stats().reserved, share(0.6));
  EXPECT_TRUE(stuck.holds());
  MUST(wrap_set_option("wait", "auto"));
  stuck.open();
  write_all(alloc(share(0.6), b), share(0.6), b);
}

// This is how Ctrl-C gets through.
TEST_F(BusyDevice, AWaiterThatGivesUpFailsTheRequest) {
  Gate stuck = free_behind_a_gate(share(0.6), a);
  unipool_adapter_set_waiter([](bool (*step)(void *), void *argument) { return step(argument); });
  EXPECT_EQ(wrap_alloc(share(0.6), 0, b).status, UNIPOOL_OUT_OF_MEMORY);
  EXPECT_TRUE(stuck.holds());
}

// Drivers that lack a trait which none promises, and last the ordinary one.
class Traits : public testing::TestWithParam<std::pair<const char *, int>> {};
INSTANTIATE_TEST_SUITE_P(Drivers, Traits,
                         testing::Values(std::pair("FAKE_CUDA_CONFINES", 0),
                                         std::pair("FAKE_CUDA_TEXTURES", 0),
                                         std::pair("FAKE_CUDA_TEXTURES", 2),
                                         std::pair("FAKE_CUDA_POOLS", 0),
                                         std::pair("FAKE_CUDA_POOLS", 1)));

// The fake driver aborts if anyone gets the memory that the reader has yet to read.
TEST_P(Traits, AnUndeclaredReaderIsSafeAndOnlyAFullDeviceWaitsForIt) {
  set_variable(GetParam().first, GetParam().second);
  set_variable("FAKE_CUDA_MAPS", 0);
  use_device();
  CUstream own = new_stream();
  CUstream reader = new_stream();
  CUstream other = new_stream();
  const size_t size = share(0.05);
  void *blocks[4] = {};
  for (void *&ptr : blocks) write_all(ptr = alloc(size, own), size, own);
  order_after(reader, own);
  Gate gate(reader, 10s);
  for (void *ptr : blocks) {
    MUST(fake_cuda_kernel(0, address(ptr), size, reader));
    drop(ptr, own);
  }
  write_all(alloc(size, other), size, other);
  void *larger = alloc(size + size / 2, own);
  std::this_thread::sleep_for(kIdleTime);
  write_all(alloc(size, other), size, other);
  order_after(own, reader);
  write_all(larger, size + size / 2, own);
  EXPECT_TRUE(gate.holds());
  EXPECT_EQ(fake_cuda_waits(), 0U);

  const size_t more_than_is_free = stats().device_free + size;
  auto starved = std::async(std::launch::async, [&] { return alloc(more_than_is_free, other); });
  EXPECT_EQ(starved.wait_for(50ms), std::future_status::timeout);
  gate.open();
  write_all(starved.get(), more_than_is_free, other);
}

class FewAddresses : public OnDevice {
 protected:
  // As `ulimit -v` does. The plain allocation has the fake driver map its own addresses first.
  static void leave_addresses_for(size_t devices) {
    CUdeviceptr plain = 0;
    size_t total = 0;
    size_t pages = 0;
    MUST(cuMemAlloc_v2(&plain, kKiB));
    MUST(cuDeviceTotalMem_v2(&total, 0));
    std::ifstream("/proc/self/statm") >> pages;
    rlim_t most = pages * getpagesize() + devices * total;
    const rlimit limit = {most, most};
    MUST(setrlimit(RLIMIT_AS, &limit));
    unipool_adapter_expect_exports();
  }

  // Gives what was printed meanwhile.
  std::string use_most_of_the_device() {
    testing::internal::CaptureStderr();
    for (CUstream stream : {a, b}) {
      void *ptr = alloc(share(0.9), stream);
      write_all(ptr, share(0.9), stream);
      release(ptr, stream);
    }
    give(pinned_with(kMiB, UNIPOOL_REUSE_AFTER_STREAMS));
    return testing::internal::GetCapturedStderr();
  }

  unipool_pool pool = nullptr;
};

TEST_F(FewAddresses, ThePoolStartsSmaller) {
  leave_addresses_for(14);
  EXPECT_EQ(use_most_of_the_device(), "");
  EXPECT_EQ(unipool_get_pool(&pool, 0), UNIPOOL_OK);
  EXPECT_FALSE(unipool_adapter_has_unexportable());
}

TEST_F(FewAddresses, PlainMemoryServesWhereNoPoolFits) {
  leave_addresses_for(1);
  EXPECT_MENTIONS(use_most_of_the_device(), "ulimit -v");
  EXPECT_EQ(unipool_get_pool(&pool, 0), UNIPOOL_UNSUPPORTED);
}

}  // namespace
