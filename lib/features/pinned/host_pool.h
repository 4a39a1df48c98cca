/* The process's pool of pinned host memory, which is otherwise one more pool. See "Host pool" in
 * docs/design.md. */
#ifndef UNIPOOL_FEATURES_PINNED_HOST_POOL_H_
#define UNIPOOL_FEATURES_PINNED_HOST_POOL_H_

#include "lib/core/policy/features.h"

/* The frameworks' large blocks start on a page, which a file opened with O_DIRECT needs. */
enum { UNIPOOL_HOST_PAGE = 4096 };

/* In a process with no context, it starts the device `otherwise`. */
unipool_status unipool_start_host(unipool_pool_state **pool, int otherwise);

#endif /* UNIPOOL_FEATURES_PINNED_HOST_POOL_H_ */
