// Programs that take turns between unipool and CUDA's own calls, and route nothing.
#include "tests/core/support.h"

namespace {

using namespace support;

class Outsiders : public testing::Test {
 protected:
  // With these weights the pool is never nearly empty, which would give everything back anyway.
  void load_weights() const { alloc(share(0.1), stream); }

  void our_turn() const {
    void *scratch = alloc(share(0.6), stream);
    Gate busy(stream, 50ms);
    put(scratch, 1, stream);
    release(scratch, stream);
  }

  CUresult their_turn() const {
    CUdeviceptr scratch = 0;
    CUresult result = cuMemAllocAsync(&scratch, share(0.6), stream);
    return result ? result : cuMemFreeAsync(scratch, stream);
  }

  CUcontext context = use_device(0);
  CUstream stream = new_stream();
};

TEST_F(Outsiders, GetWhatAProgramHasFreedFromTheirFirstCall) {
  load_weights();
  for (int lap = 0; lap < 3; lap++) {
    our_turn();
    ASSERT_EQ(their_turn(), CUDA_SUCCESS) << "in lap " << lap;
  }
}

TEST_F(Outsiders, GetItAsPlainMemoryAfterASynchronization) {
  load_weights();
  our_turn();
  MUST(cuCtxSynchronize());
  CUdeviceptr plain = 0;
  EXPECT_EQ(cuMemAlloc_v2(&plain, share(0.6)), CUDA_SUCCESS);
}

TEST_F(Outsiders, AreNoticedBesideAFrameworkThoughTheyHoldNothingInItsTurn) {
  unipool_adapter_expect_exports();
  load_weights();
  EXPECT_EQ(stats().cache_limit, stats().device_total);
  for (int lap = 0; lap < 3; lap++) {
    ASSERT_EQ(their_turn(), CUDA_SUCCESS) << "in lap " << lap;
    MUST(cuStreamSynchronize(stream));
    our_turn();
  }
}

TEST_F(Outsiders, AreNoticedThoughThePeaksAreResetAfterTheirTurn) {
  unipool_adapter_expect_exports();
  load_weights();
  MUST(their_turn());
  MUST(cuStreamSynchronize(stream));
  MUST(unipool_reset_peaks(0));
  our_turn();
  EXPECT_EQ(their_turn(), CUDA_SUCCESS);
}

TEST_F(Outsiders, AreNotExpectedOnceAProgramRoutes) {
  EXPECT_EQ(stats().cache_limit, stats().device_total * 3 / 100);
  MUST(unipool_route("self"));
  EXPECT_EQ(stats().cache_limit, stats().device_total);
}

}  // namespace
