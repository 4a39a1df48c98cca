/* Retries the calls in which the driver takes memory of the card for itself: for code, which it
 * loads on first use, for the kernels' stacks, and for its own objects. */
#ifndef UNIPOOL_ROUTE_IMPLICIT_H_
#define UNIPOOL_ROUTE_IMPLICIT_H_

#include <stdbool.h>

/* The number of such a call, or -1. A name that ends in "_ptsz" sets `is_per_thread`. */
int unipool_implicit_call(const char *symbol, bool *is_per_thread);

/* What to call in place of `function`, which a lookup of that call has found. */
void *unipool_implicit_entry(int call, bool is_per_thread, void *function);

#endif /* UNIPOOL_ROUTE_IMPLICIT_H_ */
