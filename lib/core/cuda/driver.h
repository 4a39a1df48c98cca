/* The driver table: the only code that loads CUDA. */
#ifndef UNIPOOL_CORE_CUDA_DRIVER_H_
#define UNIPOOL_CORE_CUDA_DRIVER_H_

#include <unipool/unipool.h>

#include "lib/core/cuda/cuda_calls.h"
#include "lib/core/support/locks.h"

typedef struct unipool_driver {
  int version;
  int devices;
// NOLINTNEXTLINE(bugprone-macro-parentheses): a declarator, not an expression
#define UNIPOOL_FIELD(field, symbol, parameters) CUresult(*field) parameters;
  UNIPOOL_ALL_CALLS(UNIPOOL_FIELD)
#undef UNIPOOL_FIELD
} unipool_driver;

/* Valid once unipool_driver_start has succeeded. */
extern unipool_driver unipool_driver_table;
#define unipool_cuda (*(UNIPOOL_ASSERT_MAY_WAIT(), &unipool_driver_table))

/* Set in a child that was forked after the driver started, which must not call it. */
extern _Atomic _Bool unipool_forked;

unipool_status unipool_driver_start(void);

/* Turns a driver result into a status, with a message that says what was being done. */
unipool_status unipool_driver_status(CUresult result, const char *doing);

#endif /* UNIPOOL_CORE_CUDA_DRIVER_H_ */
