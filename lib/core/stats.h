/* Statistics, and the out-of-memory message that is made from them. */
#ifndef UNIPOOL_CORE_STATS_H_
#define UNIPOOL_CORE_STATS_H_

#include "lib/core/device.h"

/* Everything but device_free, which is slow to read. Needs a scope, or a relaxed thread. */
unipool_stats unipool_stats_gather(const unipool_device *device);

/* Sets the thread's message. Needs a scope in the device's context. */
void unipool_stats_explain_shortage(const unipool_device *device, const unipool_request *request);

#endif /* UNIPOOL_CORE_STATS_H_ */
