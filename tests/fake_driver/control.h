// Controls of the fake driver. Its first call reads these variables:
//   FAKE_CUDA_VERSION (13000)  FAKE_CUDA_DEVICES (1)  FAKE_CUDA_MIB (2048, per device)
//   FAKE_CUDA_POOLS (1)        FAKE_CUDA_PEERS (1)    FAKE_CUDA_INTEGRATED (0)
//   FAKE_CUDA_TEXTURES (1; with 0 none can be made, and with 2 their numbers come back at once)
//   FAKE_CUDA_CONFINES (1; with 0 a pool's reuse policies cannot be turned off)
//   FAKE_CUDA_HOST_FUNCTIONS_TELL (0; with 1 a host function shows the host that its stream got
//   there)
//   FAKE_CUDA_EXPORTS (1; with 0 no pool can be exportable)
//   FAKE_CUDA_MAPS (1; with 0 no page can be mapped)  FAKE_CUDA_RDMA (1)
//   FAKE_CUDA_CONTEXT_MIB (0; what the first context takes of device 0)
//   FAKE_CUDA_GPU and FAKE_CUDA_FIRST_GPU: see gpu.cc
// It aborts, with a line that starts "fake driver:", on anything that a real driver would leave
// undefined: above all, on a use of any byte that is not ordered after the use before it.
// Releasing freed memory counts as a write of every byte, since the pool may then remap or trim it.
// So does unmapping, and all mappings of a page are the same bytes.
#ifndef UNIPOOL_TESTS_FAKE_DRIVER_CONTROL_H_
#define UNIPOOL_TESTS_FAKE_DRIVER_CONTROL_H_

#include <cstdint>

#include "tests/fake_driver/cuda.h"

extern "C" {
// How often `name` has been called; with NULL, any function.
uint64_t fake_cuda_calls(const char *name);

// What a launch takes for a function. Once its code has found no room, it never runs.
struct fake_kernel {
  size_t stack, code;
  bool failed_to_load;
};

// How many calls have had to wait for a stream that a host function holds up, on any thread.
uint64_t fake_cuda_waits();

// The nth call from now fails with `result`; 0 disarms. Returns how many were still to go.
int64_t fake_cuda_fail_call(int64_t nth, int result);

// Runs `action` once, just before this thread's nth call from now, as if another had got in first.
void fake_cuda_interrupt(int64_t nth, void (*action)());

// Bytes handed out and not freed, of every kind of memory. Plain allocations under 4 KiB, which the
// core makes for its own ends, count neither here nor against the device's capacity.
uint64_t fake_cuda_outstanding();

// From now on cuMemPoolSetAccess fails with `result`; 0 disarms.
void fake_cuda_refuse_access(int result);

// One bit for each other device that has access to the current pool of `device`.
uint64_t fake_cuda_peers_with_access(int device);

// Launches a kernel with these three parameters. It counts as writing `size` bytes at `to` and
// reading as many at `from`, and moves no data, so any size is quick. Either address may be 0.
CUresult fake_cuda_kernel(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream);
}

#endif  // UNIPOOL_TESTS_FAKE_DRIVER_CONTROL_H_
