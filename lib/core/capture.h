/* Keeps memory that a captured graph may use out of reuse until the graph is destroyed. See
 * "Graphs" in docs/design.md. */
#ifndef UNIPOOL_CORE_CAPTURE_H_
#define UNIPOOL_CORE_CAPTURE_H_

#include "lib/core/device.h"

/* Makes the capture on `stream` known to unipool_capture_under_way. */
unipool_status unipool_capture_follow(unipool_device *device, unipool_stream stream);

/* Ties `block` to the graph being captured on `stream`, which `runner` runs. */
unipool_status unipool_capture_pin(unipool_device *device, unipool_block *block,
                                   unipool_stream stream, unipool_device *runner, uint64_t *id);

/* A block that this capture allocated and freed on `stream`, or NULL. */
unipool_block *unipool_capture_reuse(unipool_device *device, unipool_stream stream, size_t size);

/* Takes a freed block if a graph still pins it. `spare_in` is the capture that may reuse it, or 0.
 */
bool unipool_capture_hold(unipool_device *device, unipool_block *block, uint64_t spare_in);

/* Makes orphans of the blocks that only destroyed graphs held. */
void unipool_capture_reap(unipool_device *device);

/* Whether a capture that we know of has not ended. Needs a scope in the device's context. */
bool unipool_capture_under_way(unipool_device *device);

void unipool_captures_forget_events(unipool_device *device);

#endif /* UNIPOOL_CORE_CAPTURE_H_ */
