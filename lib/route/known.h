/* The libraries whose treatment somebody has settled, by the names that imports.h reads. */
#ifndef UNIPOOL_ROUTE_KNOWN_H_
#define UNIPOOL_ROUTE_KNOWN_H_

#include "lib/route/imports.h"

typedef enum unipool_treatment {
  UNIPOOL_PASS_OVER, /* it is routed, or its adapter answers for it */
  UNIPOOL_AWAIT,     /* it is to be routed, which counts only while unipool_loading_named is set */
  UNIPOOL_RETRY
} unipool_treatment;

/* Set while this thread loads a library in order to route it. */
extern _Thread_local bool unipool_loading_named;

void unipool_known_settle(const char *name, unipool_treatment treatment);

/* `real` is the library's real path. */
bool unipool_known_as(const unipool_library *library, const char *real,
                      unipool_treatment treatment);

#endif /* UNIPOOL_ROUTE_KNOWN_H_ */
