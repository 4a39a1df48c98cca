// What `idle_release` trims while the program goes on.
#include "tests/core/support.h"
#include "tests/fake_driver/control.h"

namespace {

using namespace support;

class IdleRelease : public OnDevice {
 protected:
  IdleRelease() { MUST(wrap_set_option("idle_release", "300ms")); }

  bool shrinks_to(size_t most, const std::function<void()> &meanwhile) {
    return eventually([&] { return meanwhile(), stats().reserved <= most; });
  }

  // How often the pool shrank. The steps are far too short for the monitor to see one.
  int releases_during(const std::function<void()> &step) {
    int releases = 0;
    for (int count = 0; count < 75; count++) {
      step();
      uint64_t reserved = stats().reserved;
      std::this_thread::sleep_for(20ms);
      releases += stats().reserved < reserved;
    }
    return releases;
  }
};

TEST_F(IdleRelease, TrimsTheCacheWhileTinyAllocationsGoOn) {
  void *kept = alloc(kKiB, a);
  put(kept, 5, a);
  cycle(2, 300 * kMiB, a);
  cycle(200, kMiB, a);
  EXPECT_TRUE(shrinks_to(96 * kMiB, [&] { cycle(1, kKiB, a); }));
  EXPECT_EQ(get(kept, a), 5U);
}

TEST_F(IdleRelease, TrimsWhatLiesInTheDriversPoolWhileTinyAllocationsGoOn) {
  cycle(1, share(0.8), a);
  ASSERT_EQ(stats().used, 0U);
  EXPECT_TRUE(shrinks_to(64 * kMiB, [&] { cycle(1, kKiB, a); }));
}

TEST_F(IdleRelease, TrimsALargeSegmentThatOnlyAModestBlockUses) {
  cycle(1, 800 * kMiB, a);
  EXPECT_TRUE(shrinks_to(32 * kMiB, [&] { cycle(1, 2 * kMiB, a); }));
}

TEST_F(IdleRelease, KeepsTheReserve) {
  MUST(wrap_set_option("reserve", "256MiB"));
  cycle(1, 800 * kMiB, a);
  EXPECT_TRUE(shrinks_to(256 * kMiB, [] {}));
  EXPECT_EQ(stats().reserved, 256 * kMiB);
}

TEST_F(IdleRelease, LeavesASteadyLoopWhatItUsesAndTakesTheRest) {
  auto step = [&] {
    cycle(3, 100 * kMiB, a);
    cycle(50, 100 * kKiB, a);
  };
  step();
  step();
  uint64_t needed = stats().reserved;
  void *held[] = {alloc(100 * kMiB, a), alloc(100 * kMiB, a), alloc(100 * kMiB, a)};
  cycle(1, 500 * kMiB, a);
  for (void *ptr : held) release(ptr, a);
  EXPECT_TRUE(shrinks_to(needed, step));
  EXPECT_EQ(releases_during(step), 0);
}

TEST_F(IdleRelease, LeavesALoopThatFreesItsMemoryToTheDriversPoolEachStep) {
  MUST(wrap_set_option("cache", "64MiB"));
  EXPECT_EQ(releases_during([&] { cycle(1, 800 * kMiB, a); }), 0);
}

TEST_F(IdleRelease, LearnsThatAModestBlockHidesALargeOne) {
  EXPECT_LE(releases_during([&] {
              cycle(1, 800 * kMiB, a);
              cycle(1, 2 * kMiB, a);
            }),
            1);
}

TEST_F(IdleRelease, WaitsForWorkThatMayStillTouchTheMemory) {
  void *ptr = alloc(800 * kMiB, a);
  Gate busy(a);
  put(ptr, 1, a);
  release(ptr, a);
  std::this_thread::sleep_for(700ms);
  EXPECT_GE(stats().reserved, 800 * kMiB);
  busy.open();
  EXPECT_TRUE(shrinks_to(0, [] {}));
}

}  // namespace
