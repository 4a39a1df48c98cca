/* Keeps the pool from growing more than it must, and from crowding others off the card. See
 * "Growth" in docs/design.md. The functions need a scope in the device's context. */
#ifndef UNIPOOL_CORE_GROWTH_H_
#define UNIPOOL_CORE_GROWTH_H_

#include "lib/core/streams.h"

/* Before the driver is asked for `size` bytes: lets it use what the pool already holds. */
void unipool_growth_forestall(unipool_device *device, const unipool_binding *own, size_t size);

/* What the pool leaves to libraries that call cudaMalloc. */
uint64_t unipool_growth_headroom(const unipool_device *device);

/* Together they give that room back once a pool that filled the card has emptied. */
void unipool_growth_note(unipool_device *device);
void unipool_growth_note_free(unipool_device *device, unipool_stream stream);

#endif /* UNIPOOL_CORE_GROWTH_H_ */
