// An actor's regions. It has two of its own, so no other thread touches a block while that sleeps.
#include "tests/fake_driver/control.h"
#include "tests/stress/model.h"

namespace model {

using namespace support;

std::string Actor::region_name(int region) const {
  return std::to_string(number_) + (region == 1 ? " weights" : " cache");
}

unipool_status Actor::allocate_in_region(Block &block, Stream &stream) {
  if (region_) MUST(unipool_push_region(region_name(region_).c_str()));
  unipool_status status =
      block.kind->allocate(&block.ptr, block.size, stream, owners_[block.owner]);
  if (region_) MUST(unipool_pop_region());
  block.region = block.kind->counted ? region_ : 0;
  return status;
}

void Actor::change_region() { region_ = static_cast<int>(choose_(3)); }

// It frees the sleeper's blocks, and works on others.
void Actor::live_beside_a_sleeper(int region) {
  auto awake = std::stable_partition(held_.begin(), held_.end(),
                                     [&](const Block &block) { return block.region != region; });
  std::vector<Block> sleeping(std::make_move_iterator(awake), std::make_move_iterator(held_.end()));
  held_.erase(awake, held_.end());
  region_ = one_in(2) ? 0 : 3 - region;
  for (unsigned steps = choose_(30); steps--;) {
    if (!sleeping.empty() && one_in(4)) {
      Block block = take_any(sleeping);
      Stream &stream = pick_stream();
      if (stream.handle <= CU_STREAM_PER_THREAD) enter(stream);
      disown(block);
      world_.free(block, stream);
    } else if (one_in(20)) {
      MUST(wrap_trim(static_cast<int>(choose_(world_.devices))));
    } else {
      held_.empty() || one_in(2) ? allocate_block() : free_block();
    }
  }
  region_ = region;
  for (Block &block : sleeping) held_.push_back(std::move(block));
}

// What has been allocated meanwhile, here or on another thread, may be in the way.
void Actor::wake(int region) {
  unipool_status status;
  while ((status = unipool_wake(region_name(region).c_str(), nullptr)) == UNIPOOL_OUT_OF_MEMORY) {
    MUST(wrap_set_option("limit", ""));
    while (!graphs_.empty()) end_graph(graphs_.begin());
    for (unsigned count = 1 + choose_(8); count-- && !held_.empty();) {
      Block block = take_any(held_);
      enter(streams_->front());
      disown(block);
      world_.free(block, streams_->front());
    }
  }
  MUST(status);
}

void Actor::sleep_and_wake() {
  const int region = region_;
  const std::string name = region_name(region);
  Stream &stream = pick_stream_on(0);
  std::optional<Block> witness = make(array_kind(), stream, sizeof(unsigned) + pick_size());
  if (!witness) return;
  const unsigned value = choose_(1000);
  enter(stream);
  put(witness->ptr, value, stream.handle);

  // The fake driver's copies are real and slow, so each sleep earns only a few MiB of them.
  size_t size = witness->size + 32 * kMiB;
  for (const Block &block : held_) size += block.region == region ? block.size : 0;
  bool keep = (world_.may_copy += 4 * kMiB) >= static_cast<int64_t>(size);
  uint64_t moved = 0;
  unipool_status status = unipool_sleep(name.c_str(), keep, &moved);
  if (keep) world_.may_copy -= static_cast<int64_t>(moved);
  bool other_thread_captures = status == UNIPOOL_UNSUPPORTED && world_.threads > 1;
  if (status != UNIPOOL_OUT_OF_MEMORY && !other_thread_captures) MUST(status);
  if (!status) {
    Block refused = {&array_kind(), nullptr, pick_size()};
    require(allocate_in_region(refused, stream) == UNIPOOL_ASLEEP,
            "a sleeping region gave a block");
    live_beside_a_sleeper(region);
    wake(region);
  }
  enter(stream);
  if (keep || status) {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    MUST(cuThreadExchangeStreamCaptureMode(&mode));
    require(get(witness->ptr, stream.handle) == value, "a sleep lost a block's contents");
    MUST(cuThreadExchangeStreamCaptureMode(&mode));
  }
  world_.free(*witness, stream);
}

}  // namespace model
