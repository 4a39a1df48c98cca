// Programs that take turns between unipool and CUDA's own calls, and route nothing.
#include "tests/core/support.h"

namespace {

using namespace support;

class Unrouted : public testing::Test {
 protected:
  void SetUp() override {
    if (on_mapped_pages()) GTEST_SKIP() << "idle pages are not lent";
  }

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

  void take_turns() const {
    alloc(share(0.1), stream);
    for (int lap = 0; lap < 3; lap++) {
      our_turn();
      MUST(cuCtxSynchronize());
      ASSERT_EQ(their_turn(), CUDA_SUCCESS) << "in lap " << lap;
    }
  }

  CUcontext context = use_device(0);
  CUstream stream = new_stream();
};

TEST_F(Unrouted, CallsGetFreedMemoryAfterADeviceSynchronization) { take_turns(); }

TEST_F(Unrouted, CallsGetItFromBesideTheDefaultPoolToo) {
  unipool_adapter_expect_exports();
  take_turns();
}

TEST_F(Unrouted, CallsGetItAsPlainMemory) {
  our_turn();
  MUST(cuCtxSynchronize());
  CUdeviceptr plain = 0;
  EXPECT_EQ(cuMemAlloc_v2(&plain, share(0.6)), CUDA_SUCCESS);
}

TEST_F(Unrouted, CallsGetItSoonWithNoSynchronization) {
  our_turn();
  EXPECT_TRUE(eventually([&] { return their_turn() == CUDA_SUCCESS; }));
}

}  // namespace
