// An actor's steps, and the life of its blocks outside graphs.
#include "tests/stress/model.h"

#include "tests/fake_driver/control.h"

namespace model {

using namespace support;

namespace {

constexpr size_t kMostBlocks = 48;

// The frameworks keep these apart, so a program may wait for a reader only before one sort.
bool is_large(size_t size) { return size > kMiB; }

void keep(Block &block, Stream &stream) {
  if (stream.lifetime != UNIPOOL_STREAM_OUTLIVES_BLOCK) return;
  stream.keepers++;
  block.kept.push_back(&stream);
}

}  // namespace

void World::free(const Block &block, Named stream) {
  claims.remove(block.ptr);
  MUST(block.kind->free(block.ptr, stream));
  for (Stream *kept : block.kept) kept->keepers--;
}

void World::await_callbacks() const {
  while (callbacks_due) std::this_thread::sleep_for(100us);
}

Actor::Actor(World &world, int number, Choice choose)
    : world_(world), number_(number), choose_(std::move(choose)) {
  {
    std::lock_guard<std::mutex> held(world.lock);
    streams_ = &world.streams.emplace_back();
  }
  // Owners of its own spare it from waiting for other threads' readers on the legacy stream.
  for (size_t index = 0; index < owners_.size(); index++) {
    std::string name = "framework" + std::to_string(number * owners_.size() + index);
    MUST(unipool_get_owner(&owners_[index], name.c_str()));
  }
  for (int device = 0; device < world.devices; device++) {
    add_streams(current_ = use_device(device), device, true);
    release(wrap_alloc(1, device, nullptr).ptr);  // so that the library knows of the device
  }
  if (!world.has(kOtherContexts)) return;
  add_streams(new_context(false, 0), 0, false);
  if (world.version >= 12040) add_streams(new_context(true, 0), 0, false);
}

Stream *Actor::home_of(const Block &block) {
  return block.home && block.home->life == block.home_life ? block.home : nullptr;
}

const BlockKind &Actor::pick_kind() {
  unsigned total = 0;
  for (const BlockKind &kind : block_kinds()) total += kind.weight;
  unsigned drawn = choose_(total);
  const BlockKind *kind = block_kinds().data();
  for (; drawn >= kind->weight; kind++) drawn -= kind->weight;
  return *kind;
}

size_t Actor::pick_size() {
  unsigned sort = choose_(200);
  if (sort < 120) return 512 * size_t{1 + choose_(4)} - choose_(100);
  if (sort < 150) return 1 + choose_(kMiB);
  if (sort < 160) return kMiB - 1 + choose_(3);
  if (sort < 196) return kMiB + choose_(12 * kMiB);
  return kMiB * (1 + choose_(world_.has(kOutOfMemory) && !gated_ ? 800 : 80));
}

// Empty if out of memory, which only an audit can call wrong.
std::optional<Block> Actor::obtain(const BlockKind &kind, Stream &stream, size_t size) {
  Block block = {&kind,     nullptr, size,        stream.device,
                 one_in(4), &stream, stream.life, stream.handle};
  bool captured = capturing_ && capturing_->stream == &stream;
  if (gated_ && !has_room(size, stream.device)) return std::nullopt;
  if (stream.handle <= CU_STREAM_PER_THREAD) enter(stream);
  unipool_status status = allocate_in_region(block, stream);
  if (status == UNIPOOL_OUT_OF_MEMORY) return std::nullopt;
  MUST(status);
  // As late as a native allocator allows: the allocation itself must not disturb the readers.
  if (kind.rule == Rule::kOwnStream && !captured)
    wait_for_all(stream, stream.owed[block.owner][is_large(size)]);
  world_.claims.add(block.ptr, size, captured ? capturing_ : nullptr);
  keep(block, stream);
  return block;
}

std::optional<Block> Actor::make(const BlockKind &kind, Stream &stream, size_t size) {
  std::optional<Block> block = obtain(kind, stream, size);
  if (!block) return block;
  if (kind.ready_at_once && !capturing_ && !gated_) {
    Stream &first = pick_stream_for(block->device);
    touch(*block, first, true);
    kind.rule == Rule::kWholeDevice ? wait_for(stream, first) : synchronize(first);
  }
  touch(*block, stream, true);
  return block;
}

void Actor::touch(const Block &block, const Stream &stream, bool writes) {
  if (stream.handle <= CU_STREAM_PER_THREAD) enter(stream);
  CUdeviceptr at = address(block.ptr);
  MUST(fake_cuda_kernel(writes ? at : 0, writes ? 0 : at, block.size, stream.handle));
}

void Actor::record(Block &block, Stream &stream) {
  if (stream.handle <= CU_STREAM_PER_THREAD) enter(stream);
  MUST(block.kind->record(block.ptr, stream));
  keep(block, stream);
}

void Actor::read_elsewhere(Block &block) {
  Stream *home = home_of(block);
  if (!home) return;
  Stream &reader = pick_stream_for(block.device);
  Rule rule = block.kind->rule;
  bool declares = rule == Rule::kNamedStreams || !world_.has(kUndeclaredReaders) || one_in(3);
  bool declares_first = declares && one_in(2);
  wait_for(reader, *home);
  if (declares_first) record(block, reader);
  touch(block, reader, false);
  if (declares && !declares_first) record(block, reader);
  if (!declares && rule == Rule::kOwnStream) block.undeclared |= reader.bit;
}

// The block is about to be freed, here or on another thread.
void Actor::disown(Block &block) {
  if (Stream *home = home_of(block))
    home->owed[block.owner][is_large(block.size)] |= block.undeclared;
  block.undeclared = 0;
  block.home = nullptr;
}

void Actor::allocate_block() {
  if (held_.size() >= kMostBlocks) return free_block();
  const BlockKind &kind = pick_kind();
  Stream &stream = pick_stream();
  if (std::optional<Block> block = make(kind, stream, pick_size()))
    held_.push_back(std::move(*block));
}

void Actor::free_block() {
  Block block = take_any(held_);
  Stream *home = home_of(block);
  if (home && one_in(4)) touch(block, *home, false);
  if (one_in(4)) read_elsewhere(block);
  Stream &stream = home && !one_in(3) ? *home : pick_stream();
  Named named = stream;
  bool is_default = stream.handle <= CU_STREAM_PER_THREAD;
  if (block.kind->rule == Rule::kNamedStreams && home && stream.device == block.device) {
    wait_for(stream, *home);
    touch(block, stream, false);
  }
  // A stream that a framework only wraps may have died while it is the current one.
  if (block.kind->rule == Rule::kOwnStream && dead_handle_ && world_.threads == 1 && one_in(20))
    named = {dead_handle_, block.device, UNIPOOL_STREAM_MAY_DIE};
  if (is_default) enter(stream);
  disown(block);
  world_.free(block, named);
}

// Frees arrays that another stream still reads, undeclared. Then it allocates another size, waits
// for the reader, and writes. Their memory may be split or merged for that, but not remapped.
void Actor::reallocate_under_a_reader() {
  Stream &stream = pick_stream();
  Stream &reader = pick_stream_for(stream.device);
  size_t size = one_in(4) ? pick_size() : kMiB * (2 + choose_(80));
  std::vector<Block> read;
  for (unsigned count = 1 + choose_(3); count--;) {
    if (std::optional<Block> block = make(array_kind(), stream, size))
      read.push_back(std::move(*block));
  }
  wait_for(reader, stream);
  for (Block &block : read) {
    touch(block, reader, false);
    block.undeclared |= reader.bit;
    if (stream.handle <= CU_STREAM_PER_THREAD) enter(stream);
    disown(block);
    world_.free(block, stream);
  }
  size_t other_size = one_in(2) ? size / 2 + 1 : size + size / 2 * (1 + choose_(4));
  if (std::optional<Block> block = make(array_kind(), stream, other_size))
    held_.push_back(std::move(*block));
  if (held_.size() > kMostBlocks) free_block();
}

void Actor::free_in_callback(Block block) {
  struct Errand {
    World &world;
    Block block;
  };
  auto *errand = new Errand{world_, std::move(block)};
  disown(errand->block);
  world_.callbacks_due++;
  Stream &stream = pick_stream();
  enter(stream);
  CUhostFn run = [](void *argument) {
    std::unique_ptr<Errand> own(static_cast<Errand *>(argument));
    own->world.free(own->block, {nullptr, own->block.device, UNIPOOL_STREAM_PERMANENT});
    own->world.callbacks_due--;
  };
  MUST(cuLaunchHostFunc(stream.handle, run, errand));
  if (!one_in(4)) synchronize(stream);
}

// Hands a block to another thread to free, with work on it still pending.
void Actor::post_or_collect() {
  std::lock_guard<std::mutex> held(world_.lock);
  if (!world_.mailbox.empty() && one_in(2)) {
    held_.push_back(take_any(world_.mailbox));
  } else if (world_.mailbox.size() < kMostBlocks) {
    Block block = take_any(held_);
    // The next thread may use it at any time, and so it must never sleep.
    if (block.region) return held_.push_back(std::move(block));
    disown(world_.mailbox.emplace_back(std::move(block)));
  }
}

void Actor::change_policy() {
  static const std::pair<const char *, const char *> changes[] = {
      {"limit", "30%"}, {"host_limit", "300M"}, {"cache", "3%"},        {"cache", "64K"},
      {"cache", "off"}, {"spill", "200M"},      {"idle_release", "1ms"}};
  auto [name, value] = changes[choose_(std::size(changes))];
  MUST(wrap_set_option(name, one_in(5) ? value : ""));
}

// The first send takes a process from the pool to mapped pages. With the cache off its segment is
// not kept, so that all memory still comes back.
void Actor::send_block() {
  unipool_export exported;
  int descriptor;
  Stream &stream = pick_stream();
  region_ = 0;  // a sent block would keep its region awake
  MUST(wrap_set_option("cache", "off"));
  std::optional<Block> block = make(array_kind(), stream, 200 * kMiB + 512);
  MUST(wrap_set_option("cache", ""));
  if (!block) return;
  unipool_adapter_export(block->ptr, &exported, &descriptor);  // spilled memory is refused
  held_.push_back(std::move(*block));
}

void Actor::step() {
  unsigned action = choose_(10000);
  auto drawn = [&](unsigned weight) {
    bool hit = action < weight;
    action -= weight;  // after a hit it wraps, and nothing else is drawn
    return hit;
  };
  bool alone = world_.threads == 1;
  if (drawn(200)) focus_ = choose_(streams_->size());
  if (drawn(50) && alone) return check_counters();
  if (drawn(3) && alone) return audit();
  if (drawn(50)) return synchronize(pick_stream());
  if (drawn(5)) return MUST(wrap_trim(static_cast<int>(choose_(world_.devices))));
  if (drawn(10) && world_.has(kOutOfMemory)) return change_policy();
  if (drawn(1) && world_.sends) return send_block();
  if (drawn(50) && world_.has(kDyingStreams)) return replace_stream();
  if (drawn(3) && world_.has(kOtherContexts)) return replace_context();
  if (drawn(25) && (world_.has(kCaptures) || world_.has(kFailedCaptures))) return capture();
  if (drawn(75) && !graphs_.empty()) return replay();
  if (drawn(1) && world_.has(kSlowStreams)) {
    Stream &stream = pick_stream();
    enter(stream);
    gate_.emplace(stream.handle, 1ms);
  }
  if (drawn(15) && alone && world_.has(kGatedStreams)) return run_beside_a_gate();
  if (drawn(60) && world_.has(kRegions) && world_.maps) return change_region();
  if (drawn(8) && region_) return sleep_and_wake();
  if (drawn(100) && world_.has(kUndeclaredReaders)) return reallocate_under_a_reader();
  if (held_.empty() || drawn(4500)) return allocate_block();
  if (drawn(8) && world_.has(kCallbacks)) return free_in_callback(take_any(held_));
  if (drawn(200) && !alone) return post_or_collect();
  if (drawn(800)) return read_elsewhere(held_[choose_(held_.size())]);
  free_block();
}

void Actor::finish() {
  {
    std::lock_guard<std::mutex> held(world_.lock);
    while (!world_.mailbox.empty()) held_.push_back(take_any(world_.mailbox));
  }
  while (!graphs_.empty()) end_graph(graphs_.begin());
  while (!held_.empty()) free_block();
  // The next actor with these owners knows nothing of this one's readers.
  for (Stream &stream : *streams_) stop_reading(stream);
  for (bool green : {false, true}) destroy_context(green);
}

}  // namespace model
