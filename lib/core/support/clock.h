/* Time, and the pauses of a wait. */
#ifndef UNIPOOL_CORE_SUPPORT_CLOCK_H_
#define UNIPOOL_CORE_SUPPORT_CLOCK_H_

#include <stdbool.h>

#include "lib/core/support/tuning.h"

/* The kernel oversleeps by about half of this. */
#define UNIPOOL_SHORTEST_SLEEP (100 * UNIPOOL_MICROSECOND)

/* Monotonic nanoseconds. */
uint64_t unipool_now(void);

/* The `wait` option from now, but no more than `longest`. */
uint64_t unipool_deadline(uint64_t longest);

void unipool_sleep_for(uint64_t nanoseconds);

/* Pauses between two polls of a wait that began at `start`. False once the deadline has passed. */
bool unipool_pause(uint64_t start, uint64_t deadline);

#endif /* UNIPOOL_CORE_SUPPORT_CLOCK_H_ */
