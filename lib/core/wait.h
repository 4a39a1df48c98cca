/* Waiting for the GPU, always up to a deadline. Callers hold no lock. */
#ifndef UNIPOOL_CORE_WAIT_H_
#define UNIPOOL_CORE_WAIT_H_

#include "lib/core/device.h"

#define UNIPOOL_SECOND UINT64_C(1000000000)

/* Monotonic nanoseconds. */
uint64_t unipool_now(void);

/* The `wait` option from now, but no more than `longest`. */
uint64_t unipool_deadline(uint64_t longest);

/* Pauses for longer on each round. False once the deadline has passed. */
bool unipool_wait_pause(uint64_t deadline, unsigned *round);

/* Both give CUDA_ERROR_NOT_READY at the deadline. On success the driver has seen the frees finish,
 * without which it will neither trim them nor lend them to cudaMalloc. */
CUresult unipool_wait_stream(unipool_stream stream, uint64_t deadline);
/* Breaks any capture under way in the context: go through fence.h. */
CUresult unipool_wait_context(CUcontext context, uint64_t deadline);

/* Starts a detached thread that takes no signals. */
bool unipool_thread_start(void *(*run)(void *), void *argument);

#endif /* UNIPOOL_CORE_WAIT_H_ */
