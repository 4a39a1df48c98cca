// Controls of the stand-in driver. Its first call reads these variables:
//   FAKE_CUDA_VERSION (13000)  FAKE_CUDA_DEVICES (1)  FAKE_CUDA_MIB (2048, per device)
//   FAKE_CUDA_POOLS (1)        FAKE_CUDA_PEERS (1)
// It aborts, with a line that starts "stand-in driver:", on anything that a real driver would leave
// undefined: above all, on a use of memory that is not ordered after the use before it.
#ifndef UNIPOOL_TESTS_FAKE_DRIVER_CONTROL_H_
#define UNIPOOL_TESTS_FAKE_DRIVER_CONTROL_H_

#include <cstdint>

extern "C" {
// How often `name` has been called; with NULL, any function.
uint64_t fake_cuda_calls(const char *name);

// The nth call from now fails with `result`; 0 disarms. Returns how many were still to go.
int64_t fake_cuda_fail_call(int64_t nth, int result);

// Runs `action` once, just before the nth call from now, as if another thread had got in first.
void fake_cuda_interrupt(int64_t nth, void (*action)());

// Bytes handed out and not freed, of every kind of memory.
uint64_t fake_cuda_outstanding();
}

#endif  // UNIPOOL_TESTS_FAKE_DRIVER_CONTROL_H_
