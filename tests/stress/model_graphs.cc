// An actor's captures and graphs. Nobody tells the library of them.
#include "tests/stress/model.h"

namespace model {

using namespace support;

namespace {

constexpr size_t kMostGraphs = 3;

// The most that a block of this size may take.
uint64_t padded(size_t size) { return size + size / 4 + 512; }

}  // namespace

// While a blocking stream is captured, nobody may use its context's legacy stream.
Stream *Actor::pick_stream_to_capture() {
  Stream &stream = pick_stream();
  bool shares_legacy = stream.blocking && stream.in_primary && world_.threads > 1;
  return stream.handle && !shares_legacy ? &stream : nullptr;
}

void Actor::add_temporary(Graph &graph, Stream *branch) {
  const BlockKind &kind = pick_kind();
  if (kind.ready_at_once) return;
  Stream &stream = *graph.stream;
  std::optional<Block> block = make(kind, stream, std::min(pick_size(), 40 * kMiB));
  if (!block) return;
  world_.claims.add_to_graph(block->ptr, block->size, &graph);
  graph.may_hold += padded(block->size);
  if (branch && one_in(2)) {
    wait_for(*branch, stream);
    touch(*block, *branch, false);
    record(*block, *branch);
  }
  if (one_in(4)) return graph.outputs.push_back(std::move(*block));
  if (stream.handle == CU_STREAM_PER_THREAD) enter(stream);
  world_.free(*block, stream);
}

// The graph knows nothing of this block, so it is held only where the library cannot know that.
void Actor::drop_during_capture(Graph &graph) {
  if (held_.empty()) return;
  Block block = take_any(held_);
  Stream &current = one_in(2) ? pick_stream() : *graph.stream;
  bool reads_graph = world_.version >= 12040 && block.kind->rule == Rule::kOwnStream;
  if (current.handle == graph.stream->handle ? !reads_graph
                                             : block.home_handle == graph.stream->handle) {
    graph.may_hold += padded(block.size);
  }
  if (current.handle <= CU_STREAM_PER_THREAD) enter(current);
  disown(block);
  world_.free(block, current);
}

// It queues no work, which on the legacy stream could break the capture.
void Actor::allocate_during_capture(const Graph &graph) {
  Stream &stream = pick_stream();
  if (&stream == graph.stream) return;
  const BlockKind &kind = pick_kind();
  // Waiting for an array's readers would be work.
  if (graph.stream->blocking && kind.rule == Rule::kOwnStream) return;
  if (std::optional<Block> block = obtain(kind, stream, pick_size()))
    held_.push_back(std::move(*block));
}

void Actor::capture() {
  Stream *picked = pick_stream_to_capture();
  if (!picked) return;
  if (graphs_.size() == kMostGraphs) end_graph(graphs_.begin());
  Stream &stream = *picked;
  bool fails = world_.has(kFailedCaptures) && (!world_.has(kCaptures) || one_in(5));

  // The library asks a stream that may be dead nothing, so it would not see this block's drop.
  std::optional<Block> input;
  if (stream.lifetime != UNIPOOL_STREAM_MAY_DIE && one_in(2))
    input = make(array_kind(), pick_stream_for(stream.device), std::min(pick_size(), 40 * kMiB));
  if (input) wait_for(stream, *input->home);
  stop_reading(stream);

  enter(stream);
  Stream branch;
  bool forks = one_in(3);
  if (forks) {
    static_cast<Named &>(branch) = {new_stream(), stream.device, UNIPOOL_STREAM_MAY_DIE};
    MUST(cuEventCreate(&branch.event, CU_EVENT_DISABLE_TIMING));
  }
  Graph &graph = *(capturing_ = &graphs_.emplace_back());
  graph.stream = &stream;
  stream.keepers++;
  MUST(cuStreamBeginCapture_v2(stream.handle, static_cast<int>(choose_(3))));
  if (forks) wait_for(branch, stream);
  if (input) {
    touch(*input, stream, false);
    world_.claims.add_to_graph(input->ptr, input->size, &graph);
    graph.may_hold += padded(input->size);
    world_.free(*input, stream);
  }
  for (unsigned steps = choose_(12); steps--;) {
    unsigned action = choose_(40);
    if (action < 20) {
      add_temporary(graph, forks ? &branch : nullptr);
    } else if (action < 30) {
      drop_during_capture(graph);
    } else if (action < 39) {
      allocate_during_capture(graph);
    } else if (!gated_) {
      MUST(wrap_trim(stream.device));
    }
  }
  if (forks) wait_for(stream, branch);

  if (fails) {
    world_.claims.remove_graph(&graph);
    require(try_to_synchronize(stream), "a captured stream was synchronized");
    if (std::optional<Block> late = obtain(array_kind(), stream, pick_size()))
      world_.free(*late, stream);
    drop_during_capture(graph);
  }
  enter(stream);
  CUgraph captured = nullptr;
  CUresult ended = cuStreamEndCapture(stream.handle, &captured);
  capturing_ = nullptr;
  require(fails || !ended, "a capture was broken");
  if (forks) {
    MUST(cuEventDestroy_v2(branch.event));
    MUST(cuStreamDestroy_v2(branch.handle));
  }
  if (fails) return end_graph(std::prev(graphs_.end()));
  MUST(cuGraphInstantiateWithFlags(&graph.exec, captured, 0));
  MUST(cuGraphDestroy(captured));
  if (!world_.has(kCallbacks) || gated_ || !one_in(5)) return;
  if (std::optional<Block> later = make(array_kind(), stream, 30 * kMiB))
    free_in_callback(std::move(*later));
}

// Launches may still be running, and the outputs go before the graph or after it.
void Actor::end_graph(std::list<Graph>::iterator graph) {
  enter(*graph->stream);
  while (!graph->outputs.empty() && one_in(2))
    world_.free(take_any(graph->outputs), *graph->stream);
  world_.claims.remove_graph(&*graph);
  if (graph->exec) MUST(cuGraphExecDestroy(graph->exec));
  for (Block &output : graph->outputs) held_.push_back(std::move(output));
  graph->stream->keepers--;
  graphs_.erase(graph);
}

void Actor::replay() {
  auto graph = std::next(graphs_.begin(), choose_(graphs_.size()));
  enter(*graph->stream);
  if (!graph->outputs.empty() && one_in(4)) world_.free(take_any(graph->outputs), *graph->stream);
  MUST(cuGraphLaunch(graph->exec, graph->stream->handle));
  if (one_in(4)) end_graph(graph);
}

}  // namespace model
