/* Turns options into each device's settings, and decides how much of the card the pool keeps. Every
 * function needs a scope in the device's context. */
#ifndef UNIPOOL_CORE_POLICY_H_
#define UNIPOOL_CORE_POLICY_H_

#include "lib/core/device.h"

unipool_status unipool_policy_apply(unipool_device *device);
unipool_status unipool_policy_reserve(unipool_device *device);

/* Together they give room back to cudaMalloc once a pool that filled the card has emptied. */
void unipool_policy_note_growth(unipool_device *device);
void unipool_policy_note_free(unipool_device *device, unipool_stream stream);

#endif /* UNIPOOL_CORE_POLICY_H_ */
