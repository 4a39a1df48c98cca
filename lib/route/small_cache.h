/* Bounds the cache for good, once code is found that could need its memory and cannot ask. */
#ifndef UNIPOOL_ROUTE_SMALL_CACHE_H_
#define UNIPOOL_ROUTE_SMALL_CACHE_H_

#include "lib/core/adapter.h"

/* The first call waits for what is cached already to go back, for a limited time. */
UNIPOOL_API void unipool_adapter_keep_cache_small(const char *cause);

/* What has first made the cache small, or NULL. */
UNIPOOL_API const char *unipool_adapter_first_outsider(void);

#endif /* UNIPOOL_ROUTE_SMALL_CACHE_H_ */
