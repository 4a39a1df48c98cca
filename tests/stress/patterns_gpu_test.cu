// Eight threads and sixteen streams fill blocks, pass them between streams and check every word,
// close to a full device. PATTERN_SECONDS and PATTERN_PERCENT set the length and the share of the
// device.
#include <cuda_runtime.h>
#include <gtest/gtest.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

#include "lib/core/adapter.h"

namespace {

__global__ void fill(unsigned *words, size_t count, unsigned seed) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    words[i] = seed + i * 2654435761U;
  }
}

__global__ void check(const unsigned *words, size_t count, unsigned seed, unsigned *wrong) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    if (words[i] != static_cast<unsigned>(seed + i * 2654435761U)) atomicAdd(wrong, 1);
  }
}

__global__ void dawdle(long long cycles) {
  for (long long start = clock64(); clock64() - start < cycles;) {
  }
}

struct Block {
  unsigned *words;
  size_t count;
  unsigned seed;
  cudaStream_t home;
  cudaEvent_t filled;
};

long variable_or(const char *name, long fallback) {
  const char *value = getenv(name);
  return value ? strtol(value, nullptr, 10) : fallback;
}

class Patterns : public testing::Test {
 protected:
  void produce(std::mt19937 &random, cudaStream_t stream, unipool_lifetime lifetime) {
    unsigned kind = random() % 100;
    size_t largest = kind < 70 ? 2048 : kind < 92 ? 1 << 20 : budget / 400;
    Block block = {nullptr, 1 + random() % largest, static_cast<unsigned>(random()), stream,
                   nullptr};
    unipool_request request = {block.count * 4, 0, stream, lifetime, 0};
    unipool_status status =
        unipool_adapter_alloc(reinterpret_cast<void **>(&block.words), &request);
    if (status == UNIPOOL_OUT_OF_MEMORY) return;
    ASSERT_EQ(status, UNIPOOL_OK) << unipool_last_error();
    live += request.size;
    fill<<<blocks_for(block), 256, 0, stream>>>(block.words, block.count, block.seed);
    cudaEventCreateWithFlags(&block.filled, cudaEventDisableTiming);
    cudaEventRecord(block.filled, stream);
    std::lock_guard<std::mutex> held(lock);
    // Small blocks go round quickly, so that the cache is busy too.
    kind < 70 ? queue.push_front(block) : queue.push_back(block);
  }

  void consume(std::mt19937 &random, cudaStream_t stream, unipool_lifetime lifetime) {
    std::unique_lock<std::mutex> held(lock);
    if (queue.empty()) return;
    Block block = queue.front();
    queue.pop_front();
    held.unlock();
    unsigned way = random() % 4;
    if (way >= 2) stream = block.home;
    cudaStreamWaitEvent(stream, block.filled);
    cudaEventDestroy(block.filled);
    if (random() % 16 == 0) dawdle<<<1, 1, 0, stream>>>(500000);
    check<<<blocks_for(block), 256, 0, stream>>>(block.words, block.count, block.seed, wrong);
    if (way == 0) {
      ASSERT_EQ(unipool_adapter_record(block.words, stream, 0, lifetime), UNIPOOL_OK);
      stream = block.home;
    }
    ASSERT_EQ(unipool_free(block.words, stream), UNIPOOL_OK) << unipool_last_error();
    live -= block.count * 4;
    checked += block.count * 4;
    rounds++;
  }

  static unsigned blocks_for(const Block &block) {
    return std::min<size_t>(1024, block.count / 256 + 1);
  }

  size_t budget = 0;
  unsigned *wrong = nullptr;
  std::atomic<size_t> live{0}, checked{0}, rounds{0};
  std::mutex lock;
  std::deque<Block> queue;
};

TEST_F(Patterns, NoWordIsWrongCloseToAFullDevice) {
  size_t total = 0;
  ASSERT_EQ(cudaMalloc(&wrong, sizeof *wrong), cudaSuccess);
  cudaMemset(wrong, 0, sizeof *wrong);
  cudaMemGetInfo(&budget, &total);
  budget = budget / 100 * variable_or("PATTERN_PERCENT", 92);
  auto end =
      std::chrono::steady_clock::now() + std::chrono::seconds(variable_or("PATTERN_SECONDS", 60));

  std::vector<std::thread> threads;
  for (unsigned index = 0; index < 8; index++) {
    threads.emplace_back([&, index] {
      std::mt19937 random(index);
      cudaStream_t streams[2];
      for (cudaStream_t &stream : streams)
        cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
      while (std::chrono::steady_clock::now() < end && !HasFailure()) {
        unsigned which = random() % 2;
        unipool_lifetime lifetime = which ? UNIPOOL_STREAM_PERMANENT : UNIPOOL_STREAM_MAY_DIE;
        if (live < budget && random() % 8) {
          produce(random, streams[which], lifetime);
        } else {
          consume(random, streams[which], lifetime);
        }
      }
    });
  }
  for (std::thread &thread : threads) thread.join();
  for (std::mt19937 random; !queue.empty();) consume(random, nullptr, UNIPOOL_STREAM_MAY_DIE);

  unsigned wrong_words = 1;
  ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
  cudaMemcpy(&wrong_words, wrong, sizeof wrong_words, cudaMemcpyDeviceToHost);
  unipool_stats stats = {sizeof stats};
  ASSERT_EQ(unipool_trim(0), UNIPOOL_OK);
  ASSERT_EQ(unipool_get_stats(&stats, 0), UNIPOOL_OK);
  printf(
      "%zu blocks, %zu GiB checked, peak %.0f%% of the device, %lu hits, %lu retries, %lu "
      "failures\n",
      rounds.load(), checked >> 30, 100.0 * stats.allocated_peak / total, stats.hits, stats.retries,
      stats.failures);
  EXPECT_EQ(wrong_words, 0U);
  EXPECT_EQ(stats.used, 0U);
}

}  // namespace
