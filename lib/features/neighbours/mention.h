/* Names the other processes on a device in the thread's out-of-memory message. */
#ifndef UNIPOOL_FEATURES_NEIGHBOURS_MENTION_H_
#define UNIPOOL_FEATURES_NEIGHBOURS_MENTION_H_

#include "lib/features/neighbours/call.h"

/* NVML gives each one's whole use. `answered`, which may be NULL, adds the neighbours' pools, and
 * is used up. `has_context` says whether this process is on the device itself. */
void unipool_mention_processes(int ordinal, unipool_call *answered, bool has_context);

#endif /* UNIPOOL_FEATURES_NEIGHBOURS_MENTION_H_ */
