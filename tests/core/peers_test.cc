// Several GPUs, on drivers with and without the faults that NVIDIA knows of.
#include "tests/core/support.h"
#include "tests/fake_driver/control.h"

namespace {

using namespace support;

class TwoGpus : public testing::Test {
 protected:
  // The driver reads its variables at the first call.
  void start() {
    set_variable("FAKE_CUDA_DEVICES", 2);
    for (int device : {1, 0}) {
      contexts[device] = use_device(device);
      streams[device] = new_stream();
      wrapped_alloc result =
          wrap_adapter_alloc({kKiB, device, streams[device], UNIPOOL_STREAM_PERMANENT, 0, true});
      MUST(result.status);
      blocks[device] = result.ptr;
    }
  }

  unsigned written_from_afar(void *ptr) {
    put(ptr, 7, streams[1]);
    return get(ptr, streams[1]);
  }

  void expect_nothing_left() {
    for (int device : {0, 1}) release(blocks[device], streams[device]);
    for (int device : {0, 1}) expect_nothing_held(device);
  }

  CUcontext contexts[2] = {};
  CUstream streams[2] = {};
  void *blocks[2] = {};
};

TEST_F(TwoGpus, APairIsCheckedOnce) {
  start();
  for (int time = 0; time < 2; time++) MUST(unipool_adapter_open_to_peer(0, 1));
  EXPECT_EQ(fake_cuda_calls("cuMemcpyDtoHAsync_v2"), 1U);
  EXPECT_EQ(written_from_afar(blocks[0]), 7U);
  expect_nothing_left();
}

TEST_F(TwoGpus, AProcessThatUsesOneIsNotChecked) {
  set_variable("FAKE_CUDA_DEVICES", 2);
  set_variable("FAKE_CUDA_PEER_WRITES", 0);
  alloc(kKiB, nullptr, 1);
  EXPECT_EQ(fake_cuda_calls("cuMemPoolSetAccess") + fake_cuda_calls("cuMemsetD8Async"), 0U);
}

TEST_F(TwoGpus, LostWritesFailEveryCallerThatCouldMakeThem) {
  set_variable("FAKE_CUDA_PEER_WRITES", 0);
  start();
  testing::internal::CaptureStderr();
  for (int time = 0; time < 2; time++) {
    EXPECT_EQ(unipool_adapter_open_to_peer(0, 1), UNIPOOL_UNSUPPORTED);
    EXPECT_MENTIONS(unipool_last_error(), "device 1 writes to the memory pool of device 0");
    EXPECT_EQ(wrap_alloc(kKiB, 1, nullptr).status, UNIPOOL_UNSUPPORTED);
    unipool_pool handle = nullptr;
    EXPECT_EQ(unipool_get_pool(&handle, 0), UNIPOOL_UNSUPPORTED);
  }
  EXPECT_MENTIONS(testing::internal::GetCapturedStderr(), "UNIPOOL_POOL=mapped");
  EXPECT_EQ(written_from_afar(blocks[0]), 0U);
  expect_nothing_left();
}

TEST_F(TwoGpus, TheCheckNeitherWaitsForWorkNorBreaksACapture) {
  set_variable("FAKE_CUDA_PEER_WRITES", 0);
  start();
  Gate near(streams[0]);
  Gate far(streams[1]);
  CUstream captured = new_stream(0);
  begin_capture(captured);
  EXPECT_EQ(unipool_adapter_open_to_peer(0, 1), UNIPOOL_UNSUPPORTED);
  on_other_thread([] { EXPECT_EQ(unipool_adapter_open_to_peer(1, 0), UNIPOOL_UNSUPPORTED); });
  MUST(cuGraphExecDestroy(end_capture(captured)));
  EXPECT_TRUE(near.holds() && far.holds());
  EXPECT_EQ(fake_cuda_waits(), 0U);
}

class OneOfTwoGpus : public TwoGpus, public testing::WithParamInterface<int> {};
INSTANTIATE_TEST_SUITE_P(Each, OneOfTwoGpus, testing::Values(0, 1));

TEST_P(OneOfTwoGpus, TheCheckIsGivenUpIfItIsQueuedBehindTheProgram) {
  set_variable("FAKE_CUDA_FILLS_WAIT", 1 << GetParam());
  start();
  Gate collective(streams[GetParam()]);
  MUST(unipool_adapter_open_to_peer(0, 1));
  void *next = alloc(100 * kMiB, streams[0], 0);
  MUST(fake_cuda_kernel(address(next), 0, 100 * kMiB, streams[0]));
  EXPECT_TRUE(collective.holds());
  EXPECT_EQ(fake_cuda_waits(), 0U);
  collective.open();
  release(next, streams[0]);
  expect_nothing_left();
}

TEST_F(TwoGpus, MappedPagesLoseNoWrites) {
  set_variable("FAKE_CUDA_PEER_WRITES", 0);
  setenv("UNIPOOL_POOL", "mapped", 1);
  start();
  EXPECT_EQ(written_from_afar(alloc(40 * kMiB, streams[0], 0)), 7U);
  EXPECT_EQ(written_from_afar(blocks[0]), 7U);
}

TEST_F(TwoGpus, PagesThatAPeerStillWritesAreNeitherReusedNorUnmapped) {
  setenv("UNIPOOL_POOL", "mapped", 1);
  start();
  void *ptr = alloc(100 * kMiB, streams[0], 0);
  Gate slow(streams[1]);
  MUST(fake_cuda_kernel(address(ptr), 0, 100 * kMiB, streams[1]));
  drop(ptr);
  CUstream other = new_stream();
  void *next = alloc(120 * kMiB, other, 0);
  MUST(fake_cuda_kernel(address(next), 0, 120 * kMiB, other));
  EXPECT_GE(stats(0).reserved, 220 * kMiB);
  EXPECT_EQ(fake_cuda_calls("cuMemUnmap") + fake_cuda_waits(), 0U);
  slow.open();
  release(next, other);
  expect_nothing_left();
}

class TwoGpusOnEachSource : public TwoGpus, public testing::WithParamInterface<const char *> {};
INSTANTIATE_TEST_SUITE_P(Each, TwoGpusOnEachSource, testing::Values("auto", "mapped", "plain"));

TEST_P(TwoGpusOnEachSource, WithoutPeerAccessACopyMustNameTheDevicesUnlessTheMemoryIsPlain) {
  set_variable("FAKE_CUDA_PEERS", 0);
  setenv("UNIPOOL_POOL", GetParam(), 1);
  start();
  MUST(unipool_adapter_open_to_peer(1, 0));
  put(blocks[0], 7, streams[0]);
  EXPECT_EQ(cuMemcpyAsync(address(blocks[1]), address(blocks[0]), 4, streams[0]) == CUDA_SUCCESS,
            std::string(GetParam()) == "plain");
  MUST(cuMemcpyPeerAsync(address(blocks[1]), contexts[1], address(blocks[0]), contexts[0], 4,
                         streams[0]));
  EXPECT_EQ(get(blocks[1], streams[0]), 7U);
}

}  // namespace
