/* What a pool tells its neighbours, and gives them. Only for a background thread, in no scope. */
#ifndef UNIPOOL_CORE_POLICY_NEIGHBOURS_GIVING_H_
#define UNIPOOL_CORE_POLICY_NEIGHBOURS_GIVING_H_

#include "lib/core/policy/neighbours_protocol.h"
#include "lib/core/policy/pool.h"

void unipool_giving_report(unipool_pool_state *pool, unipool_report *report);

/* Gives the card the idle memory beyond the reserve whose work has finished. False if more is to
 * follow. */
bool unipool_giving_try(unipool_pool_state *pool);

#endif /* UNIPOOL_CORE_POLICY_NEIGHBOURS_GIVING_H_ */
