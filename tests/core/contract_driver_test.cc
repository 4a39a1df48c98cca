// Facts about the driver that the core rests on. They must hold on the fake driver and on a real
// one.
#include <algorithm>
#include <cstring>
#include <set>

#include "tests/core/support.h"

namespace {

using namespace support;

enum { kGlobal, kThreadLocal, kRelaxed };
constexpr auto kWhileHeld = 200ms;

void set_thread_mode(int mode) {
  auto exchanged = static_cast<CUstreamCaptureMode>(mode);
  MUST(cuThreadExchangeStreamCaptureMode(&exchanged));
}

// Makes a texture object and destroys it, and gives the number that it had.
CUtexObject passing_texture(CUdeviceptr memory) {
  CUDA_RESOURCE_DESC resource;
  memset(&resource, 0, sizeof resource);
  resource.resType = CU_RESOURCE_TYPE_LINEAR;
  resource.res.linear = {memory, CU_AD_FORMAT_UNSIGNED_INT8, 1, 512};
  CUDA_TEXTURE_DESC texture = {};
  CUtexObject number = 0;
  MUST(cuTexObjectCreate(&number, &resource, &texture, nullptr));
  MUST(cuTexObjectDestroy(number));
  return number;
}

template <typename Parameters>
bool mentions(const Parameters &parameters, CUdeviceptr address) {
  return std::count(std::begin(parameters.words), std::end(parameters.words), address) > 0;
}

class Driver : public OnDevice {
 protected:
  Driver() {
    uint64_t keep_all = UINT64_MAX;
    MUST(cuDeviceGetDefaultMemPool(&pool, 0));
    MUST(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keep_all));
    MUST(cuDeviceTotalMem_v2(&total, 0));
    MUST(cuEventCreate(&event, 0));
  }

  void take_and_free(size_t size) {
    MUST(cuMemAllocFromPoolAsync(&ptr, size, pool, a));
    MUST(cuMemsetD32Async(ptr, 1, 1, a));
    MUST(cuMemFreeAsync(ptr, a));
  }

  uint64_t reserved() {
    uint64_t bytes = 0;
    MUST(cuMemPoolGetAttribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &bytes));
    return bytes;
  }

  uint64_t reserved_after_trim() {
    MUST(cuMemPoolTrimTo(pool, 0));
    return reserved();
  }

  bool capture_survives() {
    CUgraph graph = nullptr;
    return cuStreamEndCapture(a, &graph) == CUDA_SUCCESS && !cuGraphDestroy(graph);
  }

  std::future<CUresult> in_background(const std::function<CUresult()> &call) {
    return std::async(std::launch::async, [this, call] {
      MUST(cuCtxSetCurrent(context));
      return call();
    });
  }

  // A marker is a texture's number. Where that fails, a plain free synchronizes the device.
  void expect_marker_and_free_wait_for(Gate &gate) {
    CUtexObject first = passing_texture(anchor);
    for (int tries = 0; tries < 8; tries++) EXPECT_GT(passing_texture(anchor), first);
    auto freed = in_background([&] {
      set_thread_mode(kRelaxed);
      return cuMemFree_v2(token);
    });
    EXPECT_EQ(freed.wait_for(kWhileHeld), std::future_status::timeout);
    gate.open();
    EXPECT_EQ(freed.get(), CUDA_SUCCESS);
    EXPECT_TRUE(comes_back(first));
  }

  bool comes_back(CUtexObject number) {
    return eventually(
        [&, back = false]() mutable { return back = back || passing_texture(anchor) == number; });
  }

  // The first texture may set things up, and wait.
  void prepare_marker() {
    anchor = plain_block();
    token = plain_block();
    passing_texture(anchor);
    MUST(cuCtxSynchronize());
  }

  CUdeviceptr anchor = 0;
  CUdeviceptr token = 0;
  CUmemoryPool pool = nullptr;
  CUevent event = nullptr;
  CUdeviceptr ptr = 0;
  size_t total = 0;
};

TEST_F(Driver, ReservesInStepsOf32MiB) {
  take_and_free(4);
  EXPECT_EQ(reserved(), 32 * kMiB);
  take_and_free(70 * kMiB);
  EXPECT_EQ(reserved() % (32 * kMiB), 0U);
  MUST(cuStreamSynchronize(a));
  MUST(cuMemPoolTrimTo(pool, 40 * kMiB));
  EXPECT_EQ(reserved() % (32 * kMiB), 0U);
}

TEST_F(Driver, GivesADestroyedStreamsHandleToTheNextWithANewId) {
  unsigned long long before = 0;
  unsigned long long after = 0;
  MUST(cuStreamGetId(a, &before));
  MUST(cuStreamDestroy_v2(a));
  ASSERT_EQ(new_stream(), a);
  MUST(cuStreamGetId(a, &after));
  EXPECT_NE(before, after);
}

TEST_F(Driver, AFailedRequestLeavesTheDeviceReservedUntilATrim) {
  EXPECT_EQ(cuMemAllocFromPoolAsync(&ptr, total + 64 * kMiB, pool, a), CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_GT(reserved(), total / 2);
  EXPECT_EQ(reserved_after_trim(), 0U);
}

TEST_F(Driver, TrimsOnlyAfterASynchronizationAndNotAfterAQuery) {
  take_and_free(64 * kMiB);
  MUST(cuEventRecord(event, a));
  ASSERT_TRUE(eventually([&] { return cuEventQuery(event) == CUDA_SUCCESS; }));
  EXPECT_EQ(reserved_after_trim(), 64 * kMiB);
  MUST(cuEventSynchronize(event));
  EXPECT_EQ(reserved_after_trim(), 0U);
}

TEST_F(Driver, LendsIdleMemoryToPlainAllocationsOnlyAfterASynchronization) {
  take_and_free(total / 10 * 6);
  EXPECT_EQ(cuMemAlloc_v2(&ptr, total / 10 * 6), CUDA_ERROR_OUT_OF_MEMORY);
  MUST(cuStreamSynchronize(a));
  EXPECT_EQ(cuMemAlloc_v2(&ptr, total / 10 * 6), CUDA_SUCCESS);
}

TEST_F(Driver, PlacesBlocksSideBySideAndMergesTheirHoles) {
  CUdeviceptr blocks[3] = {};
  for (CUdeviceptr &block : blocks) MUST(cuMemAllocFromPoolAsync(&block, 8 * kMiB, pool, a));
  EXPECT_EQ(blocks[0] % (32 * kMiB), 0U);
  ASSERT_EQ(blocks[1], blocks[0] + 8 * kMiB);
  EXPECT_EQ(cuMemsetD8Async(blocks[1] - 4, 0, 8, a), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(cuMemcpyDtoDAsync_v2(blocks[2], blocks[1] - 4, 8, a), CUDA_ERROR_INVALID_VALUE);
  MUST(cuMemFreeAsync(blocks[0], a));
  MUST(cuMemFreeAsync(blocks[1], a));
  MUST(cuMemAllocFromPoolAsync(&ptr, 16 * kMiB, pool, a));
  EXPECT_EQ(ptr, blocks[0]);
}

TEST_F(Driver, RemapsWholeFreeGranulesBeforeItGrows) {
  CUdeviceptr blocks[4] = {};
  for (CUdeviceptr &block : blocks) MUST(cuMemAllocFromPoolAsync(&block, 64 * kMiB, pool, a));
  MUST(cuMemFreeAsync(blocks[0], a));
  MUST(cuMemFreeAsync(blocks[2], a));
  MUST(cuStreamSynchronize(a));
  MUST(cuMemAllocFromPoolAsync(&ptr, 128 * kMiB, pool, a));
  EXPECT_EQ(reserved(), 256 * kMiB);
}

TEST_F(Driver, AStreamOfOnlyAllocationsAndFreesIsNeverBusy) {
  MUST(cuMemAllocFromPoolAsync(&ptr, kMiB, pool, a));
  Gate gate(b);
  MUST(cuMemFreeAsync(ptr, a));
  MUST(cuMemAllocFromPoolAsync(&ptr, kMiB, pool, a));
  EXPECT_EQ(cuStreamQuery(a), CUDA_SUCCESS);
  EXPECT_EQ(cuStreamSynchronize(a), CUDA_SUCCESS);
  EXPECT_EQ(cuStreamQuery(b), CUDA_ERROR_NOT_READY);
  EXPECT_TRUE(gate.holds());
}

TEST_F(Driver, ATexturesNumberStaysAwayBehindAHeldStreamAndComesBackFromAnIdleDevice) {
  prepare_marker();
  EXPECT_TRUE(comes_back(passing_texture(anchor)));
  Gate gate(a);
  std::set<CUtexObject> numbers;
  for (int tries = 0; tries < 16; tries++) {
    EXPECT_TRUE(numbers.insert(passing_texture(anchor)).second);
    std::this_thread::sleep_for(1ms);
  }
  EXPECT_TRUE(gate.holds());
  gate.open();
  EXPECT_TRUE(eventually([&, back = false]() mutable {
    return back = back || numbers.count(passing_texture(anchor));
  }));
}

TEST_F(Driver, MarkersAndPlainFreesWaitForADestroyedStream) {
  prepare_marker();
  Gate gate(a);
  MUST(cuStreamDestroy_v2(a));
  expect_marker_and_free_wait_for(gate);
}

TEST_F(Driver, MarkersAndPlainFreesWaitForWorkFromBeforeACaptureAndDoNotBreakIt) {
  prepare_marker();
  Gate gate(a);
  begin_capture(a);
  set_thread_mode(kRelaxed);
  expect_marker_and_free_wait_for(gate);
  EXPECT_TRUE(capture_survives());
}

TEST_F(Driver, MarkersAndPlainFreesWaitForAGreenContext) {
  prepare_marker();
  MUST(cuCtxSetCurrent(green_context(0)));
  Gate gate(nullptr);
  MUST(cuCtxSetCurrent(context));
  expect_marker_and_free_wait_for(gate);
}

TEST_F(Driver, APlainFreeDoesNotWaitForAnotherContext) {
  token = plain_block();
  CUcontext second = nullptr;
  MUST(cuCtxCreate_v2(&second, 0, 0));
  Gate gate(nullptr);
  MUST(cuCtxSetCurrent(context));
  MUST(cuMemFree_v2(token));
  EXPECT_TRUE(gate.holds());
}

TEST_F(Driver, AWaitingPlainFreeHoldsUpOtherThreads) {
  token = plain_block();
  Gate gate(a);
  auto freed = in_background([&] { return cuMemFree_v2(token); });
  EXPECT_EQ(freed.wait_for(kWhileHeld), std::future_status::timeout);
  auto recorded = in_background([&] { return cuEventRecord(event, b); });
  EXPECT_EQ(recorded.wait_for(kWhileHeld), std::future_status::timeout);
  gate.open();
  EXPECT_EQ(recorded.get(), CUDA_SUCCESS);
}

TEST_F(Driver, AGreenContextHasItsOwnIdAndDefaultStreamButNoPlainMemory) {
  CUcontext green = green_context(0);
  unsigned long long ids[4] = {};
  MUST(cuCtxGetId(context, &ids[0]));
  MUST(cuCtxGetId(green, &ids[1]));
  MUST(cuStreamGetId(nullptr, &ids[2]));
  MUST(cuCtxSetCurrent(green));
  MUST(cuStreamGetId(nullptr, &ids[3]));
  EXPECT_NE(ids[0], ids[1]);
  EXPECT_NE(ids[2], ids[3]);
  CUcontext named = nullptr;
  MUST(cuStreamGetCtx(nullptr, &named));
  EXPECT_EQ(named, green);
  CUdevice device = -1;
  MUST(cuCtxGetDevice(&device));
  EXPECT_EQ(device, 0);
  EXPECT_EQ(cuEventRecord(event, nullptr), CUDA_SUCCESS);
  MUST(cuPointerGetAttribute(&named, CU_POINTER_ATTRIBUTE_CONTEXT, plain_block()));
  EXPECT_EQ(named, context);
}

TEST_F(Driver, PlainMemoryDiesWithItsContextAndPoolMemoryDoesNot) {
  CUcontext second = nullptr;
  MUST(cuCtxCreate_v2(&second, 0, 0));
  token = plain_block();
  MUST(cuMemAllocFromPoolAsync(&ptr, kMiB, pool, nullptr));
  MUST(cuMemsetD32Async(ptr, 7, 1, nullptr));
  MUST(cuStreamSynchronize(nullptr));
  unsigned long long id = 0;
  EXPECT_EQ(cuPointerGetAttribute(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID, token), CUDA_SUCCESS);
  MUST(cuCtxDestroy_v2(second));
  EXPECT_EQ(cuPointerGetAttribute(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID, token),
            CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(get(reinterpret_cast<void *>(ptr), a), 7U);
}

TEST_F(Driver, AHostFunctionCannotAskForItsContext) {
  CUresult result = CUDA_SUCCESS;
  auto ask = [](void *answer) {
    set_thread_mode(kGlobal);
    CUcontext current = nullptr;
    *static_cast<CUresult *>(answer) = cuCtxGetCurrent(&current);
  };
  MUST(cuLaunchHostFunc(a, ask, &result));
  MUST(cuStreamSynchronize(a));
  EXPECT_EQ(result, CUDA_ERROR_NOT_PERMITTED);
}

TEST_F(Driver, ACapturesModeSaysWhichThreadsCanBreakIt) {
  for (int mode : {kGlobal, kThreadLocal, kRelaxed}) {
    MUST(cuStreamBeginCapture_v2(a, mode));
    in_background([&] { return cuMemAlloc_v2(&ptr, kKiB); }).wait();
    EXPECT_EQ(capture_survives(), mode != kGlobal);
    MUST(cuStreamBeginCapture_v2(a, mode));
    cuMemAlloc_v2(&ptr, kKiB);
    EXPECT_EQ(capture_survives(), mode == kRelaxed);
  }
}

TEST_F(Driver, WaitingForTheContextBreaksACaptureInAnyMode) {
  set_thread_mode(kRelaxed);
  MUST(cuStreamBeginCapture_v2(a, kRelaxed));
  EXPECT_NE(cuCtxSynchronize(), CUDA_SUCCESS);
  EXPECT_FALSE(capture_survives());
}

TEST_F(Driver, AStreamsIdBreaksItsCapture) {
  unsigned long long id = 0;
  begin_capture(a);
  EXPECT_NE(cuStreamGetId(a, &id), CUDA_SUCCESS);
  EXPECT_FALSE(capture_survives());
}

TEST_F(Driver, TheNodesOfAnOpenCaptureShowTheirAddresses) {
  CUdeviceptr from = plain_block();
  CUdeviceptr to = plain_block();
  begin_capture(a);
  MUST(cuMemsetD32Async(from, 1, 1, a));
  MUST(cuMemcpyDtoDAsync_v2(to, from, 4, a));
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  CUgraph graph = nullptr;
  MUST(cuStreamGetCaptureInfo_v2(a, &status, nullptr, &graph, nullptr, nullptr));
  CUgraphNode nodes[3] = {};
  size_t count = std::size(nodes);
  MUST(cuGraphGetNodes(graph, nodes, &count));
  ASSERT_EQ(count, 2U);
  CUgraphNodeType type = CU_GRAPH_NODE_TYPE_EMPTY;
  MUST(cuGraphNodeGetType(nodes[0], &type));
  if (type != CU_GRAPH_NODE_TYPE_MEMSET) std::swap(nodes[0], nodes[1]);
  CUDA_MEMSET_NODE_PARAMS fill = {};
  CUDA_MEMCPY3D copied = {};
  MUST(cuGraphMemsetNodeGetParams(nodes[0], &fill));
  MUST(cuGraphMemcpyNodeGetParams(nodes[1], &copied));
  EXPECT_TRUE(mentions(fill, from) && mentions(copied, from) && mentions(copied, to));
  EXPECT_TRUE(capture_survives());
}

TEST_F(Driver, ReadingThePoolBreaksACaptureUnlessTheThreadIsRelaxed) {
  uint64_t bytes = 0;
  begin_capture(a);
  cuMemPoolGetAttribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &bytes);
  EXPECT_FALSE(capture_survives());
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  MUST(cuThreadExchangeStreamCaptureMode(&mode));
  begin_capture(a);
  reserved();
  EXPECT_TRUE(capture_survives());
}

TEST_F(Driver, TimingACapturedEventTellsWhetherTheCaptureIsOpen) {
  float elapsed = 0;
  begin_capture(a);
  MUST(cuEventRecord(event, a));
  EXPECT_EQ(cuEventElapsedTime(&elapsed, event, event), CUDA_ERROR_CAPTURED_EVENT);
  EXPECT_TRUE(capture_survives());
  EXPECT_NE(cuEventElapsedTime(&elapsed, event, event), CUDA_ERROR_CAPTURED_EVENT);
  begin_capture(a);
  MUST(cuEventRecord(event, a));
  EXPECT_NE(cuStreamSynchronize(a), CUDA_SUCCESS);
  EXPECT_EQ(cuEventElapsedTime(&elapsed, event, event), CUDA_ERROR_INVALID_VALUE);
  EXPECT_FALSE(capture_survives());
}

TEST_F(Driver, TheLegacyStreamReportsABlockingStreamsCapture) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  a = new_stream(0);
  begin_capture(a);
  EXPECT_EQ(cuStreamIsCapturing(nullptr, &status), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  EXPECT_TRUE(capture_survives());
}

}  // namespace
