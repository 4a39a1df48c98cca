#include "tests/stress/model.h"

#include <algorithm>

namespace model {

using namespace support;

namespace {

constexpr size_t kMostBlocks = 64;
constexpr size_t kMostGraphs = 3;
constexpr uint64_t kNoStream = 0;

// Only here is the thread relaxed, so that the library cannot lean on it.
void synchronize(CUstream stream) {
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  MUST(cuThreadExchangeStreamCaptureMode(&mode));
  MUST(cuStreamSynchronize(stream));
  MUST(cuThreadExchangeStreamCaptureMode(&mode));
}

bool has_stream_ids() {
  int version = 0;
  MUST(cuDriverGetVersion(&version));
  return version >= 12000;
}

}  // namespace

Actor::Actor(World &world, Choice choose) : world_(world), choose_(std::move(choose)) {
  for (int device = 0; device < world.devices; device++) {
    contexts_.push_back(use_device(device));
    streams_.push_back({nullptr, device, UNIPOOL_MORTAL, ++serials_});
    streams_.push_back({CU_STREAM_PER_THREAD, device, UNIPOOL_MORTAL, ++serials_});
    for (unipool_lifetime lifetime : {UNIPOOL_KEPT, UNIPOOL_HELD, UNIPOOL_MORTAL, UNIPOOL_MORTAL}) {
      streams_.push_back({new_stream(), device, lifetime, ++serials_});
    }
  }
}

Actor::Stream Actor::pick_stream() {
  Stream stream = streams_[choose_(streams_.size())];
  MUST(cuCtxSetCurrent(contexts_[stream.device]));
  return stream;
}

const Actor::Stream *Actor::find(uint64_t serial) const {
  auto found = std::find_if(streams_.begin(), streams_.end(),
                            [&](const Stream &stream) { return stream.serial == serial; });
  return found == streams_.end() ? nullptr : &*found;
}

size_t Actor::pick_size() {
  unsigned kind = choose_(200);
  if (kind < 150) return 512 * size_t{1 + choose_(4)} - choose_(100);
  return kind < 198 ? 4 + choose_(4 * kMiB) : kMiB * (1 + choose_(400));
}

bool Actor::allocate(Block &block, const Stream &stream, size_t size) {
  wrapped_alloc result =
      wrap_adapter_alloc({size, stream.device, stream.handle, stream.lifetime, 0});
  if (result.status == UNIPOOL_OUT_OF_MEMORY) return false;
  MUST(result.status);
  block = {result.ptr, size, stream.device,
           ++patterns_ * 31 + static_cast<unsigned>(address(this))};
  put(block.ptr, block.pattern, stream.handle);
  return true;
}

Actor::Held Actor::take_block() {
  std::swap(held_[choose_(held_.size())], held_.back());
  Held held = held_.back();
  held_.pop_back();
  return held;
}

// Orders `stream` after the block's last use, as a program must before it touches the block there.
void Actor::catch_up(const Held &held, const Stream &stream) {
  if (held.last == stream.serial) return;
  const Stream *last = find(held.last);
  CUevent event = nullptr;
  MUST(cuCtxSetCurrent(contexts_[last->device]));
  MUST(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  MUST(cuEventRecord(event, last->handle));
  MUST(cuCtxSetCurrent(contexts_[stream.device]));
  MUST(cuStreamWaitEvent(stream.handle, event, 0));
  MUST(cuEventDestroy_v2(event));
}

// The stand-in copies at once, so this sees the pattern without a wait that would hide a race.
void Actor::check(const Block &block, const Stream &stream) {
  MUST(cuCtxSetCurrent(contexts_[stream.device]));
  MUST(cuMemcpyDtoHAsync_v2(&seen_, address(block.ptr), sizeof seen_, stream.handle));
  MUST(seen_ != block.pattern);
}

void Actor::add_block() {
  Stream stream = pick_stream();
  Block block;
  if (allocate(block, stream, pick_size())) held_.push_back({block, stream.serial, stream.serial});
}

void Actor::use_elsewhere() {
  Held held = take_block();
  Stream stream = pick_stream();
  if (find(held.last)) {
    catch_up(held, stream);
    MUST(unipool_adapter_record(held.block.ptr, stream.handle, stream.device, stream.lifetime));
    check(held.block, stream);
    held.last = stream.serial;
  }
  held_.push_back(held);
}

void Actor::free_block() {
  Held held = take_block();
  if (const Stream *last = find(held.last)) check(held.block, *last);
  const Stream *home = find(held.home);
  Stream any = pick_stream();
  CUstream stream = home && choose_(4) ? home->handle : choose_(4) ? any.handle : UNIPOOL_NO_STREAM;
  // Before 12.0 a new stream with the old one's handle must be ordered by the program.
  if (!home && !has_stream_ids()) stream = UNIPOOL_NO_STREAM;
  MUST(unipool_adapter_free(held.block.ptr, stream, nullptr));
}

void Actor::replace_stream() {
  Stream &stream = streams_[choose_(streams_.size())];
  bool in_graph = std::any_of(graphs_.begin(), graphs_.end(), [&](const Graph &graph) {
    return graph.stream.serial == stream.serial;
  });
  if (stream.lifetime != UNIPOOL_MORTAL || stream.handle <= CU_STREAM_PER_THREAD || in_graph)
    return;
  MUST(cuCtxSetCurrent(contexts_[stream.device]));
  MUST(cuStreamDestroy_v2(stream.handle));
  stream.handle = new_stream(choose_(2));
  stream.serial = ++serials_;
}

// Hands a block to another thread to free, with work on it still pending.
void Actor::post_or_collect() {
  std::lock_guard<std::mutex> lock(world_.mailbox_lock);
  if (!world_.mailbox.empty() && choose_(2)) {
    held_.push_back({world_.mailbox.back(), kNoStream, kNoStream});
    world_.mailbox.pop_back();
  } else if (world_.mailbox.size() < kMostBlocks) {
    world_.mailbox.push_back(take_block().block);
  }
}

void Actor::capture(Stream stream) {
  bool announces = stream.lifetime == UNIPOOL_KEPT;
  Block older;
  Block temporary;
  Block output;
  if (!allocate(older, stream, pick_size())) return;
  if (announces) unipool_adapter_announce_capture(stream.device, 1);
  begin_capture(stream.handle);
  for (int i = 0; i < 2 && allocate(temporary, stream, kKiB); i++)
    release(temporary.ptr, stream.handle);
  bool has_output = allocate(output, stream, 4 + choose_(2 * kKiB));
  if (has_output) copy(output.ptr, older.ptr, stream.handle);
  release(older.ptr, stream.handle);
  CUgraphExec exec = end_capture(stream.handle, announces, stream.device);
  output.pattern = older.pattern;
  if (has_output) {
    graphs_.push_back({exec, stream, output});
  } else {
    MUST(cuGraphExecDestroy(exec));
  }
}

void Actor::replay_or_drop_graph(bool drop) {
  Graph graph = graphs_.back();
  MUST(cuCtxSetCurrent(contexts_[graph.stream.device]));
  MUST(cuGraphLaunch(graph.exec, graph.stream.handle));
  check(graph.output, graph.stream);
  if (!drop) return;
  graphs_.pop_back();
  bool output_first = choose_(2);
  if (output_first) release(graph.output.ptr, graph.stream.handle);
  MUST(cuGraphExecDestroy(graph.exec));
  if (!output_first) release(graph.output.ptr, graph.stream.handle);
}

void Actor::change_policy() {
  static const std::pair<const char *, const char *> changes[] = {
      {"limit", "off"},  {"limit", "off"},        {"limit", "30%"},        {"cache", "3%"},
      {"cache", "3%"},   {"cache", "64K"},        {"cache", "off"},        {"spill", "off"},
      {"spill", "200M"}, {"idle_release", "off"}, {"idle_release", "off"}, {"idle_release", "1ms"}};
  auto [name, value] = changes[choose_(std::size(changes))];
  MUST(wrap_set_option(name, value));
}

void Actor::step() {
  unsigned action = choose_(1000);
  if (action < 4) {
    Stream stream = pick_stream();
    if (!stream.handle || graphs_.size() == kMostGraphs) return;
    std::unique_lock<std::shared_mutex> alone(world_.unannounced_capture, std::defer_lock);
    std::shared_lock<std::shared_mutex> together(world_.unannounced_capture, std::defer_lock);
    stream.lifetime == UNIPOOL_KEPT ? together.lock() : alone.lock();
    return capture(stream);
  }
  std::shared_lock<std::shared_mutex> together(world_.unannounced_capture);
  if (action < 5) return change_policy();
  if (action < 6) return MUST(wrap_trim(static_cast<int>(choose_(world_.devices))));
  if (action < 12) return synchronize(pick_stream().handle);
  if (action < 20) return replace_stream();
  if (action < 30 && !graphs_.empty()) return replay_or_drop_graph(action < 23);
  if (held_.empty() || (action >= 500 && held_.size() < kMostBlocks)) return add_block();
  if (action < 50 && held_.size() < kMostBlocks) return post_or_collect();
  if (action < 130) return use_elsewhere();
  free_block();
}

void Actor::finish() {
  std::shared_lock<std::shared_mutex> together(world_.unannounced_capture);
  {
    std::lock_guard<std::mutex> lock(world_.mailbox_lock);
    for (const Block &block : world_.mailbox) held_.push_back({block, kNoStream, kNoStream});
    world_.mailbox.clear();
  }
  while (!graphs_.empty()) replay_or_drop_graph(true);
  while (!held_.empty()) free_block();
}

uint64_t Actor::live_bytes(int device) const {
  uint64_t sum = 0;
  for (const Held &held : held_) sum += held.block.device == device ? held.block.size : 0;
  for (const Graph &graph : graphs_) sum += graph.output.device == device ? graph.output.size : 0;
  return sum;
}

}  // namespace model
