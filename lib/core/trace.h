/* Writes the trace that docs/traces.md describes. */
#ifndef UNIPOOL_CORE_TRACE_H_
#define UNIPOOL_CORE_TRACE_H_

#include "lib/core/device.h"

extern atomic_bool unipool_tracing;

static inline bool unipool_trace_is_on(void) { return UNIPOOL_PEEK(unipool_tracing); }

/* Opens, changes or closes the file, as the `trace` option now says. */
unipool_status unipool_trace_follow_option(void);

void unipool_trace_block(const char *action, const unipool_block *block, unipool_stream stream);
void unipool_trace_failure(const unipool_request *request);
/* Records the pool's totals if they have changed. Needs a scope, or a relaxed thread. */
void unipool_trace_sample(const unipool_device *device);
void unipool_trace_flush(void);

#endif /* UNIPOOL_CORE_TRACE_H_ */
