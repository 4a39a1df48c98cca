// Seeded random programs. MODEL_STEPS is the length on each platform, and MODEL_SEED the first
// round's seed. MODEL_HABITS, such as "readers,captures", keeps the programs to those in model.h.
#include "tests/stress/model.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <random>

namespace {

using namespace support;

struct Platform {
  int version;
  int devices;
  int peers;
  int pools;
  int threads;
  unsigned without = 0;  // habits
  int textures = 1;
  int confines = 1;
  bool mapped = false;
  bool sends = false;  // and so changes from the pool to mapped pages

  // With neither pools nor pages, all memory is plain.
  bool maps() const { return pools || mapped; }
};

// The driver places large blocks only for a program that keeps to one device and one context.
constexpr unsigned kOneContext = 1U << model::kOtherContexts;

constexpr Platform kPlatforms[] = {
    {13000, 2, 1, 1, 4},
    {13000, 1, 1, 1, 1},
    {12080, 2, 0, 1, 3},
    {12020, 2, 1, 1, 1},
    {11080, 2, 1, 1, 3},
    {11080, 1, 1, 1, 1, kOneContext},
    {11020, 1, 1, 1, 2},
    {12080, 1, 1, 0, 2},
    {12080, 1, 1, 0, 1},
    {13000, 1, 1, 1, 1, kOneContext},
    {13000, 1, 1, 1, 3, kOneContext},
    {13000, 1, 1, 1, 1, kOneContext, 0},
    {13000, 1, 1, 1, 1, kOneContext, 2},
    {13000, 1, 1, 1, 1, kOneContext, 1, 0},
    {13000, 1, 1, 1, 1, 0, 1, 1, true},
    {12080, 2, 1, 1, 3, 0, 1, 1, true},
    {11080, 1, 1, 0, 1, kOneContext, 0, 1, true},
    {13000, 1, 1, 1, 1, kOneContext, 1, 1, false, true},
};

class Model : public testing::TestWithParam<Platform> {};
INSTANTIATE_TEST_SUITE_P(Platforms, Model, testing::ValuesIn(kPlatforms));

// Odd seeds have every habit. Even ones have a few, since one habit's waits can hide another's bug.
unsigned habits_for(uint64_t seed) {
  const char *named = getenv("MODEL_HABITS");
  if (!named) return seed % 2 ? ~0U : static_cast<unsigned>(std::mt19937_64(seed)());
  unsigned habits = 0;
  for (int habit = 0; habit < model::kHabits; habit++)
    habits |= strstr(named, model::kHabitNames[habit]) ? 1U << habit : 0;
  EXPECT_NE(habits, 0U) << "MODEL_HABITS names no habit";
  return habits;
}

void play(const Platform &platform, uint64_t seed, uint64_t steps) {
  model::World world{platform.version, platform.devices, platform.peers != 0, platform.threads,
                     habits_for(seed) & ~platform.without};
  world.maps = platform.maps();
  world.markers = platform.textures == 1;
  world.sends = platform.sends;
  if (seed % 4 < 2 || platform.sends) unipool_adapter_expect_exports();
  // With the cache off, the core orders frees in another way for compute-sanitizer.
  if (seed % 3 == 1) set_variable("NV_SANITIZER_INJECTION_PORT_BASE", 1);
  std::mt19937_64 seeds(seed);
  std::vector<std::thread> threads;
  threads.reserve(platform.threads);
  for (int number = 0; number < platform.threads; number++) {
    threads.emplace_back([&, number, random = std::mt19937_64(seeds())]() mutable {
      model::Actor actor(world, number, [&](unsigned below) { return random() % below; });
      for (uint64_t step = number; step < steps; step += platform.threads) actor.step();
      actor.finish();
    });
  }
  for (std::thread &thread : threads) thread.join();
  // Waiting for the background thread takes a fifth of a second.
  model::check_nothing_is_left(world, seed % 16 == 1);
}

TEST_P(Model, AProgramThatIsRightOnANativeAllocatorIsRightHere) {
  const Platform platform = GetParam();
  set_variable("FAKE_CUDA_VERSION", platform.version);
  set_variable("FAKE_CUDA_DEVICES", platform.devices);
  set_variable("FAKE_CUDA_PEERS", platform.peers);
  set_variable("FAKE_CUDA_POOLS", platform.pools);
  set_variable("FAKE_CUDA_TEXTURES", platform.textures);
  set_variable("FAKE_CUDA_CONFINES", platform.confines);
  set_variable("FAKE_CUDA_MAPS", platform.maps());
  if (platform.mapped) setenv("UNIPOOL_POOL", "mapped", 1);

  // Each round has a fresh process, so its seed alone repeats it.
  constexpr uint64_t kRound = 100000;
  const uint64_t steps = variable_or("MODEL_STEPS", 60000);
  uint64_t seed = variable_or("MODEL_SEED", 1);
  for (uint64_t done = 0; done < steps; done += kRound, seed++) {
    if (!fork()) {
      play(platform, seed, std::min(kRound, steps - done));
      exit(0);
    }
    int status = 0;
    wait(&status);
    ASSERT_EQ(status, 0) << "with MODEL_SEED=" << seed;
  }
}

}  // namespace
