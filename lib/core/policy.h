/* Turns options into each device's settings. Both functions need a scope in its context. */
#ifndef UNIPOOL_CORE_POLICY_H_
#define UNIPOOL_CORE_POLICY_H_

#include "lib/core/device.h"

unipool_status unipool_policy_apply(unipool_device *device);
unipool_status unipool_policy_reserve(unipool_device *device);

#endif /* UNIPOOL_CORE_POLICY_H_ */
