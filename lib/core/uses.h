/* The streams that use a block: recording them, and ordering its free after them all. */
#ifndef UNIPOOL_CORE_USES_H_
#define UNIPOOL_CORE_USES_H_

#include "lib/core/device.h"

/* For a claimed block being freed on `stream`: sets `after` to a stream that follows all its uses,
 * or else sets block->fences. `spare_in` names the capture that may reuse it at once, if any. */
unipool_status unipool_uses_order(unipool_device *device, unipool_block *block,
                                  unipool_stream stream, unipool_stream *after, uint64_t *spare_in);

#endif /* UNIPOOL_CORE_USES_H_ */
