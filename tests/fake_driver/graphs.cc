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

enum { kGlobal, kThreadLocal, kRelaxed };
thread_local int capture_mode = kGlobal;

CUgraph graph_of(const Stream &stream) {
  return *std::find_if(open_graphs().begin(), open_graphs().end(),
                       [&](CUgraph graph) { return graph->capture == stream.capture; });
}

bool blocking_capture_open(CUcontext context) {
  return std::any_of(open_graphs().begin(), open_graphs().end(), [&](CUgraph graph) {
    return graph->capture->context == context && graph->capture->blocking;
  });
}

CUgraph close_capture(const Stream &stream) {
  CUgraph graph = graph_of(stream);
  open_graphs().erase(std::find(open_graphs().begin(), open_graphs().end(), graph));
  graph->capture->open = false;
  for (Stream *member : graph->capture->streams) member->capture.reset();
  return graph;
}

CUresult describe(CUstream handle, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph) {
  Stream *stream = nullptr;
  FAKE_TRY(resolve(handle, stream));
  if (handle <= CU_STREAM_LEGACY && blocking_capture_open(stream->context)) {
    return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  }
  const Capture *capture = stream->capture.get();
  *status = static_cast<CUstreamCaptureStatus>(capture ? 1 + capture->invalidated : 0);
  if (capture && id) *id = capture->id;
  if (capture && graph) *graph = graph_of(*stream);
  return CUDA_SUCCESS;
}

}  // namespace

bool invalidate_captures(CUcontext context, bool only_blocking) {
  bool any = false;
  for (CUgraph graph : open_graphs()) {
    Capture &capture = *graph->capture;
    bool hit = only_blocking ? capture.context == context && capture.blocking
                             : capture.context == context || capture.context->whole == context;
    if (hit) any = capture.invalidated = true;
  }
  return any;
}

void abandon_capture(Stream &stream) { delete close_capture(stream); }

CUresult require_relaxed() {
  if (capture_mode == kRelaxed) return CUDA_SUCCESS;
  bool forbidden = false;
  for (CUgraph graph : open_graphs()) {
    Capture &capture = *graph->capture;
    bool own = capture.thread == std::this_thread::get_id();
    if (own ? capture.mode != kRelaxed : capture.mode == kGlobal && capture_mode == kGlobal) {
      forbidden = capture.invalidated = true;
    }
  }
  return forbidden ? kCaptureUnsupported : CUDA_SUCCESS;
}

CUresult submit(Stream &stream, const std::function<void(Stream &)> &work,
                const std::optional<NodeParameters> &parameters) {
  Capture *capture = stream.capture.get();
  if (!capture) {
    work(stream);
    return CUDA_SUCCESS;
  }
  auto position = std::find(capture->streams.begin(), capture->streams.end(), &stream);
  capture->nodes.push_back(
      {static_cast<size_t>(position - capture->streams.begin()), work, parameters});
  return capture->invalidated ? kCaptureInvalidated : CUDA_SUCCESS;
}

}  // namespace fake

using namespace fake;

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  FAKE_CALL_ANYWHERE(0);
  FAKE_TRY(call.injected());
  *mode = static_cast<CUstreamCaptureMode>(std::exchange(capture_mode, *mode));
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  FAKE_CALL_ANYWHERE(0);
  FAKE_TRY(call.injected());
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

CUresult cuStreamBeginCapture_v2(CUstream handle, int mode) {
  FAKE_CALL_BEHIND_FREES(0);
  static uint64_t captures = 0;
  Stream *stream = nullptr;
  FAKE_TRY(resolve(handle, stream));
  if (handle <= CU_STREAM_LEGACY || stream->capture) return kCaptureUnsupported;
  stream->capture = std::make_shared<Capture>();
  stream->capture->id = ++captures;
  stream->capture->context = stream->context;
  stream->capture->mode = mode;
  stream->capture->thread = std::this_thread::get_id();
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
  Capture &capture = *stream->capture;
  if (capture.mode != kRelaxed && capture.thread != std::this_thread::get_id()) {
    capture.invalidated = true;
    return kCaptureWrongThread;
  }
  *graph = close_capture(*stream);
  // A real driver fails a capture that a stream has joined and not left. This knows of one case.
  if (capture.streams.size() > 1 && capture.nodes.back().stream != 0) capture.invalidated = true;
  if (!capture.invalidated) return CUDA_SUCCESS;
  delete std::exchange(*graph, nullptr);
  return kCaptureInvalidated;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *exec, CUgraph graph, unsigned long long) {
  FAKE_CALL(0);
  *exec = new CUgraphExec_st{graph->capture};
  return CUDA_SUCCESS;
}

// Each stream that joined gets a timeline of its own, so that races within a graph show too.
CUresult cuGraphLaunch(CUgraphExec exec, CUstream handle) {
  FAKE_CALL_BEHIND_FREES(0);
  Stream *stream = nullptr;
  FAKE_TRY(resolve_for_work(handle, stream));
  enqueue(*stream);
  std::vector<Stream> branches;
  while (branches.size() + 1 < exec->capture->streams.size()) {
    branches.push_back(new_stream(stream->context, false));
    branches.back().clock = stream->clock;
  }
  for (const CUgraphNode_st &node : exec->capture->nodes) {
    node.work(node.stream ? branches[node.stream - 1] : *stream);
  }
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

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
  FAKE_CALL(0);
  size_t found = 0;
  for (CUgraphNode_st &node : graph->capture->nodes) {
    if (!node.parameters || (nodes && found == *count)) continue;
    if (nodes) nodes[found] = &node;
    found++;
  }
  *count = found;
  return CUDA_SUCCESS;
}

CUresult cuUserObjectCreate(CUuserObject *object, void *argument, CUhostFn destroy, unsigned,
                            unsigned) {
  FAKE_CALL(11030);
  *object = new CUuserObject_st{
      std::shared_ptr<void>(argument, [destroy](void *held) { run_after_call(destroy, held); })};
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
