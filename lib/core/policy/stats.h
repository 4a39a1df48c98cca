/* Statistics, and the out-of-memory message that is made from them. */
#ifndef UNIPOOL_CORE_POLICY_STATS_H_
#define UNIPOOL_CORE_POLICY_STATS_H_

#include "lib/core/policy/pool.h"

/* Everything but device_free and available, which are slow to read. */
unipool_stats unipool_stats_gather(const unipool_pool_state *pool);

/* From gathered figures and device_free. Needs no scope. */
uint64_t unipool_stats_available(unipool_pool_state *pool, const unipool_stats *stats);

/* Sets the thread's message. */
void unipool_stats_explain_oom(unipool_pool_state *pool, const unipool_request *request);

/* Appends how much the pool holds, and for whom, to the thread's message. */
void unipool_stats_mention_parts(const unipool_pool_state *pool, const unipool_stats *stats);

/* The owner's live bytes that lie in host memory. */
uint64_t unipool_stats_spilled(unipool_pool_state *pool, unipool_owner owner);

#endif /* UNIPOOL_CORE_POLICY_STATS_H_ */
