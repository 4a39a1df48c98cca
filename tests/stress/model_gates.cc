// Stretches of a program during which one stream cannot finish, as when a collective waits for its
// peer. The library may wait only when out of memory or in a trim, and these stretches have
// neither.
#include "tests/fake_driver/control.h"
#include "tests/stress/model.h"

namespace model {

using namespace support;

namespace {

// A step may poll each context a few times, for some microseconds each.
constexpr uint64_t kMostMarkersInAStep = 5000;

bool refuse_to_wait(bool (*)(void *), void *) {
  require(false, "the library began to wait for the device, with memory to spare");
  return false;
}

}  // namespace

// A request may take a whole segment, and the driver rounds that up.
bool Actor::has_room(size_t size, int device) {
  return size + 96 * kMiB <= stats(device).device_free;
}

void Actor::step_without_waiting() {
  unsigned action = choose_(100);
  if (action < 2 && world_.has(kCaptures)) return capture();
  if (action < 4 && !graphs_.empty()) return replay();
  if (action < 8) return void(focus_ = choose_(streams_->size()));
  if (action < 20 && world_.has(kUndeclaredReaders)) return reallocate_under_a_reader();
  if (action < 55 || held_.empty()) return allocate_block();
  if (action < 65) return read_elsewhere(held_[choose_(held_.size())]);
  free_block();
}

void Actor::run_beside_a_gate() {
  world_.await_callbacks();
  for (const char *name : {"limit", "host_limit"}) MUST(wrap_set_option(name, ""));
  // Each pool tests the driver when it starts, and the host's starts with its first block.
  give(pinned_with(1, UNIPOOL_REUSE_AFTER_STREAMS));
  for (int device = 0; device < world_.devices; device++) {
    if (!has_room(share(0.25), device)) MUST(wrap_trim(device));
  }
  Stream &stream = pick_stream();
  enter(stream);
  Gate gate(stream.handle);
  gated_ = true;
  unipool_adapter_set_waiter(refuse_to_wait);
  uint64_t waits = fake_cuda_waits();
  for (unsigned steps = 1 + choose_(150); steps--;) {
    uint64_t markers = fake_cuda_calls("cuTexObjectCreate");
    step_without_waiting();
    require(gate.holds(), "a call returned only once the gated stream had finished");
    require(fake_cuda_waits() == waits, "a driver call blocked on the gated stream");
    require(fake_cuda_calls("cuTexObjectCreate") - markers <= kMostMarkersInAStep,
            "a call kept polling the gated stream");
  }
  unipool_adapter_set_waiter(nullptr);
  gated_ = false;
}

}  // namespace model
