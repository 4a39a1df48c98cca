/* The one place that waits for the GPU. Only an out-of-memory request and a trim may come here. */
#ifndef UNIPOOL_CORE_CUDA_WAIT_H_
#define UNIPOOL_CORE_CUDA_WAIT_H_

#include "lib/core/adapter.h"
#include "lib/core/cuda/driver.h"

typedef struct unipool_wait_result {
  bool interrupted;
  CUresult result; /* CUDA_ERROR_NOT_READY if the devices are still busy */
  uint64_t passed; /* the latest stamp that has */
} unipool_wait_result;

/* Waits for the work that is queued now on the devices, which have a bit each. The caller holds no
 * lock. */
unipool_wait_result unipool_wait(uint64_t devices, uint64_t deadline);

#endif /* UNIPOOL_CORE_CUDA_WAIT_H_ */
