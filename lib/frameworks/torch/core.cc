#include "lib/frameworks/torch/core.h"

#include <exception>
#include <string>

namespace unipool {
namespace {

thread_local std::string last_error;

}  // namespace

bool found_room(unipool_status status) {
  if (status != UNIPOOL_OUT_OF_MEMORY) check(status);
  return !status;
}

unipool_status guarded(c10::function_ref<void()> action) noexcept {
  try {
    action();
    return UNIPOOL_OK;
  } catch (const std::exception &error) {
    last_error = error.what();
    return dynamic_cast<const c10::OutOfMemoryError *>(&error) ? UNIPOOL_OUT_OF_MEMORY
                                                               : UNIPOOL_DRIVER_ERROR;
  }
}

void *take_plain(const unipool_request &request, c10::function_ref<void(void **)> take) {
  std::exception_ptr error;
  auto attempt = [&](void **ptr) {
    try {
      take(ptr);
      return UNIPOOL_OK;
    } catch (const c10::OutOfMemoryError &) {
      return UNIPOOL_OUT_OF_MEMORY;
    } catch (...) {
      error = std::current_exception();
      return UNIPOOL_DRIVER_ERROR;
    }
  };
  void *ptr = nullptr;
  unipool_status status = unipool_adapter_take_plain(
      &ptr, &request,
      [](void **to, size_t, void *call) { return (*static_cast<decltype(attempt) *>(call))(to); },
      &attempt);
  if (error) std::rethrow_exception(error);
  return found_room(status) ? ptr : nullptr;
}

unipool_stats stats_of(int device) {
  unipool_stats stats = {};
  stats.struct_size = sizeof stats;
  check(unipool_get_stats(&stats, device));
  return stats;
}

bool in_pool(const void *ptr) {
  unipool_block_info block;
  return unipool_adapter_find(const_cast<void *>(ptr), &block);
}

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  if (stream) C10_CUDA_CHECK(cudaStreamIsCapturing(stream, &status));
  return status != cudaStreamCaptureStatusNone;
}

extern "C" UNIPOOL_API const char *unipool_torch_last_error() { return last_error.c_str(); }

}  // namespace unipool
