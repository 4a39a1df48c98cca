// Streams, events and the order between their work. Work takes effect when it is queued, and counts
// as pending until the host has observed it; only a host function really holds a stream up.
#include <algorithm>
#include <list>
#include <map>
#include <thread>

#include "tests/fake_driver/model.h"

struct CUstream_st {
  std::unique_ptr<fake::Stream> stream;  // empty once destroyed
};

struct CUevent_st {
  int device = 0;
  std::shared_ptr<fake::Clock> clock = std::make_shared<fake::Clock>();
  std::weak_ptr<fake::Capture> capture;
  bool captured = false;
};

namespace fake {
namespace {

struct Timeline {
  int device = 0;
  uint64_t queued = 0;
  uint64_t observed = 0;
  uint64_t settled = 0;
};

struct State {
  std::vector<Timeline> timelines{1};
  std::set<uint32_t> unsettled;
  std::list<Step> gates;
  std::map<int, Stream> legacy;
  std::map<int, Clock> blocking_work;
  std::set<CUstream> handles;
  std::vector<CUstream> dead_handles;
  std::set<CUevent> events;
};

State &state() {
  static auto *instance = new State;
  return *instance;
}

Stream &default_stream(std::map<int, Stream> &streams, int device) {
  if (!streams.count(device)) streams[device] = new_stream(device, true);
  return streams[device];
}

Clock all_work(int device) {
  Clock clock;
  for (uint32_t index : state().unsettled) {
    const Timeline &timeline = state().timelines[index];
    if (timeline.device == device) clock.add({index, timeline.queued});
  }
  return clock;
}

void await(const Clock &clock, bool settles) {
  wait_until([&] { return clock.finished(); });
  clock.observe(settles);
  release_above_thresholds();
}

CUevent_st &live(CUevent event) {
  if (!state().events.count(event)) violation("a destroyed event was used");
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

}  // namespace

bool settled(Step step) { return step.nth <= state().timelines[step.timeline].settled; }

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
  return step.nth <= state().timelines[step.timeline].observed ||
         std::any_of(steps_.begin(), steps_.end(), [&](Step own) {
           return own.timeline == step.timeline && own.nth >= step.nth;
         });
}

bool Clock::finished() const {
  return std::none_of(state().gates.begin(), state().gates.end(),
                      [&](Step gate) { return follows(gate); });
}

void Clock::observe(bool settles) const {
  for (Step step : steps_) {
    Timeline &timeline = state().timelines[step.timeline];
    timeline.observed = std::max(timeline.observed, step.nth);
    if (settles) timeline.settled = std::max(timeline.settled, step.nth);
    if (timeline.settled == timeline.queued) state().unsettled.erase(step.timeline);
  }
}

Stream new_stream(int device, bool blocking) {
  state().timelines.push_back({device});
  return {device, blocking, static_cast<uint32_t>(state().timelines.size() - 1), {}, {}};
}

Step enqueue(Stream &stream) {
  Timeline &timeline = state().timelines[stream.timeline];
  if (timeline.settled == timeline.queued) state().unsettled.insert(stream.timeline);
  Step step = {stream.timeline, ++timeline.queued};
  stream.clock.add(step);
  if (stream.blocking) {
    Stream &legacy = default_stream(state().legacy, stream.device);
    Clock &blocking_work = state().blocking_work[stream.device];
    stream.clock.merge(&stream == &legacy ? blocking_work : legacy.clock);
    if (&stream != &legacy) blocking_work.merge(stream.clock);
  }
  return step;
}

CUresult resolve(CUstream handle, Stream *&stream) {
  if (handle > CU_STREAM_PER_THREAD) {
    if (!state().handles.count(handle)) violation("a destroyed stream was used");
    stream = handle->stream.get();
    return CUDA_SUCCESS;
  }
  thread_local std::map<int, Stream> per_thread;
  int device = 0;
  FAKE_TRY(current_device(device));
  stream = &default_stream(handle == CU_STREAM_PER_THREAD ? per_thread : state().legacy, device);
  return CUDA_SUCCESS;
}

CUresult resolve_for_work(CUstream handle, Stream *&stream) {
  FAKE_TRY(resolve(handle, stream));
  bool implicit = handle <= CU_STREAM_LEGACY && invalidate_captures(stream->device, true);
  return implicit ? CUDA_ERROR_STREAM_CAPTURE_IMPLICIT : CUDA_SUCCESS;
}

CUresult synchronize_device(int device) {
  if (invalidate_captures(device, false)) return kCaptureUnsupported;
  await(all_work(device), true);
  return CUDA_SUCCESS;
}

void destroy_streams_and_events(int device) {
  for (CUstream handle : std::set<CUstream>(state().handles)) {
    if (handle->stream->device != device) continue;
    state().handles.erase(handle);
    state().dead_handles.insert(state().dead_handles.begin(), handle);
  }
  for (CUevent event : std::set<CUevent>(state().events)) {
    if (event->device == device && state().events.erase(event)) delete event;
  }
}

}  // namespace fake

using namespace fake;

CUresult cuStreamCreate(CUstream *handle, unsigned flags) {
  FAKE_CALL(0);
  int device = 0;
  FAKE_TRY(current_device(device));
  if (state().dead_handles.empty()) state().dead_handles.push_back(new CUstream_st);
  *handle = state().dead_handles.back();
  state().dead_handles.pop_back();
  (*handle)->stream =
      std::make_unique<Stream>(new_stream(device, !(flags & CU_STREAM_NON_BLOCKING)));
  state().handles.insert(*handle);
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy_v2(CUstream handle) {
  FAKE_CALL(0);
  if (!state().handles.erase(handle)) violation("a stream was destroyed twice");
  handle->stream.reset();
  state().dead_handles.push_back(handle);
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext *context) {
  FAKE_CALL(0);
  Stream *stream = nullptr;
  FAKE_TRY(resolve(handle, stream));
  *context = context_of(stream->device);
  return CUDA_SUCCESS;
}

CUresult cuStreamGetId(CUstream handle, unsigned long long *id) {
  FAKE_CALL(12000);
  Stream *stream = nullptr;
  FAKE_TRY(resolve(handle, stream));
  *id = stream->timeline;
  return refuse_capturing(*stream);
}

CUresult cuStreamSynchronize(CUstream handle) {
  FAKE_CALL(0);
  FAKE_TRY(require_relaxed());
  Stream *stream = nullptr;
  FAKE_TRY(resolve_for_work(handle, stream));
  FAKE_TRY(refuse_capturing(*stream));
  enqueue(*stream);
  await(Clock(stream->clock), true);
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  FAKE_CALL(0);
  int device = 0;
  FAKE_TRY(current_device(device));
  return synchronize_device(device);
}

CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void *argument) {
  FAKE_CALL(0);
  Stream *stream = nullptr;
  FAKE_TRY(resolve_for_work(handle, stream));
  enqueue(*stream);
  Clock before = stream->clock;
  auto gate = state().gates.insert(state().gates.end(), enqueue(*stream));
  std::thread([=] {
    under_lock_and_wake([&] { wait_until([&] { return before.finished(); }); });
    function(argument);
    under_lock_and_wake([&] { state().gates.erase(gate); });
  }).detach();
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned) {
  FAKE_CALL(0);
  int device = 0;
  FAKE_TRY(current_device(device));
  *event = new CUevent_st;
  (*event)->device = device;
  state().events.insert(*event);
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(CUevent event) {
  FAKE_CALL_ALWAYS(0);
  live(event);
  state().events.erase(event);
  delete event;
  return call.injected();
}

CUresult cuEventRecord(CUevent handle, CUstream stream_handle) {
  FAKE_CALL(0);
  Stream *stream = nullptr;
  FAKE_TRY(resolve_for_work(stream_handle, stream));
  CUevent_st &event = live(handle);
  if (event.device != stream->device) return kInvalidHandle;
  event = {event.device, std::make_shared<Clock>(), stream->capture, stream->capture != nullptr};
  return submit(*stream, [clock = event.clock](Stream &on) {
    enqueue(on);
    *clock = on.clock;
  });
}

CUresult cuCtxRecordEvent(CUcontext context, CUevent handle) {
  FAKE_CALL(12050);
  CUevent_st &event = live(handle);
  if (context != context_of(event.device)) return kInvalidHandle;
  if (invalidate_captures(event.device, false)) return kCaptureUnsupported;
  event = {event.device, std::make_shared<Clock>(all_work(event.device)), {}, false};
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream_handle, CUevent handle, unsigned) {
  FAKE_CALL(0);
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
  return submit(*stream, [clock = event.clock](Stream &on) { on.clock.merge(*clock); });
}

CUresult cuEventQuery(CUevent handle) {
  FAKE_CALL(0);
  FAKE_TRY(require_relaxed());
  const CUevent_st &event = live(handle);
  FAKE_TRY(refuse_captured(event));
  if (!event.clock->finished()) return CUDA_ERROR_NOT_READY;
  event.clock->observe(false);
  return CUDA_SUCCESS;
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
  if (open_capture(live(start))) return CUDA_ERROR_CAPTURED_EVENT;
  return start->captured ? kInvalidValue : CUDA_SUCCESS;
}
