// Host memory stays flat. Time is under "Scale" in docs/benchmarks.md.
#include <malloc.h>

#include <vector>

#include "tests/core/support.h"

namespace {

using namespace support;
using Scale = OnDevice;

double heap() {
  struct mallinfo2 info = mallinfo2();
  return static_cast<double>(info.uordblks + info.hblkhd);
}

// The figures include the fake driver's own records.
TEST_F(Scale, BytesPerBlockStayFlatUpToAMillion) {
  std::vector<void *> blocks;
  blocks.reserve(1000000);
  release(alloc(1));
  double start = heap();
  auto bytes_per_block_at = [&](size_t count) {
    while (blocks.size() < count) blocks.push_back(alloc(512));
    return (heap() - start) / static_cast<double>(count);
  };
  double few = bytes_per_block_at(100000);
  EXPECT_LT(bytes_per_block_at(1000000), 1.1 * few);
  for (void *ptr : blocks) release(ptr);
  expect_nothing_held();
}

// Blocks that the background thread is merging count as idle nowhere, which shows when it begins.
TEST_F(Scale, ATrimDoesNotMissBlocksThatAreBeingMerged) {
  MUST(wrap_set_option("cache", "100%"));
  cycle(300000, 512, nullptr);
  const uint64_t idle = unipool_adapter_idle_bytes(0);
  auto deadline = std::chrono::steady_clock::now() + 500ms;
  while (unipool_adapter_idle_bytes(0) >= idle && std::chrono::steady_clock::now() < deadline) {
  }
  expect_nothing_held();
}

void expect_flat(const std::function<void()> &short_life) {
  for (int i = 0; i < 3000; i++) short_life();
  MUST(cuCtxSynchronize());
  double warm = heap();
  for (int i = 0; i < 10000; i++) {
    short_life();
    ASSERT_LE(stats().used, 32 * kMiB);
  }
  MUST(cuCtxSynchronize());
  // The fake driver keeps 32 bytes for every stream that there has been.
  EXPECT_LT(heap() - warm, 10000 * 80);
  expect_nothing_held();
}

TEST_F(Scale, TenThousandShortLivedStreams) {
  expect_flat([] {
    CUstream stream = new_stream();
    release(alloc(kKiB, stream), stream);
    MUST(cuStreamDestroy_v2(stream));
  });
}

TEST_F(Scale, TenThousandShortLivedThreads) {
  expect_flat([] {
    on_other_thread([] { release(alloc(kKiB, CU_STREAM_PER_THREAD), CU_STREAM_PER_THREAD); });
  });
}

}  // namespace
