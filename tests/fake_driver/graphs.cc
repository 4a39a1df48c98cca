// Stream capture, graphs and the user objects that they keep alive.
#include <algorithm>
#include <utility>

#include "tests/fake_driver/model.h"

struct CUgraph_st {
  std::shared_ptr<fake::Capture> capture;
};

struct CUgraphExec_st {
  std::shared_ptr<fake::Capture> capture;
};

struct CUuserObject_st {
  std::shared_ptr<void> payload;
};

namespace fake {
namespace {

std::vector<CUgraph> &open_graphs() {
  static auto *instance = new std::vector<CUgraph>;
  return *instance;
}

thread_local auto capture_mode = static_cast<CUstreamCaptureMode>(0);

CUgraph graph_of(const Stream &stream) {
  return *std::find_if(open_graphs().begin(), open_graphs().end(),
                       [&](CUgraph graph) { return graph->capture == stream.capture; });
}

CUresult describe(CUstream handle, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph) {
  Stream *stream = nullptr;
  FAKE_TRY(resolve(handle, stream));
  if (handle <= CU_STREAM_LEGACY && blocking_capture_open(stream->device)) {
    return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  }
  const Capture *capture = stream->capture.get();
  *status = static_cast<CUstreamCaptureStatus>(capture ? 1 + capture->invalidated : 0);
  if (capture && id) *id = capture->id;
  if (capture && graph) *graph = graph_of(*stream);
  return CUDA_SUCCESS;
}

}  // namespace

bool blocking_capture_open(int device) {
  return std::any_of(open_graphs().begin(), open_graphs().end(), [&](CUgraph graph) {
    return graph->capture->device == device && graph->capture->blocking;
  });
}

bool invalidate_captures(int device, bool only_blocking) {
  bool any = false;
  for (CUgraph graph : open_graphs()) {
    Capture &capture = *graph->capture;
    if (capture.device != device || (only_blocking && !capture.blocking)) continue;
    any = capture.invalidated = true;
  }
  return any;
}

CUresult require_relaxed() {
  if (capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED || open_graphs().empty()) return CUDA_SUCCESS;
  for (CUgraph graph : open_graphs()) graph->capture->invalidated = true;
  return kCaptureUnsupported;
}

CUresult submit(Stream &stream, const std::function<void(Stream &)> &work) {
  Capture *capture = stream.capture.get();
  if (!capture) {
    work(stream);
    return CUDA_SUCCESS;
  }
  auto position = std::find(capture->streams.begin(), capture->streams.end(), &stream);
  capture->nodes.push_back({static_cast<size_t>(position - capture->streams.begin()), work});
  return capture->invalidated ? kCaptureInvalidated : CUDA_SUCCESS;
}

}  // namespace fake

using namespace fake;

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  FAKE_CALL(0);
  std::swap(capture_mode, *mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  FAKE_CALL(0);
  return describe(stream, status, nullptr, nullptr);
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id) {
  FAKE_CALL(0);
  return describe(stream, status, id, nullptr);
}

CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id,
                                   CUgraph *graph, const CUgraphNode **, size_t *) {
  FAKE_CALL(11030);
  return describe(stream, status, id, graph);
}

CUresult cuStreamBeginCapture_v2(CUstream handle, int) {
  FAKE_CALL(0);
  static uint64_t captures = 0;
  Stream *stream = nullptr;
  FAKE_TRY(resolve(handle, stream));
  if (handle <= CU_STREAM_LEGACY || stream->capture) return kCaptureUnsupported;
  stream->capture = std::make_shared<Capture>();
  stream->capture->id = ++captures;
  stream->capture->device = stream->device;
  stream->capture->blocking = stream->blocking;
  stream->capture->streams = {stream};
  open_graphs().push_back(new CUgraph_st{stream->capture});
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph *graph) {
  FAKE_CALL(0);
  Stream *stream = nullptr;
  FAKE_TRY(resolve(handle, stream));
  if (!stream->capture) return kInvalidValue;
  *graph = graph_of(*stream);
  open_graphs().erase(std::find(open_graphs().begin(), open_graphs().end(), *graph));
  Capture &capture = *(*graph)->capture;
  capture.open = false;
  // A real driver fails a capture that a stream has joined and not left. This knows of one case.
  if (capture.streams.size() > 1 && capture.nodes.back().stream != 0) capture.invalidated = true;
  for (Stream *member : capture.streams) member->capture.reset();
  if (!capture.invalidated) return CUDA_SUCCESS;
  delete std::exchange(*graph, nullptr);
  return kCaptureInvalidated;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *exec, CUgraph graph, unsigned long long) {
  FAKE_CALL(0);
  *exec = new CUgraphExec_st{graph->capture};
  return CUDA_SUCCESS;
}

// Each captured stream gets a timeline of its own, so that races within a graph show too.
CUresult cuGraphLaunch(CUgraphExec exec, CUstream handle) {
  FAKE_CALL(0);
  Stream *stream = nullptr;
  FAKE_TRY(resolve_for_work(handle, stream));
  enqueue(*stream);
  std::vector<Stream> branches;
  while (branches.size() < exec->capture->streams.size()) {
    branches.push_back(new_stream(stream->device, false));
    branches.back().clock = stream->clock;
  }
  for (const Capture::Node &node : exec->capture->nodes) node.work(branches[node.stream]);
  for (const Stream &branch : branches) stream->clock.merge(branch.clock);
  enqueue(*stream);
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec exec) {
  FAKE_CALL(0);
  delete exec;
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
  FAKE_CALL(0);
  delete graph;
  return CUDA_SUCCESS;
}

CUresult cuUserObjectCreate(CUuserObject *object, void *argument, CUhostFn destroy, unsigned,
                            unsigned) {
  FAKE_CALL(11030);
  *object = new CUuserObject_st{std::shared_ptr<void>(argument, destroy)};
  return CUDA_SUCCESS;
}

CUresult cuUserObjectRelease(CUuserObject object, unsigned) {
  FAKE_CALL_ALWAYS(11030);
  delete object;
  return call.injected();
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned, unsigned) {
  FAKE_CALL(11030);
  graph->capture->objects.push_back(object->payload);
  delete object;
  return CUDA_SUCCESS;
}
