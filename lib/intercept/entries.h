/* The functions that a routed library is given in place of the driver's. */
#ifndef UNIPOOL_INTERCEPT_ENTRIES_H_
#define UNIPOOL_INTERCEPT_ENTRIES_H_

#include "lib/intercept/callers.h"

/* What a library of `caller` should call instead of the imported `symbol`, or NULL. */
void *unipool_entry_for_import(const char *symbol, const unipool_caller *caller);

/* What a retried library would call in place of `function`, which it found as `symbol`, or NULL. */
void *unipool_entry_for_retry(const char *symbol, void *function);

#endif /* UNIPOOL_INTERCEPT_ENTRIES_H_ */
