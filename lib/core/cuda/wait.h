/* The one place that waits for the GPU: out of memory, in a trim, or for an IPC receiver. */
#ifndef UNIPOOL_CORE_CUDA_WAIT_H_
#define UNIPOOL_CORE_CUDA_WAIT_H_

#include "lib/core/adapter.h"
#include "lib/core/cuda/driver.h"

typedef struct unipool_wait_result {
  bool interrupted;
  CUresult result; /* CUDA_ERROR_NOT_READY if the devices are still busy */
  uint64_t passed; /* the latest stamp that has passed */
} unipool_wait_result;

/* Waits for the work now queued on a bit mask of devices. The caller holds no lock. */
unipool_wait_result unipool_wait(uint64_t devices, uint64_t deadline);

#endif /* UNIPOOL_CORE_CUDA_WAIT_H_ */
