/* Getting memory from the source, and what happens when it has none. */
#ifndef UNIPOOL_CORE_RECOVERY_H_
#define UNIPOOL_CORE_RECOVERY_H_

#include "lib/core/streams.h"

/* Gets a new block for the bound stream, or with UNIPOOL_NO_STREAM there for every stream. On a
 * shortage it empties the cache, waits, trims, retries and then spills. */
unipool_status unipool_recovery_obtain(unipool_device *device, unipool_block **block, size_t size,
                                       const unipool_binding *own);

#endif /* UNIPOOL_CORE_RECOVERY_H_ */
