/* Keeps the driver's headroom after the card has been filled further, when no free may follow. */
#ifndef UNIPOOL_CORE_API_HEADROOM_H_
#define UNIPOOL_CORE_API_HEADROOM_H_

#include "lib/core/policy/pool.h"

/* It needs no scope. */
void unipool_keep_headroom(unipool_pool_state *pool);

#endif /* UNIPOOL_CORE_API_HEADROOM_H_ */
