/* Questions about a graph that is being captured. The stream's context is current. */
#ifndef UNIPOOL_CORE_CUDA_GRAPHS_H_
#define UNIPOOL_CORE_CUDA_GRAPHS_H_

#include "lib/core/cuda/context.h"

/* 0 if there is no capture: another thread may have ended it since the stream was last asked. */
CUresult unipool_capture_id(unipool_stream stream, uint64_t *id);

/* Has `on_death` called, on any thread and with CUDA calls forbidden, once the graph of capture
 * `id` and all its launches are gone. That is at once on failure, and never on CUDA 11.2. */
CUresult unipool_graph_watch(unipool_stream stream, uint64_t id, CUhostFn on_death, void *argument);

/* False only if no node so far has an address in the range among its parameters. Only a thread that
 * takes part in the capture may ask, since graphs have no lock. */
bool unipool_graph_may_use(unipool_stream stream, uintptr_t address, size_t size);

#endif /* UNIPOOL_CORE_CUDA_GRAPHS_H_ */
