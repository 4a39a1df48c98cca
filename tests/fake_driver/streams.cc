// Streams, events and the order between their work. Work takes effect when it is queued, and counts
// as pending until the host has observed it; only a host function really holds a stream up.
#include <algorithm>
#include <cstdlib>
#include <list>
#include <map>
#include <thread>

#include "tests/fake_driver/model.h"

struct CUstream_st {
  std::unique_ptr<fake::Stream> stream;  // empty once destroyed
};

struct CUevent_st {
  CUcontext context = nullptr;
  std::shared_ptr<fake::Clock> clock = std::make_shared<fake::Clock>();
  std::weak_ptr<fake::Capture> capture;
  bool captured = false;
};

namespace fake {
namespace {

struct Timeline {
  CUcontext context = nullptr;
  uint64_t queued = 0;
  uint64_t observed = 0;
  uint64_t settled = 0;
  uint64_t last_free = 0;
};

struct Streams {
  std::deque<Timeline> timelines{1};
  std::set<uint32_t> unsettled;
  std::list<Step> gates;
  std::set<CUstream> handles;
  std::vector<CUstream> dead_handles;
  std::set<CUevent> events;
};

Streams &all_streams() {
  static auto *instance = new Streams;
  return *instance;
}

Stream &legacy_stream(CUcontext context) {
  if (!context->legacy) context->legacy = new_stream(context, true);
  return *context->legacy;
}

Stream &per_thread_stream(CUcontext context) {
  thread_local std::map<CUcontext, std::pair<unsigned long long, Stream>> streams;
  auto &[context_id, stream] = streams[context];
  if (context_id != context->id) stream = new_stream(context, true);
  context_id = context->id;
  return stream;
}

void await(const Clock &clock, bool settles) {
  wait_for_work(clock, false);
  clock.observe(settles);
  release_settled_memory();
}

CUevent_st &live(CUevent event) {
  if (!all_streams().events.count(event)) violation("a destroyed event was used");
  return *event;
}

std::shared_ptr<Capture> open_capture(const CUevent_st &event) {
  std::shared_ptr<Capture> capture = event.capture.lock();
  return capture && capture->open ? capture : nullptr;
}

CUresult refuse_captured(const CUevent_st &event) {
  if (!event.captured) return CUDA_SUCCESS;
  std::shared_ptr<Capture> capture = open_capture(event);
  if (!capture) return kInvalidValue;
  capture->invalidated = true;
  return CUDA_ERROR_CAPTURED_EVENT;
}

CUresult refuse_capturing(const Stream &stream) {
  if (!stream.capture) return CUDA_SUCCESS;
  stream.capture->invalidated = true;
  return kCaptureUnsupported;
}

CUresult work_to_wait_for(CUstream handle, Clock &work) {
  FAKE_TRY(require_relaxed());
  Stream *stream = nullptr;
  FAKE_TRY(resolve_for_work(handle, stream));
  FAKE_TRY(refuse_capturing(*stream));
  enqueue(*stream);
  work = stream->clock;
  return CUDA_SUCCESS;
}

CUresult query(const Clock &work) {
  if (!work.finished()) return CUDA_ERROR_NOT_READY;
  work.observe(false);
  return CUDA_SUCCESS;
}

void start_host_function(Stream &stream, CUhostFn function, void *argument) {
  enqueue(stream);
  Clock before = stream.clock;
  auto gate = all_streams().gates.insert(all_streams().gates.end(), enqueue(stream));
  // That is how XLA learns that work has ended. Tests that hold a stream up must learn nothing.
  static const bool tells_host = variable("FAKE_CUDA_HOST_FUNCTIONS_TELL", 0);
  std::thread([=] {
    under_lock_and_wake([&] {
      wait_until([&] { return before.finished(); });
      if (tells_host) before.observe(false);
    });
    run_as_host_function(function, argument);
    under_lock_and_wake([&] { all_streams().gates.erase(gate); });
  }).detach();
}

}  // namespace

bool observed(Step step) { return step.nth <= all_streams().timelines[step.timeline].observed; }

bool settled(Step step) { return step.nth <= all_streams().timelines[step.timeline].settled; }

void Clock::add(Step step) {
  for (Step &own : steps_) {
    if (own.timeline != step.timeline) continue;
    own.nth = std::max(own.nth, step.nth);
    return;
  }
  steps_.push_back(step);
}

void Clock::merge(const Clock &other) {
  if (&other == this) return;
  steps_.erase(std::remove_if(steps_.begin(), steps_.end(), settled), steps_.end());
  for (Step step : other.steps_) {
    if (!settled(step)) add(step);
  }
}

bool Clock::follows(Step step) const {
  return observed(step) || std::any_of(steps_.begin(), steps_.end(), [&](Step own) {
           return own.timeline == step.timeline && own.nth >= step.nth;
         });
}

bool Clock::finished() const {
  return std::none_of(all_streams().gates.begin(), all_streams().gates.end(),
                      [&](Step gate) { return follows(gate); });
}

void Clock::observe(bool settles) const {
  for (Step step : steps_) {
    Timeline &timeline = all_streams().timelines[step.timeline];
    timeline.observed = std::max(timeline.observed, step.nth);
    if (settles) timeline.settled = std::max(timeline.settled, step.nth);
    // With no free to settle the two are the same, and clocks can drop the step.
    if (timeline.last_free <= timeline.settled) timeline.settled = timeline.observed;
    if (timeline.settled == timeline.queued) all_streams().unsettled.erase(step.timeline);
  }
}

Stream new_stream(CUcontext context, bool blocking) {
  all_streams().timelines.push_back({context});
  auto timeline = static_cast<uint32_t>(all_streams().timelines.size() - 1);
  return {context, context->device, blocking, timeline, {}, {}};
}

Step enqueue(Stream &stream) {
  Timeline &timeline = all_streams().timelines[stream.timeline];
  if (timeline.settled == timeline.queued) all_streams().unsettled.insert(stream.timeline);
  Step step = {stream.timeline, ++timeline.queued};
  stream.clock.add(step);
  if (stream.blocking) {
    Stream &legacy = legacy_stream(stream.context);
    Clock &blocking_work = stream.context->blocking_work;
    stream.clock.merge(&stream == &legacy ? blocking_work : legacy.clock);
    if (&stream != &legacy) blocking_work.merge(stream.clock);
  }
  return step;
}

void mark_free(const Stream &stream) {
  Timeline &timeline = all_streams().timelines[stream.timeline];
  timeline.last_free = timeline.queued;
}

void order_after(Stream &stream, const Clock &earlier) {
  stream.clock.merge(earlier);
  Clock foreign;
  for (Step step : earlier.steps()) {
    if (all_streams().timelines[step.timeline].context != stream.context) foreign.add(step);
  }
  stream.context->foreign_work.merge(foreign);
  if (stream.context->whole != stream.context) stream.context->whole->foreign_work.merge(foreign);
}

Clock all_work(CUcontext context) {
  Clock clock = context->foreign_work;
  for (uint32_t index : all_streams().unsettled) {
    const Timeline &timeline = all_streams().timelines[index];
    if (timeline.context == context || timeline.context->whole == context) {
      clock.add({index, timeline.queued});
    }
  }
  return clock;
}

CUresult resolve(CUstream handle, Stream *&stream) {
  if (handle > CU_STREAM_PER_THREAD) {
    if (!all_streams().handles.count(handle)) violation("a destroyed stream was used");
    stream = handle->stream.get();
    return CUDA_SUCCESS;
  }
  CUcontext context = nullptr;
  FAKE_TRY(current_context(context));
  stream = handle == CU_STREAM_PER_THREAD ? &per_thread_stream(context) : &legacy_stream(context);
  return CUDA_SUCCESS;
}

CUresult resolve_for_work(CUstream handle, Stream *&stream) {
  FAKE_TRY(resolve(handle, stream));
  bool implicit = handle <= CU_STREAM_LEGACY && invalidate_captures(stream->context, true);
  return implicit ? CUDA_ERROR_STREAM_CAPTURE_IMPLICIT : CUDA_SUCCESS;
}

CUresult synchronize_context(CUcontext context) {
  if (invalidate_captures(context, false)) return kCaptureUnsupported;
  await(all_work(context), true);
  return CUDA_SUCCESS;
}

void destroy_streams_and_events(CUcontext context) {
  context->legacy.reset();
  for (CUstream handle : std::set<CUstream>(all_streams().handles)) {
    if (handle->stream->context != context) continue;
    all_streams().handles.erase(handle);
    all_streams().dead_handles.insert(all_streams().dead_handles.begin(), handle);
  }
  for (CUevent event : std::set<CUevent>(all_streams().events)) {
    if (event->context == context && all_streams().events.erase(event)) delete event;
  }
}

}  // namespace fake

using namespace fake;

CUresult cuStreamCreate(CUstream *handle, unsigned flags) {
  FAKE_CALL_BEHIND_FREES(0);
  CUcontext context = nullptr;
  FAKE_TRY(current_context(context));
  if (all_streams().dead_handles.empty()) all_streams().dead_handles.push_back(new CUstream_st);
  *handle = all_streams().dead_handles.back();
  all_streams().dead_handles.pop_back();
  (*handle)->stream =
      std::make_unique<Stream>(new_stream(context, !(flags & CU_STREAM_NON_BLOCKING)));
  all_streams().handles.insert(*handle);
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy_v2(CUstream handle) {
  FAKE_CALL(0);
  if (!all_streams().handles.erase(handle)) violation("a stream was destroyed twice");
  if (handle->stream->capture) abandon_capture(*handle->stream);
  release_memory_freed_on(*handle->stream);
  handle->stream.reset();
  all_streams().dead_handles.push_back(handle);
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext *context) {
  FAKE_CALL(0);
  Stream *stream = nullptr;
  FAKE_TRY(resolve(handle, stream));
  if (stream->capture && stream->capture->invalidated) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  *context = stream->context;
  return CUDA_SUCCESS;
}

CUresult cuStreamGetId(CUstream handle, unsigned long long *id) {
  FAKE_CALL_ANYWHERE(12000);
  FAKE_TRY(call.injected());
  Stream *stream = nullptr;
  FAKE_TRY(resolve(handle, stream));
  *id = stream->timeline;
  return refuse_capturing(*stream);
}

CUresult cuStreamQuery(CUstream handle) {
  FAKE_CALL(0);
  Clock work;
  FAKE_TRY(work_to_wait_for(handle, work));
  return query(work);
}

CUresult cuStreamSynchronize(CUstream handle) {
  FAKE_CALL(0);
  Clock work;
  FAKE_TRY(work_to_wait_for(handle, work));
  await(work, true);
  return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void *argument) {
  FAKE_CALL_BEHIND_FREES(0);
  Stream *stream = nullptr;
  FAKE_TRY(resolve_for_work(handle, stream));
  return submit(
      *stream, [=](Stream &on) { start_host_function(on, function, argument); },
      NodeParameters{CU_GRAPH_NODE_TYPE_HOST});
}

CUresult cuEventCreate(CUevent *event, unsigned) {
  FAKE_CALL_BEHIND_FREES(0);
  CUcontext context = nullptr;
  FAKE_TRY(current_context(context));
  *event = new CUevent_st{context};
  all_streams().events.insert(*event);
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(CUevent event) {
  FAKE_CALL_ALWAYS(0);
  live(event);
  all_streams().events.erase(event);
  delete event;
  return call.injected();
}

CUresult cuEventRecord(CUevent handle, CUstream stream_handle) {
  FAKE_CALL_BEHIND_FREES(0);
  Stream *stream = nullptr;
  FAKE_TRY(resolve_for_work(stream_handle, stream));
  CUevent_st &event = live(handle);
  if (event.context != stream->context && event.context != stream->context->whole)
    return kInvalidHandle;
  event = {event.context, std::make_shared<Clock>(), stream->capture, stream->capture != nullptr};
  return submit(*stream, [clock = event.clock](Stream &on) {
    enqueue(on);
    *clock = on.clock;
  });
}

CUresult cuStreamWaitEvent(CUstream stream_handle, CUevent handle, unsigned) {
  FAKE_CALL_BEHIND_FREES(0);
  Stream *stream = nullptr;
  FAKE_TRY(resolve_for_work(stream_handle, stream));
  const CUevent_st &event = live(handle);
  std::shared_ptr<Capture> capture = open_capture(event);
  if (capture && !stream->capture) {
    stream->capture = capture;
    capture->streams.push_back(stream);
  }
  if (capture != stream->capture) return refuse_capturing(*stream);
  if (event.captured && !capture) return kInvalidValue;
  return submit(*stream, [clock = event.clock](Stream &on) { order_after(on, *clock); });
}

CUresult cuEventQuery(CUevent handle) {
  FAKE_CALL_BEHIND_FREES(0);
  FAKE_TRY(require_relaxed());
  const CUevent_st &event = live(handle);
  FAKE_TRY(refuse_captured(event));
  return query(*event.clock);
}

CUresult cuEventSynchronize(CUevent handle) {
  FAKE_CALL(0);
  FAKE_TRY(require_relaxed());
  const CUevent_st &event = live(handle);
  FAKE_TRY(refuse_captured(event));
  await(Clock(*event.clock), true);
  return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float *elapsed, CUevent start, CUevent) {
  FAKE_CALL(0);
  *elapsed = 0;
  std::shared_ptr<Capture> capture = open_capture(live(start));
  if (capture && !capture->invalidated) return CUDA_ERROR_CAPTURED_EVENT;
  return start->captured ? kInvalidValue : CUDA_SUCCESS;
}
