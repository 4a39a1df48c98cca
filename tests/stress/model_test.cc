// Seeded random call sequences. MODEL_STEPS and MODEL_SEED set the length and the seed.
#include "tests/stress/model.h"

#include <random>

#include "tests/fake_driver/control.h"

namespace {

using namespace support;

struct Platform {
  int version;
  int devices;
  int peers;
  int pools;
  int threads;
};

class Model : public testing::TestWithParam<Platform> {};
INSTANTIATE_TEST_SUITE_P(Platforms, Model,
                         testing::Values(Platform{13000, 2, 1, 1, 4}, Platform{13000, 1, 1, 1, 1},
                                         Platform{12080, 2, 0, 1, 3}, Platform{12020, 1, 1, 1, 3},
                                         Platform{11080, 2, 1, 1, 3}, Platform{11020, 1, 1, 1, 2},
                                         Platform{12080, 1, 1, 0, 2}));

void expect_ledger_matches(model::World &world, const model::Actor &actor) {
  for (int device = 0; device < world.devices; device++) {
    uint64_t live = actor.live_bytes(device);
    for (const model::Block &block : world.mailbox) live += block.device == device ? block.size : 0;
    unipool_stats now = stats(device);
    ASSERT_EQ(now.allocated, live);
    ASSERT_GE(now.allocated_peak, live);
    ASSERT_LE(now.cached, now.cache_limit);
  }
}

TEST_P(Model, NoViolationAndNoLeakedByte) {
  const Platform platform = GetParam();
  set_variable("FAKE_CUDA_VERSION", platform.version);
  set_variable("FAKE_CUDA_DEVICES", platform.devices);
  set_variable("FAKE_CUDA_PEERS", platform.peers);
  set_variable("FAKE_CUDA_POOLS", platform.pools);
  model::World world;
  world.devices = platform.devices;

  // Threads come and go too: each one lives for a shift.
  constexpr uint64_t kShift = 50000;
  const uint64_t steps = variable_or("MODEL_STEPS", 60000) / platform.threads;
  std::mt19937_64 seeds(variable_or("MODEL_SEED", 1));
  for (uint64_t done = 0; done < steps; done += kShift) {
    std::vector<std::thread> threads(platform.threads);
    for (std::thread &thread : threads) {
      thread = std::thread([&, random = std::mt19937_64(seeds())]() mutable {
        std::shared_lock<std::shared_mutex> together(world.unannounced_capture);
        model::Actor actor(world, [&](unsigned below) { return random() % below; });
        together.unlock();
        for (uint64_t step = done; step < std::min(steps, done + kShift); step++) {
          actor.step();
          if (platform.threads == 1) expect_ledger_matches(world, actor);
        }
        actor.finish();
      });
    }
    for (std::thread &thread : threads) thread.join();
  }

  MUST(wrap_set_option("idle_release", "off"));
  uint64_t held_for_graphs = 0;
  for (int device = 0; device < platform.devices; device++) {
    EXPECT_GT(stats(device).hits, 0U);
    MUST(wrap_trim(device));
    EXPECT_EQ(stats(device).allocated, 0U);
    held_for_graphs += stats(device).pending;
  }
  // 11.2 does not report a graph's death.
  if (platform.version < 11030) {
    EXPECT_LT(fake_cuda_outstanding() - held_for_graphs, held_for_graphs / 8);
  } else {
    EXPECT_TRUE(eventually([] {
      return !wrap_trim(UNIPOOL_ALL_DEVICES) && !fake_cuda_outstanding();
    })) << fake_cuda_outstanding()
        << " bytes, of which pending: " << stats().pending << ", cached: " << stats().cached
        << ", unaccounted: " << stats().rounding;
  }
}

}  // namespace
