/* Recovers from a refusal by the driver or the limit. See "Out of memory" in docs/design.md. */
#ifndef UNIPOOL_CORE_POLICY_RECOVERY_H_
#define UNIPOOL_CORE_POLICY_RECOVERY_H_

#include "lib/core/policy/features.h"

/* Runs the reclaimers in turn, each followed by `retry`. A failure leaves nothing idle reserved. */
unipool_status unipool_recover(unipool_pool_state *pool, size_t size, unipool_retry *retry,
                               void *argument);

/* Waits for the device if that can free anything, and trims all idle memory. */
unipool_status unipool_recovery_trim(unipool_pool_state *pool, bool *interrupted);

#endif /* UNIPOOL_CORE_POLICY_RECOVERY_H_ */
