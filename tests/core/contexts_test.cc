// Markers cover a second context, wait for it no longer than asked, and survive its death.
#include <utility>

#include "tests/core/support.h"
#include "tests/fake_driver/control.h"

namespace {

using namespace support;

class Contexts : public OnDevice {
 protected:
  Contexts() { cycle(1, kKiB, a); }

  static CUcontext enter_a_new_context() {
    CUcontext second = nullptr;
    MUST(cuCtxCreate_v2(&second, 0, 0));
    return second;
  }
};

TEST_F(Contexts, ABlockWithNoStreamWaitsForTheContextThatFreesIt) {
  enter_a_new_context();
  void *ptr = alloc(100 * kMiB, UNIPOOL_NO_STREAM);
  put(ptr, 1, nullptr);
  release(ptr, UNIPOOL_NO_STREAM);
  MUST(cuCtxSetCurrent(context));
  expect_nothing_held();
}

TEST_F(Contexts, AStuckSecondContextDoesNotOutlastTheWaitOption) {
  MUST(wrap_set_option("wait", "50ms"));
  enter_a_new_context();
  cycle(1, 20 * kMiB, nullptr);
  Gate stuck(nullptr, 3s);
  MUST(wrap_trim(0));
  EXPECT_TRUE(stuck.holds());
}

TEST_F(Contexts, AContextThatDiesDuringAWaitFailsNoRequest) {
  static CUcontext doomed;
  int nth = 1;
  for (bool more = true; more; nth++) {
    doomed = enter_a_new_context();
    cycle(1, share(0.4), nullptr);
    MUST(cuCtxPopCurrent_v2(&doomed));
    fake_cuda_interrupt(nth, [] {
      on_other_thread([] { MUST(cuCtxDestroy_v2(std::exchange(doomed, nullptr))); });
    });
    unipool_status status = wrap_trim(0);
    fake_cuda_interrupt(0, nullptr);
    ASSERT_EQ(status, UNIPOOL_OK) << "when it dies before call " << nth;
    ASSERT_EQ(stats().reserved, 0U);
    more = !doomed;
  }
  EXPECT_GT(nth, 20);
}

}  // namespace
