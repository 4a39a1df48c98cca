// Times unipool's C API beside the driver's pool, taking turns. Prints a line for each sample:
// row, contender, nanoseconds per allocation and free.
//   calls ROUNDS
#include <unipool/unipool.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "tests/fake_driver/cuda.h"

namespace {

using Clock = std::chrono::steady_clock;

CUcontext context;
CUmemoryPool pool;

void must(int status) {
  if (!status) return;
  fprintf(stderr, "a call failed with status %d. %s\n", status, unipool_last_error());
  exit(1);
}

unipool_stats device_stats() {
  unipool_stats stats = {sizeof stats};
  must(unipool_get_stats(&stats, 0));
  return stats;
}

double share(uint64_t part, uint64_t whole) {
  return static_cast<double>(part) / static_cast<double>(whole);
}

struct Driver {
  static void *alloc(size_t size, CUstream stream) {
    CUdeviceptr ptr = 0;
    must(cuMemAllocFromPoolAsync(&ptr, size, pool, stream));
    return reinterpret_cast<void *>(ptr);
  }
  static void free(void *ptr, CUstream stream) {
    must(cuMemFreeAsync(reinterpret_cast<CUdeviceptr>(ptr), stream));
  }
};

struct Unipool {
  static void *alloc(size_t size, CUstream stream) {
    void *ptr = nullptr;
    must(unipool_alloc(&ptr, size, 0, stream));
    return ptr;
  }
  static void free(void *ptr, CUstream stream) { must(unipool_free(ptr, stream)); }
};

CUstream stream_number(size_t number) {
  static std::vector<CUstream> streams;
  while (streams.size() <= number)
    must(cuStreamCreate(&streams.emplace_back(), CU_STREAM_NON_BLOCKING));
  return streams[number];
}

// Repeats batches for a fixed time, so that the slow and the fast get samples of the same quality.
template <typename Step>
double nanoseconds_each(const Step &step, int batch = 200,
                        Clock::duration at_least = std::chrono::milliseconds(15)) {
  Clock::time_point start = Clock::now();
  double steps = 0;
  std::chrono::duration<double, std::nano> spent{};
  for (; steps == 0 || spent < at_least; spent = Clock::now() - start, steps += batch) {
    for (int i = 0; i < batch; i++) step();
  }
  return spent.count() / steps;
}

template <typename Source>
double one_size(size_t size, CUstream stream) {
  auto pair = [&] { Source::free(Source::alloc(size, stream), stream); };
  pair();
  return nanoseconds_each(pair);
}

template <typename Source>
double random_sizes(size_t count, size_t largest, size_t churning) {
  CUstream stream = stream_number(0);
  uint64_t state = 1;
  auto below = [&](size_t bound) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (state >> 32) * bound >> 32;
  };
  std::vector<void *> live(count);
  for (void *&ptr : live) ptr = Source::alloc(1 + below(largest), stream);
  auto replace = [&] {
    void *&slot = live[below(churning)];
    Source::free(slot, stream);
    slot = Source::alloc(1 + below(largest), stream);
  };
  for (int i = 0; i < 20000; i++) replace();
  // A fixed count, because misses thin out as the cache warms: in a fixed time, a slower machine
  // would meet a colder cache.
  const int timed = 100000;
  uint64_t hits_before = device_stats().hits;
  double result = nanoseconds_each(replace, timed, {});
  if (uint64_t hits = device_stats().hits - hits_before) {
    printf("hit_rate_%zu_of_%zu unipool %.4f\n", churning, count, share(hits, timed));
  }
  for (void *ptr : live) Source::free(ptr, stream);
  return result;
}

template <typename Source>
double eight_threads() {
  std::vector<double> results(8);
  std::vector<std::thread> threads;
  std::atomic<int> waiting = 8;
  for (size_t index = 0; index < results.size(); index++) {
    threads.emplace_back([&, index, stream = stream_number(index)] {
      must(cuCtxSetCurrent(context));
      Source::free(Source::alloc(4096, stream), stream);
      for (waiting--; waiting;) std::this_thread::yield();
      results[index] = one_size<Source>(4096, stream);
    });
  }
  for (std::thread &thread : threads) thread.join();
  return std::accumulate(results.begin(), results.end(), 0.0) / 8;
}

template <typename Source>
double short_lived(bool threads) {
  auto life = [] {
    CUstream stream = nullptr;
    must(cuCtxSetCurrent(context));
    must(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    Source::free(Source::alloc(4096, stream), stream);
    must(cuStreamDestroy_v2(stream));
  };
  return nanoseconds_each([&] { threads ? std::thread(life).join() : life(); }, 1000);
}

template <typename Measure>
void compare(const char *row, long rounds, const Measure &measure) {
  auto turn = [&](const char *contender, auto source) {
    must(unipool_trim(0));
    must(unipool_reset_peaks(0));
    printf("%s %s %.1f\n", row, contender, measure(source));
    printf("%s_held %s %lu\n", row, contender, device_stats().reserved_peak);
  };
  for (long round = 0; round < rounds; round++) {
    turn("driver", Driver());
    turn("unipool", Unipool());
    turn("driver_again", Driver());
  }
}

// Fills a quarter of the GPU with large blocks among small ones that live on, frees the large
// ones, and finds what share of their memory is stranded in holes that a trim cannot release.
void holes(const char *row, size_t large_size) {
  std::vector<void *> small;
  std::vector<void *> large;
  CUstream stream = stream_number(0);
  must(unipool_trim(0));
  uint64_t quarter = device_stats().device_total / 4;
  std::mt19937 random(1);
  for (size_t filled = 0; filled < quarter; filled += large_size) {
    large.push_back(Unipool::alloc(large_size / 2 + random() % large_size, stream));
    small.push_back(Unipool::alloc(1 + random() % 200000, stream));
  }
  for (void *ptr : large) Unipool::free(ptr, stream);
  must(unipool_trim(0));
  unipool_stats stats = device_stats();
  printf("%s unipool %.4f\n", row, share(stats.reserved - stats.used, quarter));
  for (void *ptr : small) Unipool::free(ptr, stream);
}

}  // namespace

#define ROW(name, rounds, call, ...) \
  compare(name, rounds, [&](auto source) { return call<decltype(source)>(__VA_ARGS__); })

int main(int argc, char **argv) {
  setvbuf(stdout, nullptr, _IOLBF, 0);  // so that a crash keeps the rows before it
  long rounds = argc > 1 ? strtol(argv[1], nullptr, 10) : 1;
  must(unipool_get_pool(&pool, 0));
  must(cuDevicePrimaryCtxRetain(&context, 0));
  must(cuCtxSetCurrent(context));
  ROW("one_size", rounds, one_size, 4096, stream_number(0));
  ROW("one_size_default_stream", rounds, one_size, 4096, nullptr);
  ROW("random_sizes", std::max(rounds / 3, 1L), random_sizes, 10000, 200000, 10000);
  ROW("eight_threads", rounds, eight_threads);
  ROW("large_blocks", rounds, one_size, 256 << 20, stream_number(0));
  ROW("short_lived_streams", std::max(rounds / 2, 1L), short_lived, false);
  ROW("short_lived_threads", std::max(rounds / 2, 1L), short_lived, true);
  for (size_t count : {100000, 1000000}) {
    printf("live_%zu unipool %.1f\n", count, random_sizes<Unipool>(count, 2048, 1000));
    printf("live_%zu_all_churning unipool %.1f\n", count,
           random_sizes<Unipool>(count, 2048, count));
  }
  holes("holes_8MiB", 8 << 20);
  holes("holes_64MiB", 64 << 20);
  holes("holes_512MiB", 512 << 20);
}
