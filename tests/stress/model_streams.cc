// An actor's streams and contexts, and the order between them.
#include "tests/stress/model.h"

namespace model {

using namespace support;

void Actor::add_streams(CUcontext context, int device, bool primary) {
  auto add = [&](CUstream handle, unipool_lifetime lifetime) {
    Stream &stream = streams_->emplace_back();
    static_cast<Named &>(stream) = {handle, device, lifetime};
    stream.context = context;
    stream.in_primary = primary;
    stream.bit = StreamSet{1} << (streams_->size() - 1);
    open(stream);
  };
  add(nullptr, primary ? UNIPOOL_STREAM_PERMANENT : UNIPOOL_STREAM_MAY_DIE);
  add(CU_STREAM_PER_THREAD, UNIPOOL_STREAM_MAY_DIE);
  add(UNIPOOL_NO_STREAM, UNIPOOL_STREAM_MAY_DIE);
  if (!primary) return;
  add(UNIPOOL_NO_STREAM, UNIPOOL_STREAM_PERMANENT);
  add(UNIPOOL_NO_STREAM, UNIPOOL_STREAM_PERMANENT);
  add(UNIPOOL_NO_STREAM, UNIPOOL_STREAM_OUTLIVES_BLOCK);
}

// Creates the stream, unless it is a default one.
void Actor::open(Stream &stream) {
  enter(stream);
  bool is_default = stream.handle <= CU_STREAM_PER_THREAD;
  stream.blocking = is_default || one_in(4);
  if (!is_default) stream.handle = new_stream(stream.blocking ? 0 : CU_STREAM_NON_BLOCKING);
  MUST(cuEventCreate(&stream.event, CU_EVENT_DISABLE_TIMING));
}

// The library cannot wait for a context that it has never met, so each allocates once.
CUcontext Actor::new_context(bool green, int device) {
  CUcontext context = nullptr;
  if (green) {
    context = green_context(device, &green_);
  } else {
    MUST(cuCtxCreate_v2(&context, 0, device));
    MUST(cuCtxPopCurrent_v2(&context));
  }
  MUST(cuCtxSetCurrent(current_ = context));
  release(wrap_alloc(1, device, nullptr).ptr);
  return other_contexts_[green] = context;
}

void Actor::enter(const Stream &stream) {
  if (current_ != stream.context) MUST(cuCtxSetCurrent(current_ = stream.context));
}

// Staying with one stream for a while makes it meet its own freed blocks.
Stream &Actor::pick_stream() { return (*streams_)[one_in(2) ? choose_(streams_->size()) : focus_]; }

Stream &Actor::pick_stream_on(int device) {
  size_t index = choose_(streams_->size());
  while ((*streams_)[index].device != device) index = (index + 1) % streams_->size();
  return (*streams_)[index];
}

// One whose kernels can reach the device's memory.
Stream &Actor::pick_stream_for(int device) {
  return pick_stream_on(world_.peers ? static_cast<int>(choose_(world_.devices)) : device);
}

void Actor::wait_for(const Stream &later, const Stream &earlier) {
  if (&later == &earlier) return;
  if (earlier.handle <= CU_STREAM_PER_THREAD) enter(earlier);
  MUST(cuEventRecord(earlier.event, earlier.handle));
  if (later.handle <= CU_STREAM_PER_THREAD) enter(later);
  MUST(cuStreamWaitEvent(later.handle, earlier.event, 0));
}

void Actor::wait_for_all(const Stream &later, StreamSet &earlier, StreamSet among) {
  for (StreamSet left = earlier & among; left; left &= left - 1)
    wait_for(later, (*streams_)[__builtin_ctzll(left)]);
  earlier &= ~among;
}

// Only here is the thread relaxed, so that the library cannot lean on it.
CUresult Actor::try_to_synchronize(const Stream &stream) {
  enter(stream);
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  MUST(cuThreadExchangeStreamCaptureMode(&mode));
  CUresult result = cuStreamSynchronize(stream.handle);
  MUST(cuThreadExchangeStreamCaptureMode(&mode));
  return result;
}

// Nobody can wait for a stream that is captured or destroyed, so those who would do it now.
void Actor::stop_reading(const Stream &stream) {
  for (Block &block : held_) {
    if (Stream *home = home_of(block)) wait_for_all(*home, block.undeclared, stream.bit);
  }
  for (Stream &home : *streams_) {
    for (auto &of_owner : home.owed) {
      for (StreamSet &readers : of_owner) wait_for_all(home, readers, stream.bit);
    }
  }
}

void Actor::retire(Stream &stream) {
  stop_reading(stream);
  // Before 12.0 nothing tells a new stream from the dead one whose handle it has.
  if (world_.version < 12000) {
    for (const Stream &reader : *streams_) {
      if (reader.event) wait_for(stream, reader);
    }
    synchronize(stream);
  }
  for (auto &of_owner : stream.owed) of_owner[0] = of_owner[1] = 0;
  stream.life++;
  MUST(cuEventDestroy_v2(std::exchange(stream.event, nullptr)));
}

void Actor::replace_stream() {
  Stream &stream = pick_stream();
  if (stream.lifetime == UNIPOOL_STREAM_PERMANENT || stream.handle <= CU_STREAM_PER_THREAD ||
      stream.keepers) {
    return;
  }
  retire(stream);
  CUstream old = stream.handle;
  bool handle_is_reused = !one_in(3);
  if (handle_is_reused) MUST(cuStreamDestroy_v2(old));
  open(stream);
  if (!handle_is_reused) MUST(cuStreamDestroy_v2(dead_handle_ = old));
}

void Actor::destroy_context(bool green) {
  CUcontext context = std::exchange(other_contexts_[green], nullptr);
  if (!context) return;
  for (Stream &stream : *streams_) {
    if (stream.event && stream.context == context) retire(stream);
  }
  enter(streams_->front());
  MUST(green ? cuGreenCtxDestroy(green_) : cuCtxDestroy_v2(context));
}

void Actor::replace_context() {
  bool green = one_in(2);
  CUcontext old = other_contexts_[green];
  auto keeps_it = [&](const Stream &stream) { return stream.context == old && stream.keepers; };
  if (!old || std::any_of(streams_->begin(), streams_->end(), keeps_it)) return;
  destroy_context(green);
  CUcontext context = new_context(green, 0);
  for (Stream &stream : *streams_) {
    if (stream.event) continue;
    stream.context = context;
    open(stream);
  }
}

}  // namespace model
