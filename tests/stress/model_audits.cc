// Checks that no free is lost or put off for good. An actor makes them only when it is alone.
#include "tests/fake_driver/control.h"
#include "tests/stress/model.h"

namespace model {

using namespace support;

namespace {

// CUDA 11.2 does not report a graph's death, so its blocks stay.
bool graphs_die(const World &world) { return world.version >= 11030; }

void restore_policy() {
  for (const char *name : {"limit", "host_limit", "cache", "spill", "idle_release"})
    MUST(wrap_set_option(name, ""));
}

uint64_t pending_on_all(const World &world) {
  uint64_t sum = 0;
  for (int device = 0; device < world.devices; device++) sum += stats(device).pending;
  return sum;
}

}  // namespace

void Actor::check_counters() {
  world_.await_callbacks();
  for (int device = 0; device < world_.devices; device++) {
    uint64_t live = 0;
    auto count = [&](const std::vector<Block> &blocks) {
      for (const Block &block : blocks)
        live += block.device == device && block.kind->counted ? block.size : 0;
    };
    count(held_);
    for (const Graph &graph : graphs_) count(graph.outputs);
    unipool_stats now = stats(device);
    require(now.allocated == live, "the library counts other bytes as live than the program has");
    require(now.allocated_peak >= live, "the peak is below what is live");
  }
}

void Actor::audit() {
  if (!graphs_die(world_)) return;
  if (one_in(2)) {
    while (!graphs_.empty()) end_graph(graphs_.begin());
  }
  while (!held_.empty()) free_block();
  check_counters();
  restore_policy();
  uint64_t may_hold = 0;
  for (const Graph &graph : graphs_) may_hold += graph.may_hold;

  // Beside a graph the request is too large, and only makes the library gather all that it can.
  for (int device = 0; device < world_.devices; device++) {
    Stream &stream = pick_stream_on(device);
    std::optional<Block> most = make(array_kind(), stream, share(graphs_.empty() ? 0.9 : 1));
    require(most || !graphs_.empty(), "a request ran out of memory on an empty device");
    if (most) world_.free(*most, stream);
    if (!world_.markers) MUST(wrap_trim(device));
  }
  require(eventually([&] { return pending_on_all(world_) <= may_hold; }),
          "memory is held that no graph or running work uses");
  if (graphs_.empty() && world_.has(kSlowStreams)) check_that_a_slow_stream_delays_only_its_own();
}

void Actor::check_that_a_slow_stream_delays_only_its_own() {
  enter(streams_->front());
  CUstream slow = new_stream();
  CUstream maker = new_stream();
  CUstream reader = new_stream();
  auto pass_through = [&](CUstream through, size_t size) {
    void *ptr = alloc_as(UNIPOOL_STREAM_OUTLIVES_BLOCK, size, maker);
    MUST(unipool_adapter_record(ptr, through, 0, UNIPOOL_STREAM_OUTLIVES_BLOCK));
    drop(ptr, maker);
  };
  MUST(wrap_trim(0));
  size_t size = kMiB * (40 + choose_(40));
  {
    Gate gate(slow, 1s);
    pass_through(slow, kKiB);
    for (int lap = 0; lap < 8; lap++) {
      pass_through(reader, size);
      MUST(cuStreamSynchronize(reader));
    }
    require(stats().reserved < 4 * size, "a block waited for a stream that never used it");
  }
  for (CUstream stream : {slow, maker, reader}) {
    MUST(cuStreamSynchronize(stream));
    MUST(cuStreamDestroy_v2(stream));
  }
}

void check_nothing_is_left(World &world, bool unaided) {
  world.await_callbacks();
  for (const Block &block : std::exchange(world.mailbox, {}))
    world.free(block, {nullptr, block.device, UNIPOOL_STREAM_PERMANENT});
  restore_policy();
  for (int device = 0; device < world.devices; device++)
    require(!stats(device).allocated, "a free was lost");
  if (!graphs_die(world)) return;
  require(!unaided || !world.markers || eventually([&] { return !pending_on_all(world); }),
          "freed memory did not come back without a further call");
  require(eventually([] { return !wrap_trim(UNIPOOL_ALL_DEVICES) && !fake_cuda_outstanding(); }),
          "a trim left memory with the library");
}

}  // namespace model
