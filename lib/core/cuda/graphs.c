#include "lib/core/cuda/graphs.h"

#include <stdlib.h>
#include <string.h>

#include "lib/core/support/tuning.h"

static uint64_t id_of(CUstreamCaptureStatus status, cuuint64_t driver_id) {
  return status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? driver_id + 1 : 0;
}

CUresult unipool_capture_id(unipool_stream stream, uint64_t *id) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t driver_id = 0;
  CUresult result = unipool_cuda.capture_id(stream, &status, &driver_id);
  *id = id_of(status, driver_id);
  return result;
}

static CUresult graph_of(unipool_stream stream, CUgraph *graph, uint64_t *id) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t driver_id = 0;
  CUresult result = unipool_cuda.capture_graph(stream, &status, &driver_id, graph, NULL, NULL);
  *id = result ? 0 : id_of(status, driver_id);
  return result;
}

CUresult unipool_graph_watch(unipool_stream stream, uint64_t id, CUhostFn on_death,
                             void *argument) {
  if (!unipool_cuda.object_create) return CUDA_SUCCESS;
  CUgraph graph = NULL;
  CUuserObject object = NULL;
  uint64_t id_now;
  CUresult result = graph_of(stream, &graph, &id_now);
  if (id_now == id)
    result = unipool_cuda.object_create(&object, argument, on_death, 1,
                                        CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  if (result || id_now != id) {
    on_death(argument);
    return result;
  }
  result = unipool_cuda.graph_retain(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
  if (result) unipool_cuda.object_release(object, 1);
  return result;
}

static bool mentions(const void *bytes, size_t length, uintptr_t address, size_t size) {
  for (size_t at = 0; at + sizeof(uint64_t) <= length; at += sizeof(uint64_t)) {
    uint64_t word;
    memcpy(&word, (const char *)bytes + at, sizeof word);
    if (word - address < size) return true;
  }
  return false;
}

static bool kernel_may_use(CUgraphNode node, uintptr_t address, size_t size) {
  CUDA_KERNEL_NODE_PARAMS_v2 kernel;
  memset(&kernel, 0, sizeof kernel);
  if (!unipool_cuda.parameter_info || unipool_cuda.kernel_node(node, &kernel) || !kernel.func ||
      kernel.extra) {
    return true;
  }
  for (size_t index = 0, offset, length;; index++) {
    CUresult result = unipool_cuda.parameter_info(kernel.func, index, &offset, &length);
    if (result) return result != CUDA_ERROR_INVALID_VALUE; /* which means past the last */
    if (!kernel.kernelParams || mentions(kernel.kernelParams[index], length, address, size))
      return true;
  }
}

static bool node_may_use(CUgraphNode node, uintptr_t address, size_t size) {
  union {
    CUDA_MEMCPY3D copy;
    CUDA_MEMSET_NODE_PARAMS fill;
  } of;
  memset(&of, 0, sizeof of);
  CUgraphNodeType type;
  if (unipool_cuda.node_type(node, &type)) return true;
  switch (type) {
    case CU_GRAPH_NODE_TYPE_KERNEL:
      return kernel_may_use(node, address, size);
    case CU_GRAPH_NODE_TYPE_MEMCPY:
      return unipool_cuda.copy_node(node, &of.copy) || mentions(&of, sizeof of, address, size);
    case CU_GRAPH_NODE_TYPE_MEMSET:
      return unipool_cuda.fill_node(node, &of.fill) || mentions(&of, sizeof of, address, size);
    case CU_GRAPH_NODE_TYPE_HOST:
    case CU_GRAPH_NODE_TYPE_EMPTY:
    case CU_GRAPH_NODE_TYPE_WAIT_EVENT:
    case CU_GRAPH_NODE_TYPE_EVENT_RECORD:
      return false;
    default:
      return true;
  }
}

bool unipool_graph_may_use(unipool_stream stream, uintptr_t address, size_t size) {
  CUgraph graph = NULL;
  uint64_t id;
  size_t count = 0;
  if (!unipool_cuda.capture_graph || graph_of(stream, &graph, &id) || !id ||
      unipool_cuda.graph_nodes(graph, NULL, &count) ||
      count > UNIPOOL_NODES_ALWAYS_READ + size / UNIPOOL_BYTES_PER_NODE_READ) {
    return true;
  }
  if (!count) return false;
  CUgraphNode *nodes = malloc(count * sizeof(CUgraphNode));
  bool may_use = !nodes || unipool_cuda.graph_nodes(graph, nodes, &count);
  while (count && !may_use) may_use = node_may_use(nodes[--count], address, size);
  free(nodes);
  return may_use;
}
