/* Keeps idle memory within reach of code that allocates by itself and is not routed. It is for the
 * Python package, and may change in any release. See "What is not routed" in docs/routing.md. */
#ifndef UNIPOOL_ROUTE_OUTSIDERS_H_
#define UNIPOOL_ROUTE_OUTSIDERS_H_

#include "lib/core/adapter.h"

/* Says how to treat the libraries called `name`, as unipool_route reads a name, once they are
 * loaded: they are `retried`, or else somebody else sees to them. */
UNIPOOL_API void unipool_adapter_know_libraries(const char *name, bool retried);

/* Examines the libraries that are loaded, some of which may have started. Call it once, after the
 * named ones have been routed. Returns whether anyone has started the driver. */
UNIPOOL_API bool unipool_adapter_examine_first_libraries(const void *part_of_ctypes);

/* Examines those that have come since. The second is for a thread that holds the loader's lock. */
UNIPOOL_API void unipool_adapter_examine_new_libraries(void);
UNIPOOL_API void unipool_adapter_examine_while_loading(void);

/* Whether libraries that are loaded from now on may be rewritten, and the shared runtime too. */
UNIPOOL_API void unipool_adapter_route_later_libraries(bool any, bool runtime);

/* What code that has looked `symbol` up, and found `function`, should call. */
UNIPOOL_API void *unipool_adapter_examine_function(const char *symbol, void *function);
UNIPOOL_API void *unipool_adapter_examine_unnamed_function(void *function);

/* For a library that may have started before it could be retried, and has surely started by now. */
UNIPOOL_API void unipool_adapter_confirm_retried(const char *name);

#endif /* UNIPOOL_ROUTE_OUTSIDERS_H_ */
