// Fills, copies and kernels, and what a graph's nodes tell of them.
#include <algorithm>
#include <cstring>

#include "tests/fake_driver/control.h"
#include "tests/fake_driver/model.h"

struct CUfunc_st {};

namespace fake {
namespace {

CUfunc_st only_kernel;

// A fill stands for a kernel too.
template <typename Word>
CUresult fill(CUdeviceptr address, Word value, size_t count, CUstream handle) {
  Stream *stream = nullptr;
  FAKE_TRY(resolve_for_work(handle, stream));
  size_t size = count * sizeof(Word);
  if (overruns(address, size)) return kInvalidValue;
  auto work = [=](Stream &on) {
    use(on, enqueue(on), address, size, Access::kWrite);
    require_peer_access(on, address);
    std::fill_n(reinterpret_cast<Word *>(address), count, value);
  };
  return submit(*stream, work, NodeParameters{CU_GRAPH_NODE_TYPE_MEMSET, address, 0, size});
}

CUresult copy(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream handle, bool to_device) {
  Stream *stream = nullptr;
  FAKE_TRY(resolve_for_work(handle, stream));
  if (overruns(from, size) || (to_device && overruns(to, size))) return kInvalidValue;
  auto work = [=](Stream &on) {
    Step step = enqueue(on);
    use(on, step, from, size, Access::kRead);
    if (to_device) use(on, step, to, size, Access::kWrite);
    memmove(reinterpret_cast<void *>(to), reinterpret_cast<void *>(from), size);
  };
  return submit(*stream, work, NodeParameters{CU_GRAPH_NODE_TYPE_MEMCPY, to, from, size});
}

CUresult upload(CUdeviceptr to, const void *from, size_t size, CUstream handle) {
  Stream *stream = nullptr;
  FAKE_TRY(resolve_for_work(handle, stream));
  if (overruns(to, size)) return kInvalidValue;
  auto work = [=](Stream &on) {
    use(on, enqueue(on), to, size, Access::kWrite);
    memmove(reinterpret_cast<void *>(to), from, size);
  };
  auto source = reinterpret_cast<CUdeviceptr>(from);
  return submit(*stream, work, NodeParameters{CU_GRAPH_NODE_TYPE_MEMCPY, to, source, size});
}

// Only a node with parameters is ever handed out.
NodeParameters &parameters_of(CUgraphNode node) {
  if (!node->parameters) violation("a node was used that no graph has listed");
  return *node->parameters;
}

}  // namespace
}  // namespace fake

using namespace fake;

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t count, CUstream stream) {
  FAKE_CALL_BEHIND_FREES(0);
  return fill(address, value, count, stream);
}

CUresult cuMemsetD32Async(CUdeviceptr address, unsigned value, size_t count, CUstream stream) {
  FAKE_CALL_BEHIND_FREES(0);
  return fill(address, value, count, stream);
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  FAKE_CALL_BEHIND_FREES(0);
  return copy(to, from, size, stream, true);
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t size, CUstream handle) {
  FAKE_CALL_BEHIND_FREES(0);
  return upload(to, from, size, handle);
}

extern "C" CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr *on_device, void *on_host, unsigned) {
  FAKE_CALL(0);
  *on_device = reinterpret_cast<CUdeviceptr>(on_host);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t size, CUstream stream) {
  FAKE_CALL_BEHIND_FREES(0);
  return copy(reinterpret_cast<CUdeviceptr>(to), from, size, stream, false);
}

extern "C" CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t size) {
  FAKE_TRY(cuMemcpyHtoDAsync_v2(to, from, size, nullptr));
  return cuStreamSynchronize(nullptr);
}

extern "C" CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t size) {
  FAKE_TRY(cuMemcpyDtoHAsync_v2(to, from, size, nullptr));
  return cuStreamSynchronize(nullptr);
}

CUresult fake_cuda_kernel(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream handle) {
  FAKE_CALL_BEHIND_FREES(0);
  Stream *stream = nullptr;
  FAKE_TRY(resolve_for_work(handle, stream));
  auto work = [=](Stream &on) {
    Step step = enqueue(on);
    for (auto [address, access] : {std::pair(from, Access::kRead), std::pair(to, Access::kWrite)}) {
      if (!address) continue;
      use(on, step, address, size, access);
      require_peer_access(on, address);
    }
  };
  return submit(*stream, work, NodeParameters{CU_GRAPH_NODE_TYPE_KERNEL, to, from, size});
}

CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType *type) {
  FAKE_CALL(0);
  *type = parameters_of(node).type;
  return CUDA_SUCCESS;
}

CUresult cuGraphMemsetNodeGetParams(CUgraphNode node, CUDA_MEMSET_NODE_PARAMS *described) {
  FAKE_CALL(0);
  const NodeParameters &own = parameters_of(node);
  if (own.type != CU_GRAPH_NODE_TYPE_MEMSET) return kInvalidValue;
  enum { kDestination = 0, kWidth = 3 };
  *described = {};
  described->words[kDestination] = own.to;
  described->words[kWidth] = own.size;
  return CUDA_SUCCESS;
}

CUresult cuGraphMemcpyNodeGetParams(CUgraphNode node, CUDA_MEMCPY3D *described) {
  FAKE_CALL(0);
  const NodeParameters &own = parameters_of(node);
  if (own.type != CU_GRAPH_NODE_TYPE_MEMCPY) return kInvalidValue;
  enum { kSource = 6, kDestination = 17, kWidth = 22 };
  *described = {};
  described->words[kSource] = own.from;
  described->words[kDestination] = own.to;
  described->words[kWidth] = own.size;
  return CUDA_SUCCESS;
}

CUresult cuGraphKernelNodeGetParams_v2(CUgraphNode node, CUDA_KERNEL_NODE_PARAMS_v2 *described) {
  FAKE_CALL(12000);
  NodeParameters &own = parameters_of(node);
  if (own.type != CU_GRAPH_NODE_TYPE_KERNEL) return kInvalidValue;
  node->kernel_arguments = {&own.to, &own.from, &own.size};
  *described = {};
  described->func = &only_kernel;
  described->kernelParams = node->kernel_arguments.data();
  return CUDA_SUCCESS;
}

CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t *offset, size_t *size) {
  FAKE_CALL(12040);
  if (function != &only_kernel) return kInvalidHandle;
  if (index >= std::tuple_size_v<decltype(CUgraphNode_st::kernel_arguments)>) return kInvalidValue;
  *size = sizeof(uint64_t);
  *offset = index * *size;
  return CUDA_SUCCESS;
}
