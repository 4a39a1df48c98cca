/* Lets one device's kernels reach another's pool, and checks with a write that they do. These need
 * no scope. */
#ifndef UNIPOOL_CORE_POLICY_PEERS_H_
#define UNIPOOL_CORE_POLICY_PEERS_H_

#include "lib/core/policy/pool.h"

/* UNIPOOL_UNSUPPORTED, each time, if the peer's write was lost. */
unipool_status unipool_peers_open(unipool_pool_state *pool, int peer);

/* For callers that cannot tell us when they enable peer access: from now on, every two pools in use
 * are open to each other. A pair that cannot be opened gets a warning, since its kernels fail by
 * themselves. One that loses writes makes this and every later call fail. */
unipool_status unipool_peers_open_all(void);

/* Call it when a pool has started. */
void unipool_peers_note_start(void);

#endif /* UNIPOOL_CORE_POLICY_PEERS_H_ */
