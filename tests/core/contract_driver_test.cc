// Facts about the driver that the core rests on. They must hold on the stand-in and on a real GPU.
#include "tests/core/support.h"

namespace {

using namespace support;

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

  CUmemoryPool pool = nullptr;
  CUevent event = nullptr;
  CUdeviceptr ptr = 0;
  size_t total = 0;
};

TEST_F(Driver, ReservesInStepsOf32MiB) {
  take_and_free(4);
  EXPECT_EQ(reserved(), 32 * kMiB);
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

TEST_F(Driver, AFailedRequestLeavesTheCardReservedUntilATrim) {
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

TEST_F(Driver, AContextsEventCoversADestroyedStream) {
  Gate gate(a);
  MUST(cuStreamDestroy_v2(a));
  MUST(cuCtxRecordEvent(context, event));
  EXPECT_EQ(cuEventQuery(event), CUDA_ERROR_NOT_READY);
  gate.open();
  EXPECT_EQ(cuEventSynchronize(event), CUDA_SUCCESS);
}

TEST_F(Driver, AStreamsIdOrAContextsEventBreaksACapture) {
  unsigned long long id = 0;
  begin_capture(a);
  EXPECT_NE(cuStreamGetId(a, &id), CUDA_SUCCESS);
  EXPECT_FALSE(capture_survives());
  begin_capture(a);
  EXPECT_NE(cuCtxRecordEvent(context, event), CUDA_SUCCESS);
  EXPECT_FALSE(capture_survives());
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
}

TEST_F(Driver, TheLegacyStreamReportsABlockingStreamsCapture) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  a = new_stream(0);
  begin_capture(a);
  EXPECT_EQ(cuStreamIsCapturing(nullptr, &status), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  EXPECT_TRUE(capture_survives());
}

}  // namespace
