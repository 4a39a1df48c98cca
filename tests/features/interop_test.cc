// Lent blocks. The fake driver aborts on a write that is not ordered after a borrower's read, and
// on any use of a destroyed stream.
#include "lib/features/interop/borrow.h"

#include <set>

#include "lib/intercept/route.h"
#include "tests/core/support.h"
#include "tests/fake_driver/control.h"

namespace {

using namespace support;

constexpr size_t kSize = 16 * kMiB;

unipool_owner owner_named(const char *name) {
  unipool_owner owner = 0;
  MUST(unipool_get_owner(&owner, name));
  return owner;
}

// The lender allocates on `a`, and the borrower mostly works on `b`.
class Borrow : public OnDevice {
 protected:
  unipool_owner lender = owner_named("lender");
  unipool_owner borrower = owner_named("borrower");

  static char *take(unipool_owner owner, CUstream stream, size_t size = kSize) {
    void *ptr = nullptr;
    MUST(unipool_alloc_as(&ptr, size, 0, stream, owner));
    MUST(fake_cuda_kernel(address(ptr), 0, size, stream));
    return static_cast<char *>(ptr);
  }

  static void read(const char *ptr, CUstream stream, CUstream after) {
    order_after(stream, after);
    MUST(fake_cuda_kernel(0, address(ptr), kKiB, stream));
  }

  // Drops the block under a read that is held up on `stream`, and allocates again.
  void expect_kept_from_reuse(char *ptr, CUstream stream, size_t size = kSize) {
    Gate gate(stream);
    read(ptr, stream, a);
    drop(ptr);
    EXPECT_NE(take(lender, a, size), ptr);
    EXPECT_TRUE(gate.holds());
  }
};

TEST_F(Borrow, ABlockThatWasNotLentIsOverwrittenUnderTheReader) {
  auto overwrite = [&] {
    char *ptr = take(lender, a);
    read(ptr, b, a);
    drop(ptr);
    take(lender, a);
  };
  EXPECT_DEATH(overwrite(), " driver: ");
}

TEST_F(Borrow, ALentBlockWaitsForTheBorrowersStreamAndThenComesBack) {
  unipool_adapter_stream_made(b, borrower, true);
  for (size_t size : {4 * kKiB, kSize}) {
    char *ptr = take(lender, a, size);
    unipool_adapter_lend(ptr + size - 1, UNIPOOL_NO_STREAM, lender);
    Gate gate(b);
    read(ptr, b, a);
    drop(ptr);
    EXPECT_NE(take(lender, a, size), ptr);
    EXPECT_EQ(stats().pending, size);
    gate.open();
    EXPECT_TRUE(eventually([] { return !stats().pending; }));
    EXPECT_EQ(take(lender, a, size), ptr);
  }
}

TEST_F(Borrow, BlockingStreamsAreCoveredWithoutBeingKnown) {
  for (CUstream stream : {CUstream{}, CU_STREAM_PER_THREAD, new_stream(0)}) {
    char *ptr = take(lender, a);
    unipool_adapter_lend(ptr, UNIPOOL_NO_STREAM, lender);
    expect_kept_from_reuse(ptr, stream);
  }
}

TEST_F(Borrow, LendingFromTheLegacyStreamToBlockingOnesNeedsNoEvent) {
  CUstream blocking = new_stream(0);
  unipool_adapter_stream_made(blocking, borrower, false);
  unipool_adapter_stream_made(b, lender, true);
  char *ptr = take(lender, nullptr);
  unipool_adapter_lend(ptr, blocking, lender);
  read(ptr, blocking, nullptr);
  uint64_t events = fake_cuda_calls("cuEventRecord");
  drop(ptr);
  EXPECT_EQ(take(lender, nullptr), ptr);
  EXPECT_EQ(fake_cuda_calls("cuEventRecord"), events);
}

TEST_F(Borrow, ABlockThatIsLentBackWaitsForItsOwnersOtherStreams) {
  unipool_adapter_stream_made(b, lender, true);
  char *ptr = take(lender, a);
  unipool_adapter_lend(ptr, UNIPOOL_NO_STREAM, lender);
  unipool_adapter_lend(ptr, UNIPOOL_NO_STREAM, borrower);
  expect_kept_from_reuse(ptr, b);
}

TEST_F(Borrow, AStreamMadeAfterLendingIsCovered) {
  char *ptr = take(lender, a);
  unipool_adapter_lend(ptr, UNIPOOL_NO_STREAM, lender);
  unipool_adapter_stream_made(b, borrower, true);
  expect_kept_from_reuse(ptr, b);
}

TEST_F(Borrow, AStreamThatEndsBeforeTheFreeIsCoveredAndNotTouched) {
  unipool_adapter_stream_made(b, borrower, true);
  char *ptr = take(lender, a);
  unipool_adapter_lend(ptr, b, lender);
  Gate gate(b);
  read(ptr, b, a);
  unipool_adapter_stream_ends(b);
  MUST(cuStreamDestroy_v2(b));
  drop(ptr);
  char *next = take(lender, a);
  EXPECT_NE(next, ptr);
  unipool_adapter_lend(next, UNIPOOL_NO_STREAM, lender);
  drop(next);
  gate.open();
  expect_nothing_held();
}

TEST_F(Borrow, AStreamThatNobodyVouchesForIsCoveredAndNeverTouched) {
  auto check = [&](const std::function<void(char *, CUstream)> &lend) {
    CUstream stream = new_stream();
    char *ptr = take(lender, a);
    lend(ptr, stream);
    Gate gate(stream);
    read(ptr, stream, a);
    MUST(cuStreamDestroy_v2(stream));
    drop(ptr);
    EXPECT_NE(take(lender, a), ptr);
    unipool_adapter_stream_unwrapped(stream);
  };
  check([&](char *ptr, CUstream stream) { unipool_adapter_lend(ptr, stream, lender); });
  check([](char *ptr, CUstream) { unipool_adapter_lend_blindly(ptr); });
  check([&](char *ptr, CUstream) { unipool_adapter_lend_to(ptr, borrower); });
  check([&](char *ptr, CUstream stream) {
    unipool_adapter_stream_wrapped(stream, borrower);
    unipool_adapter_lend(ptr, UNIPOOL_NO_STREAM, lender);
  });
  check([&](char *ptr, CUstream stream) {
    unipool_adapter_lend(ptr, UNIPOOL_NO_STREAM, lender);
    unipool_adapter_stream_wrapped(stream, borrower);
  });
}

TEST_F(Borrow, TheLendersOwnStreamIsCoveredOnceAnotherOwnerWrapsIt) {
  unipool_adapter_stream_made(b, lender, true);
  char *before = take(lender, a);
  unipool_adapter_lend(before, UNIPOOL_NO_STREAM, lender);
  unipool_adapter_stream_wrapped(b, borrower);
  char *after = take(lender, a);
  unipool_adapter_lend(after, UNIPOOL_NO_STREAM, lender);
  expect_kept_from_reuse(before, b);
  expect_kept_from_reuse(after, b);
}

TEST_F(Borrow, ABorrowerIsFoundByTheStreamThatItAllocatesOnUntilThatEnds) {
  unipool_adapter_streams_last(borrower, true);
  char *early = take(lender, a);
  unipool_adapter_lend_to(early, borrower);
  take(borrower, b);
  expect_kept_from_reuse(early, b);
  char *ptr = take(lender, a);
  unipool_adapter_lend_to(ptr, borrower);
  uint64_t events = fake_cuda_calls("cuEventRecord");
  expect_kept_from_reuse(ptr, b);
  EXPECT_EQ(fake_cuda_calls("cuEventRecord"), events + 2);  // one is the test's own
  char *late = take(lender, a);
  unipool_adapter_lend_to(late, borrower);
  unipool_adapter_streams_last(borrower, false);
  MUST(cuStreamDestroy_v2(b));
  drop(late);
}

// As for RMM, whose programs count on cudaFree.
TEST_F(Borrow, EveryBlockOfALendingFrameworkWaitsForOtherFrameworksStreams) {
  MUST(unipool_adapter_route("self", "lender", UNIPOOL_ROUTE_LENDING_FRAMEWORK));
  unipool_adapter_stream_made(b, borrower, true);
  auto allocate = [&] {
    CUdeviceptr ptr = 0;
    MUST(cuMemAllocAsync(&ptr, kSize, a));
    MUST(fake_cuda_kernel(ptr, 0, kSize, a));
    return ptr;
  };
  CUdeviceptr ptr = allocate();
  Gate gate(b);
  for (int lap = 0; lap < 2; lap++) {
    read(reinterpret_cast<char *>(ptr), b, a);
    MUST(cuMemFreeAsync(ptr, a));
    CUdeviceptr freed = ptr;
    ptr = allocate();
    EXPECT_NE(ptr, freed);
  }
  EXPECT_TRUE(gate.holds());
}

TEST_F(Borrow, AHostThatRunsAheadReusesAFewBlocksAndNeverWaits) {
  unipool_adapter_stream_made(a, lender, true);
  unipool_adapter_stream_made(b, borrower, true);
  Gate gate(b);
  std::set<char *> blocks;
  for (int step = 0; step < 200; step++) {
    char *ptr = take(lender, a);
    unipool_adapter_lend(ptr, b, lender);
    read(ptr, b, a);
    drop(ptr);
    blocks.insert(ptr);
  }
  EXPECT_TRUE(gate.holds());
  EXPECT_EQ(blocks.size(), 4U);
}

TEST_F(Borrow, TheNewestLentBlockNeverHoldsUpTheLendersStream) {
  unipool_adapter_stream_made(a, lender, true);
  unipool_adapter_stream_made(b, borrower, true);
  Gate gate(b);
  char *ptr = take(lender, a, 100 * kMiB);
  unipool_adapter_lend(ptr, b, lender);
  read(ptr, b, a);
  drop(ptr);
  unipool_adapter_lend(take(lender, a), b, lender);
  MUST(cuStreamSynchronize(a));
  EXPECT_TRUE(gate.holds());
}

TEST_F(Borrow, MoreLentBlocksThanTheTableHoldsStaySafe) {
  std::vector<char *> blocks(5000);
  for (char *&ptr : blocks)
    unipool_adapter_lend(ptr = take(lender, a, kKiB), UNIPOOL_NO_STREAM, lender);
  unipool_adapter_stream_made(b, borrower, true);
  Gate gate(b);
  for (char *ptr : {blocks.front(), blocks.back()}) {
    read(ptr, b, a);
    drop(ptr);
    EXPECT_NE(take(lender, a, kKiB), ptr);
  }
}

TEST_F(Borrow, LendingAndFreeingBreakNoCapture) {
  CUstream blocking = new_stream(0);
  unipool_adapter_stream_made(b, borrower, true);
  for (CUstream capturing : {b, blocking}) {
    char *ptr = take(lender, a);
    begin_capture(capturing);
    unipool_adapter_lend(ptr, UNIPOOL_NO_STREAM, lender);
    drop(ptr);
    MUST(cuGraphExecDestroy(end_capture(capturing)));
  }
  expect_nothing_held();
}

TEST_F(Borrow, MemoryThatIsNotOursIsLeftAlone) {
  char *freed = take(lender, a);
  drop(freed);
  for (const void *ptr : std::initializer_list<const void *>{nullptr, &lender, freed}) {
    unipool_adapter_lend(ptr, b, lender);
    unipool_adapter_lend_to(ptr, borrower);
    unipool_adapter_lend_blindly(ptr);
  }
  EXPECT_EQ(take(lender, a), freed);
}

TEST_F(Borrow, StreamsMayEndWhileOtherThreadsLendAndFree) {
  std::atomic<bool> done = false;
  std::thread lending([&] {
    use_device();
    while (!done) {
      char *ptr = take(lender, a, kKiB);
      unipool_adapter_lend(ptr, UNIPOOL_NO_STREAM, lender);
      drop(ptr);
    }
  });
  for (int round = 0; round < 300; round++) {
    CUstream stream = new_stream();
    unipool_adapter_stream_made(stream, borrower, true);
    std::this_thread::sleep_for(50us);
    unipool_adapter_stream_ends(stream);
    MUST(cuStreamDestroy_v2(stream));
  }
  done = true;
  lending.join();
  expect_nothing_held();
}

}  // namespace
