// The border between PyTorch, which throws, and unipool's core, which returns a status.
#pragma once

#include <c10/core/Device.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/Exception.h>
#include <c10/util/FunctionRef.h>

#include "lib/core/adapter.h"

namespace unipool {

inline c10::Device cuda(int device) {
  return {c10::DeviceType::CUDA, static_cast<c10::DeviceIndex>(device)};
}

inline c10::DeviceIndex current_device() {
  c10::DeviceIndex device = 0;
  C10_CUDA_CHECK(c10::cuda::GetDevice(&device));
  return device;
}

// PyTorch never destroys its own streams. One made elsewhere has its handle as its id.
inline unipool_lifetime lifetime_of(const c10::cuda::CUDAStream &stream, cudaStream_t handle) {
  bool external = handle && stream.id() == reinterpret_cast<c10::StreamId>(handle);
  return external ? UNIPOOL_STREAM_MAY_DIE : UNIPOOL_STREAM_PERMANENT;
}

// Throws for any failure.
inline void check(unipool_status status) {
  TORCH_CHECK(!status, "unipool: ", unipool_last_error());
}

// False if out of memory, which unipool_last_error() then explains. Throws for any other failure.
bool found_room(unipool_status status);

// Runs `action` for a caller in C. An exception becomes a status and unipool_torch_last_error().
unipool_status guarded(c10::function_ref<void()> action) noexcept;

// As unipool_adapter_take_plain, for a `take` that throws. NULL if out of memory.
void *take_plain(const unipool_request &request, c10::function_ref<void(void **)> take);

unipool_stats stats_of(int device);
bool in_pool(const void *ptr);
bool is_capturing(cudaStream_t stream);

}  // namespace unipool
