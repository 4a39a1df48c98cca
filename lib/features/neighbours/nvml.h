/* Every process on a device, with or without unipool, as NVML lists them. */
#ifndef UNIPOOL_FEATURES_NEIGHBOURS_NVML_H_
#define UNIPOOL_FEATURES_NEIGHBOURS_NVML_H_

#include <stdint.h>

enum { UNIPOOL_MOST_PROCESSES = 256 };
#define UNIPOOL_USE_UNKNOWN UINT64_MAX

/* NVML's nvmlProcessInfo_v1_t. In a container, `pid` may be the host's number for the process. */
typedef struct unipool_process {
  unsigned pid;
  uint64_t use;
} unipool_process;

/* Fills `found`, largest first, and returns the count: 0 if NVML is missing or refuses. It needs no
 * context. */
unsigned unipool_nvml_processes(int ordinal, unipool_process found[UNIPOOL_MOST_PROCESSES]);

#endif /* UNIPOOL_FEATURES_NEIGHBOURS_NVML_H_ */
