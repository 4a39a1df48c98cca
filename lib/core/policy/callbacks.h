/* The program's out-of-memory callbacks, which may free memory before a request fails. */
#ifndef UNIPOOL_CORE_POLICY_CALLBACKS_H_
#define UNIPOOL_CORE_POLICY_CALLBACKS_H_

#include "lib/core/policy/pool.h"

/* False if none was called. The caller holds no lock. */
bool unipool_callbacks_run(const unipool_pool_state *pool, size_t size);

#endif /* UNIPOOL_CORE_POLICY_CALLBACKS_H_ */
