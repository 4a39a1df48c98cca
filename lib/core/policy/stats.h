/* Statistics. */
#ifndef UNIPOOL_CORE_POLICY_STATS_H_
#define UNIPOOL_CORE_POLICY_STATS_H_

#include "lib/core/policy/pool.h"

/* Everything but device_free and available, which are slow to read. */
unipool_stats unipool_stats_gather(const unipool_pool_state *pool);

/* What lies in the regions that sleep: live blocks as requested, and freed ones. Needs no scope. */
typedef struct unipool_asleep {
  uint64_t live;
  uint64_t in_graphs;
  uint64_t idle;
} unipool_asleep;

unipool_asleep unipool_stats_asleep(const unipool_pool_state *pool);

/* From gathered figures and device_free. Needs no scope. */
uint64_t unipool_stats_available(unipool_pool_state *pool, const unipool_stats *stats);

/* The one meaning of idle, for all who show it. Needs no scope. */
uint64_t unipool_stats_idle(const unipool_pool_state *pool, unipool_totals totals,
                            unipool_asleep asleep);

/* The idle rest of the granules and pages that segments lie in. */
uint64_t unipool_stats_stranded(unipool_pool_state *pool);

/* The owner's live bytes that lie in host memory. */
uint64_t unipool_stats_spilled(unipool_pool_state *pool, unipool_owner owner);

#endif /* UNIPOOL_CORE_POLICY_STATS_H_ */
