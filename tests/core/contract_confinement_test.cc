// How the driver confines, releases and remaps freed memory. It must hold on the fake driver and on
// a real one.
#include <cstring>

#include "tests/core/support.h"

namespace {

using namespace support;

// A pool with its reuse policies off, and two streams that run no work.
class ConfiningPool {
 public:
  ConfiningPool() {
    CUmemPoolProps props;
    memset(&props, 0, sizeof props);
    props.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    props.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    MUST(cuMemPoolCreate(&pool_, &props));
    uint64_t keep_all = UINT64_MAX;
    MUST(cuMemPoolSetAttribute(pool_, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keep_all));
    allow_reuse(0);
    MUST(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  }

  void allow_reuse(int allowed) {
    for (CUmemPool_attribute policy : {CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES,
                                       CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC,
                                       CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES})
      MUST(cuMemPoolSetAttribute(pool_, policy, &allowed));
  }

  CUdeviceptr take(size_t size, CUstream stream) {
    CUdeviceptr block = 0;
    MUST(cuMemAllocFromPoolAsync(&block, size, pool_, stream));
    return block;
  }

  // A live block follows it, so that its hole merges with no other.
  CUdeviceptr take_apart(size_t size) {
    CUdeviceptr block = take(size, own);
    take(size, own);
    return block;
  }

  void free(CUdeviceptr block) const { MUST(cuMemFreeAsync(block, own)); }

  uint64_t reserved() {
    uint64_t bytes = 0;
    MUST(cuMemPoolGetAttribute(pool_, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &bytes));
    return bytes;
  }

  // How much of a new block comes from memory that the pool has already.
  uint64_t reused_for(size_t size, CUstream stream) {
    uint64_t before = reserved();
    take(size, stream);
    return size - (reserved() - before);
  }

  uint64_t trimmed() {
    uint64_t before = reserved();
    MUST(cuMemPoolTrimTo(pool_, 0));
    return before - reserved();
  }

  CUstream own = new_stream();
  CUstream other = new_stream();
  CUevent event = nullptr;

 private:
  CUmemoryPool pool_ = nullptr;
};

class Confinement : public OnDevice {
 protected:
  static constexpr size_t kBlock = 64 * kMiB;

  // Two blocks are freed, with the event recorded between them. After `act`, another stream,
  // remapping and a trim must each find that many of them released.
  static void expect_released(size_t blocks, const std::function<void(ConfiningPool &)> &act) {
    auto prepared = [&] {
      ConfiningPool pool;
      CUdeviceptr first = pool.take_apart(kBlock);
      CUdeviceptr second = pool.take_apart(kBlock);
      pool.free(first);
      MUST(cuEventRecord(pool.event, pool.own));
      pool.free(second);
      act(pool);
      return pool;
    };
    ConfiningPool pool = prepared();
    uint64_t taken = pool.reused_for(kBlock, pool.other);
    taken += pool.reused_for(kBlock, pool.other);
    EXPECT_EQ(taken, blocks * kBlock) << "to another stream";
    pool = prepared();
    EXPECT_EQ(pool.reused_for(2 * kBlock, pool.own), blocks * kBlock) << "to be remapped";
    EXPECT_EQ(prepared().trimmed(), blocks * kBlock) << "to a trim";
  }
};

TEST_F(Confinement, FreedMemoryServesOnlyItsOwnStream) {
  expect_released(0, [](ConfiningPool &) {});
  ConfiningPool pool;
  CUdeviceptr block = pool.take_apart(kBlock);
  pool.free(block);
  EXPECT_NE(pool.take(kBlock, pool.other), block);
  EXPECT_EQ(pool.take(kBlock, pool.own), block);
}

TEST_F(Confinement, SynchronizingOtherStreamsReleasesNothing) {
  CUdeviceptr word = plain_block();
  expect_released(0, [&](ConfiningPool &pool) {
    for (CUstream stream : {a, b, CUstream{}}) {
      MUST(cuMemsetD32Async(word, 1, 1, stream));
      MUST(cuStreamSynchronize(stream));
    }
    MUST(cuStreamSynchronize(pool.other));
  });
}

TEST_F(Confinement, QueriesReleaseNothing) {
  expect_released(0, [](ConfiningPool &pool) {
    EXPECT_TRUE(eventually([&] { return !cuStreamQuery(pool.own) && !cuEventQuery(pool.event); }));
  });
}

TEST_F(Confinement, SynchronizingAnEventReleasesWhatWasFreedBeforeIt) {
  expect_released(1, [](ConfiningPool &pool) { MUST(cuEventSynchronize(pool.event)); });
}

TEST_F(Confinement, SynchronizingTheStreamOrTheContextReleasesAll) {
  expect_released(2, [](ConfiningPool &pool) { MUST(cuStreamSynchronize(pool.own)); });
  expect_released(2, [](ConfiningPool &) { MUST(cuCtxSynchronize()); });
}

TEST_F(Confinement, DestroyingTheStreamReleasesAll) {
  expect_released(2, [&](ConfiningPool &pool) {
    MUST(cuStreamDestroy_v2(pool.own));
    pool.own = a;
  });
}

TEST_F(Confinement, APlainAllocationGetsOnlyReleasedMemory) {
  size_t total = 0;
  MUST(cuDeviceTotalMem_v2(&total, 0));
  size_t most = total / 10 * 6;
  ConfiningPool pool;
  pool.free(pool.take(most, pool.own));
  CUdeviceptr theirs = 0;
  EXPECT_EQ(cuMemAlloc_v2(&theirs, most), CUDA_ERROR_OUT_OF_MEMORY);
  MUST(cuStreamSynchronize(pool.own));
  EXPECT_EQ(cuMemAlloc_v2(&theirs, most), CUDA_SUCCESS);
}

TEST_F(Confinement, ThePoliciesCanBeChangedAtAnyTime) {
  ConfiningPool pool;
  CUdeviceptr first = pool.take_apart(kBlock);
  CUdeviceptr second = pool.take_apart(kBlock);
  pool.free(first);
  EXPECT_EQ(pool.reused_for(kBlock, pool.other), 0U);
  pool.allow_reuse(1);
  EXPECT_EQ(pool.reused_for(kBlock, pool.other), kBlock);
  pool.allow_reuse(0);
  pool.free(second);
  EXPECT_EQ(pool.reused_for(kBlock, pool.other), 0U);
}

TEST_F(Confinement, AStreamPrefersItsOwnHolesToReleasedOnes) {
  ConfiningPool pool;
  CUdeviceptr blocks[3] = {};
  for (CUdeviceptr &block : blocks) block = pool.take_apart(kBlock);
  pool.free(blocks[0]);
  pool.free(blocks[2]);
  MUST(cuStreamSynchronize(pool.own));
  pool.free(blocks[1]);
  EXPECT_EQ(pool.take(kBlock, pool.own), blocks[1]);
}

// The blocks share a granule with a live one, so that remapping plays no part.
TEST_F(Confinement, AStreamsHolesMergeWithEachOtherAndNotWithReleasedOnes) {
  for (bool first_is_released : {false, true}) {
    ConfiningPool pool;
    CUdeviceptr blocks[4] = {};
    for (CUdeviceptr &block : blocks) block = pool.take(8 * kMiB, pool.own);
    ASSERT_EQ(blocks[1], blocks[0] + 8 * kMiB);
    pool.free(blocks[0]);
    if (first_is_released) MUST(cuStreamSynchronize(pool.own));
    pool.free(blocks[1]);
    EXPECT_EQ(pool.take(16 * kMiB, pool.own) == blocks[0], !first_is_released);
  }
}

}  // namespace
