/* The free path, and recording the streams that a free must allow for. */
#ifndef UNIPOOL_CORE_API_FREE_H_
#define UNIPOOL_CORE_API_FREE_H_

#include "lib/core/policy/pool.h"

/* Frees a claimed block that only its own stream has used, if that needs no call to the driver.
 * Otherwise it changes nothing. */
bool unipool_try_free_claimed(unipool_pool_state *pool, unipool_block *block);

/* Frees any claimed block. On failure it stays live. With UNIPOOL_NO_STREAM it cannot fail. */
unipool_status unipool_free_claimed(unipool_pool_state *pool, unipool_block *block,
                                    unipool_stream stream);

/* Records that a stream on device `ordinal` uses a claimed block. */
unipool_status unipool_record_claimed(unipool_block *block, unipool_stream stream, int ordinal,
                                      unipool_lifetime lifetime);

#endif /* UNIPOOL_CORE_API_FREE_H_ */
