/* The blocks that have been lent. One caller at a time, which holds no lock of a lower layer. */
#ifndef UNIPOOL_FEATURES_INTEROP_LENT_H_
#define UNIPOOL_FEATURES_INTEROP_LENT_H_

#include "lib/core/policy/pool.h"

/* Claims the live block that `address` lies in, and notes it as lent. NULL if there is none, or if
 * it needs a marker anyway. The caller publishes it again. */
unipool_block *unipool_lent_open(const void *address);

/* Every lent block that is still live will need a marker, and its streams are not touched again. */
void unipool_lent_require_markers(void);

/* Whether enough freed blocks are waiting for events to make the next function worth a call. */
bool unipool_lent_has_backlog(const unipool_pool_state *pool);

/* Makes the oldest freed lent blocks of a claimed block's cache reusable, by having its stream wait
 * for their events. So a host that runs ahead needs no new block at each step. */
void unipool_lent_reclaim(unipool_pool_state *pool, const unipool_block *block,
                          const unipool_stream_view *own);

#endif /* UNIPOOL_FEATURES_INTEROP_LENT_H_ */
