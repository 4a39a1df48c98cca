// No memory is reused before its last use. Runs on the fake driver and on a real GPU.
#include <unipool/hooks.h>

#include <vector>

#include "tests/core/support.h"

namespace {

using namespace support;

// Each case runs with a small block and with a large one.
class Ordering : public OnDevice, public testing::WithParamInterface<double> {
 protected:
  // A stream cache's first free takes the slow path, which would leave the fast one untested.
  Ordering() {
    for (CUstream stream : {a, b}) release(alloc(size, stream), stream);
    MUST(cuCtxSynchronize());
  }

  void *filled_on(CUstream stream) {
    void *ptr = alloc(size, stream);
    put(ptr, 7, stream);
    return ptr;
  }

  void read_slowly(void *ptr, CUstream stream) {
    gate = std::make_unique<Gate>(stream, 150ms);
    copy(seen, ptr, stream);
  }

  void overwrite_from(CUstream stream) {
    for (int i = 0; i < 3; i++) {
      others.push_back(alloc(size, stream));
      put(others.back(), 9, stream);
    }
  }

  void TearDown() override {
    MUST(cuCtxSynchronize());
    EXPECT_EQ(get(seen, nullptr), 7U);
    for (void *ptr : others) release(ptr);
    release(seen);
    expect_nothing_held();
  }

  size_t size = GetParam() > 0 ? share(GetParam()) : 4 * kKiB;
  void *seen = alloc(4);
  std::vector<void *> others;
  std::unique_ptr<Gate> gate;
};

INSTANTIATE_TEST_SUITE_P(Sizes, Ordering, testing::Values(0.0, 0.05));

// What programs count on from the frameworks' own allocators: nobody else gets the block of a
// stream that waits for an undeclared reader only when it needs the memory again.
class UndeclaredReader : public Ordering {
 protected:
  void *read_on_b_and_drop(CUstream current) {
    void *ptr = filled_on(a);
    order_after(b, a);
    read_slowly(ptr, b);
    drop(ptr, current);
    return ptr;
  }

  CUstream third = new_stream();
};

INSTANTIATE_TEST_SUITE_P(Sizes, UndeclaredReader, testing::Values(0.0, 0.05));

TEST_P(UndeclaredReader, IsSafeFromOtherStreamsAndTheOwnerGetsItsBlockBack) {
  void *ptr = read_on_b_and_drop(third);
  overwrite_from(third);
  others.push_back(alloc(size, a));
  EXPECT_TRUE(others.back() == ptr || !gate->holds());
  order_after(a, b);
  put(others.back(), 9, a);
}

TEST_P(UndeclaredReader, IsSafeFromAnotherOwnerOnTheSameStream) {
  unipool_owner owner = 0;
  MUST(unipool_get_owner(&owner, "second"));
  read_on_b_and_drop(a);
  MUST(unipool_alloc_as(&others.emplace_back(), size, 0, a, owner));
  put(others.back(), 9, a);
}

TEST_P(UndeclaredReader, IsSafeFromTheOwnersRequestsOfTheOtherKind) {
  read_on_b_and_drop(nullptr);
  size = size < kMiB ? 2 * kMiB : kKiB;
  overwrite_from(a);
}

TEST_P(UndeclaredReader, IsSafeFromTheDriversOwnReuse) {
  MUST(wrap_set_option("cache", "off"));
  read_on_b_and_drop(a);
  CUdeviceptr theirs = 0;
  MUST(cuMemAllocAsync(&theirs, size, a));
  MUST(cuMemsetD32Async(theirs, 9, 1, a));
  MUST(cuMemFreeAsync(theirs, a));
}

TEST_P(UndeclaredReader, IsSafeFromATrim) {
  read_on_b_and_drop(b);
  MUST(wrap_trim(0));
  overwrite_from(third);
}

TEST_P(Ordering, AnotherContextsDefaultStreamIsAnotherStream) {
  CUcontext second = nullptr;
  MUST(cuCtxCreate_v2(&second, 0, 0));
  void *ptr = filled_on(nullptr);
  read_slowly(ptr, nullptr);
  drop(ptr);
  MUST(cuCtxPopCurrent_v2(&second));
  overwrite_from(nullptr);
  MUST(wrap_trim(0));
  overwrite_from(a);
  MUST(cuCtxPushCurrent_v2(second));
  MUST(cuCtxSynchronize());
  MUST(cuCtxPopCurrent_v2(&second));
  MUST(cuCtxDestroy_v2(second));
}

TEST_P(Ordering, AFreeInAStreamsCallbackIsNotLost) {
  void *ptr = alloc_as(UNIPOOL_STREAM_PERMANENT, size, a);
  put(ptr, 7, a);
  order_after(b, a);
  MUST(unipool_adapter_record(ptr, b, 0, UNIPOOL_STREAM_PERMANENT));
  read_slowly(ptr, b);
  MUST(cuLaunchHostFunc(
      a, [](void *block) { release(block); }, ptr));
  MUST(cuStreamSynchronize(a));
  EXPECT_EQ(stats().allocated, 4U);
  overwrite_from(a);
}

TEST_P(Ordering, ABlockWaitsOnlyForTheStreamsThatUsedIt) {
  CUstream slow = new_stream();
  void *stuck = filled_on(a);
  order_after(slow, a);
  gate = std::make_unique<Gate>(slow);
  MUST(unipool_adapter_record(stuck, slow, 0, UNIPOOL_STREAM_PERMANENT));
  drop(stuck);
  for (int step = 0; step < 30; step++) {
    void *ptr = filled_on(a);
    order_after(b, a);
    copy(seen, ptr, b);
    MUST(unipool_adapter_record(ptr, b, 0, UNIPOOL_STREAM_PERMANENT));
    drop(ptr);
    MUST(cuStreamSynchronize(b));
    ASSERT_TRUE(eventually([&] { return stats().pending == size; }));
  }
  EXPECT_TRUE(gate->holds());
  gate->open();
}

TEST_P(Ordering, AnotherStreamDoesNotGetABusyBlock) {
  void *ptr = filled_on(a);
  read_slowly(ptr, a);
  release(ptr, a);
  overwrite_from(b);
}

TEST_P(Ordering, ARecordedStreamsReadSeesTheOldData) {
  void *ptr = filled_on(a);
  order_after(b, a);
  MUST(wrap_record_stream(ptr, b));
  read_slowly(ptr, b);
  release(ptr, a);
  overwrite_from(a);
  overwrite_from(nullptr);
}

TEST_P(Ordering, AnAdaptersRecordedStreamIsWaitedForByEvent) {
  void *ptr = alloc_as(UNIPOOL_STREAM_PERMANENT, size, a);
  put(ptr, 7, a);
  order_after(b, a);
  MUST(unipool_adapter_record(ptr, b, 0, UNIPOOL_STREAM_PERMANENT));
  read_slowly(ptr, b);
  MUST(unipool_adapter_free(ptr, UNIPOOL_NO_STREAM, nullptr));
  overwrite_from(a);
  MUST(cuStreamSynchronize(b));
  EXPECT_EQ(stats().pending, 0U);
}

TEST_P(Ordering, ARecordedStreamMayBeDestroyedBeforeTheFree) {
  void *ptr = filled_on(a);
  order_after(b, a);
  read_slowly(ptr, b);
  MUST(wrap_record_stream(ptr, b));
  MUST(cuStreamDestroy_v2(b));
  release(ptr, a);
  overwrite_from(a);
}

TEST_P(Ordering, AFreeOnAnotherStreamWaitsForTheAllocatingOne) {
  void *ptr = filled_on(a);
  read_slowly(ptr, a);
  release(ptr, b);
  overwrite_from(b);
}

TEST_P(Ordering, AReusedHandleDoesNotGetTheDeadStreamsBlocks) {
  void *ptr = filled_on(a);
  read_slowly(ptr, a);
  release(ptr, a);
  MUST(cuStreamDestroy_v2(a));
  overwrite_from(new_stream());
}

TEST_P(Ordering, FreeFromAnotherThreadAfterTheStreamIsGone) {
  release(alloc(size, a), a);
  void *ptr = filled_on(a);
  read_slowly(ptr, a);
  MUST(cuStreamDestroy_v2(a));
  CUstream successor = new_stream();
  on_other_thread([&] { release(ptr, successor); });
  overwrite_from(successor);
}

TEST_P(Ordering, EachThreadHasItsOwnPerThreadStream) {
  on_other_thread([&] {
    use_device();
    void *ptr = filled_on(CU_STREAM_PER_THREAD);
    read_slowly(ptr, CU_STREAM_PER_THREAD);
    release(ptr, CU_STREAM_PER_THREAD);
  });
  overwrite_from(CU_STREAM_PER_THREAD);
}

TEST_P(Ordering, APerThreadBlockFreedByAnotherThread) {
  void *ptr = filled_on(CU_STREAM_PER_THREAD);
  read_slowly(ptr, CU_STREAM_PER_THREAD);
  on_other_thread([&] {
    use_device();
    release(ptr, CU_STREAM_PER_THREAD);
    overwrite_from(CU_STREAM_PER_THREAD);
  });
}

TEST_P(Ordering, HooksWithNoStreamAreSafeOnEveryStream) {
  void *earlier = filled_on(b);
  release(earlier, b);
  void *first = unipool_onnxruntime_alloc(size);
  void *second = unipool_cupy_alloc(nullptr, size, 0);
  put(first, 7, a);
  copy(second, first, a);
  read_slowly(second, a);
  unipool_onnxruntime_free(first);
  unipool_cupy_free(nullptr, second, 0);
  void *next = unipool_onnxruntime_alloc(size);
  put(next, 9, b);
  others.push_back(next);
  overwrite_from(b);
}

TEST_P(Ordering, TheHandlerPairIsStreamOrdered) {
  void *ptr = nullptr;
  MUST(unipool_handler_alloc(nullptr, &ptr, size, a));
  put(ptr, 7, a);
  read_slowly(ptr, a);
  MUST(unipool_handler_free(nullptr, ptr, 1, a));
  overwrite_from(b);
}

TEST_P(Ordering, ATrimWaitsForCachedBlocks) {
  void *ptr = filled_on(a);
  read_slowly(ptr, a);
  release(ptr, a);
  unipool_empty_cache();
  overwrite_from(b);
}

class Graphs : public OnDevice {
 protected:
  static void expect_released_with(CUgraphExec exec) {
    MUST(cuCtxSynchronize());
    MUST(cuGraphExecDestroy(exec));
    EXPECT_TRUE(eventually([] { return !wrap_trim(0) && stats().pending == 0; }));
    expect_nothing_held();
  }
};

TEST_F(Graphs, ReplaysStayExactWhileOthersAllocate) {
  void *older = alloc(kKiB, a);
  put(older, 5, a);
  release(alloc(kKiB, a), a);

  begin_capture(a);
  void *temporary = alloc(kKiB, a);
  copy(temporary, older, a);
  release(older, a);
  order_after(b, a);
  void *output = alloc(kKiB, b);
  copy(output, temporary, b);
  order_after(a, b);
  release(temporary, a);
  CUgraphExec exec = end_capture(a);

  uint64_t used = 0;
  for (unsigned replay = 0; replay < 1000; replay++) {
    void *others[] = {alloc(kKiB, a), alloc(kKiB, a), alloc(kKiB, a)};
    for (void *other : others) put(other, 100 + replay, a);
    put(output, 0, a);
    MUST(cuGraphLaunch(exec, a));
    ASSERT_EQ(get(output, a), 5U);
    for (void *other : others) {
      ASSERT_EQ(get(other, a), 100 + replay);
      release(other, a);
    }
    if (replay == 0) used = stats().used;
  }
  EXPECT_EQ(stats().used, used);
  release(output, a);
  MUST(wrap_trim(0));
  EXPECT_EQ(stats().pending, 3 * kKiB);
  expect_released_with(exec);
}

TEST_F(Graphs, ACaptureReusesItsOwnTemporaries) {
  begin_capture(a);
  for (int i = 0; i < 100; i++) {
    void *temporary = alloc(kMiB, a);
    put(temporary, i, a);
    release(temporary, a);
  }
  CUgraphExec exec = end_capture(a);
  EXPECT_EQ(stats().pending, kMiB);
  MUST(cuGraphLaunch(exec, a));
  expect_released_with(exec);
}

TEST_F(Graphs, OtherWorkLeavesAKnownCaptureIntact) {
  void *foreign = alloc(share(0.05), b);
  begin_capture(a);
  void *ptr = alloc(kKiB, a);
  put(ptr, 3, a);
  on_other_thread([&] {
    release(foreign);
    MUST(wrap_trim(0));
    EXPECT_EQ(wrap_alloc(stats().device_total, 0, b).status, UNIPOOL_OUT_OF_MEMORY);
  });
  CUgraphExec exec = end_capture(a);
  MUST(cuGraphLaunch(exec, a));
  EXPECT_EQ(get(ptr, a), 3U);
  release(ptr, a);
  expect_released_with(exec);
}

TEST_F(Graphs, ACaptureThatWeHaveNotSeenSurvivesEveryMarkerAndWait) {
  for (unsigned flags : {0U, unsigned{CU_STREAM_NON_BLOCKING}}) {
    CUstream unseen = new_stream(flags);
    begin_capture(unseen);
    cycle(1, share(0.6), b);
    cycle(1, share(0.6), nullptr);
    unipool_onnxruntime_free(unipool_onnxruntime_alloc(share(0.1)));
    void *held = alloc(share(0.6), b);
    EXPECT_EQ(wrap_alloc(share(0.6), 0, b).status, UNIPOOL_OUT_OF_MEMORY);
    release(held, b);
    expect_nothing_held();
    MUST(cuGraphExecDestroy(end_capture(unseen)));
  }
}

TEST_F(Graphs, ADroppedBlockIsHeldOnlyIfTheGraphUsesIt) {
  char *used = static_cast<char *>(alloc(2 * kMiB));
  void *unrelated = alloc(share(0.1));
  void *output = alloc(kKiB);
  MUST(cuCtxSynchronize());
  begin_capture(a);
  copy(output, used + kMiB, a);
  drop(used, a);
  drop(unrelated, a);
  CUgraphExec exec = end_capture(a);
  MUST(wrap_trim(0));
  EXPECT_EQ(stats().pending, 2 * kMiB);
  EXPECT_LT(stats().reserved, share(0.1));
  release(output);
  expect_released_with(exec);
}

TEST_F(Graphs, ADeadGraphsMemoryReachesTheDriverWithNoFurtherCall) {
  begin_capture(a);
  cycle(1, share(0.2), a);
  MUST(cuGraphExecDestroy(end_capture(a)));
  EXPECT_TRUE(eventually([] { return stats().used == 0; }));
}

TEST_F(Graphs, AFailedCaptureEnds) {
  begin_capture(a);
  cycle(1, share(0.1), a);
  EXPECT_NE(cuStreamSynchronize(a), CUDA_SUCCESS);
  cycle(1, share(0.1), a);
  CUgraph graph = nullptr;
  EXPECT_NE(cuStreamEndCapture(a, &graph), CUDA_SUCCESS);
  EXPECT_TRUE(eventually([] { return !wrap_trim(0) && stats().reserved == 0; }));
}

TEST_F(Graphs, NoQuestionOrSettingBreaksACapture) {
  unipool_pool pool = nullptr;
  unipool_owner_stats owner;
  begin_capture(a);
  void *ptr = alloc(kKiB, b);
  EXPECT_GT(unipool_adapter_idle_bytes(0), 0U);
  MUST(unipool_get_pool(&pool, 0));
  MUST(unipool_reset_peaks(0));
  MUST(wrap_owner_stats(&owner, 0, "c"));
  MUST(wrap_set_option("limit", "50%"));
  release(ptr, b);
  expect_released_with(end_capture(a));
}

TEST_F(Graphs, TheLegacyStreamIsLeftAloneWhileABlockingStreamCaptures) {
  CUstream blocking = new_stream(0);
  void *older = alloc(share(0.05));
  begin_capture(blocking);
  release(older);
  release(alloc(kMiB));
  expect_released_with(end_capture(blocking));
}

}  // namespace
