/* The out-of-memory message. Each function works on the thread's message. */
#ifndef UNIPOOL_CORE_POLICY_OOM_MESSAGE_H_
#define UNIPOOL_CORE_POLICY_OOM_MESSAGE_H_

#include "lib/core/policy/pool.h"

/* Starts the message of a request that a device could not serve. */
void unipool_oom_explain(unipool_pool_state *pool, const unipool_request *request);

/* Appends how much the pool holds, and for whom. */
void unipool_oom_mention_parts(const unipool_pool_state *pool, const unipool_stats *stats);

/* Keeps the finished message for unipool_adapter_last_failure. */
void unipool_oom_remember(const unipool_pool_state *pool, size_t size);

#endif /* UNIPOOL_CORE_POLICY_OOM_MESSAGE_H_ */
