/* The thread that answers a device's other processes. It sleeps until one of them calls. */
#ifndef UNIPOOL_FEATURES_NEIGHBOURS_LISTENER_H_
#define UNIPOOL_FEATURES_NEIGHBOURS_LISTENER_H_

#include "lib/core/policy/pool.h"

/* Starts it, once, unless neighbours are off. If it gets no socket slot, the process is never
 * asked. */
void unipool_listener_start(unipool_pool_state *pool);

#endif /* UNIPOOL_FEATURES_NEIGHBOURS_LISTENER_H_ */
