/* Adapters' questions about blocks and about the driver. */
#ifndef UNIPOOL_CORE_API_INSPECT_H_
#define UNIPOOL_CORE_API_INSPECT_H_

#include "lib/core/heap/blocks.h"

/* Claims the live block of a device that `address` lies in, or gives NULL. */
unipool_block *unipool_claim_around(const void *address);

#endif /* UNIPOOL_CORE_API_INSPECT_H_ */
