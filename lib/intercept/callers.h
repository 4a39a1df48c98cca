/* What is kept for each routed library, or group of them that shares a name. */
#ifndef UNIPOOL_INTERCEPT_CALLERS_H_
#define UNIPOOL_INTERCEPT_CALLERS_H_

#include <stdatomic.h>

#include "lib/intercept/route.h"

#define UNIPOOL_RUNTIME "cudart"

enum {
  UNIPOOL_MAX_CALLERS = 16,
  UNIPOOL_RETRIED = UNIPOOL_MAX_CALLERS, /* one entry for all the libraries that are only retried */
  UNIPOOL_CALLER_NAME_CAPACITY = 32
};

typedef struct unipool_caller {
  _Atomic unipool_route_kind kind;
  _Atomic unipool_owner owner; /* -1 until it allocates, so that stats() lists no idle library */
  atomic_bool taken;           /* it has been given a routed call */
  atomic_bool warned_out_of_memory;
  char name[UNIPOOL_CALLER_NAME_CAPACITY];
  _Atomic uint64_t caps[UNIPOOL_MAX_DEVICES];
} unipool_caller;

extern unipool_caller unipool_callers[UNIPOOL_RETRIED + 1];

unipool_caller *unipool_caller_find(const char *name);

/* Finds it or adds it. A framework stays one if it is named again as a general library. */
unipool_status unipool_caller_enrol(unipool_caller **caller, const char *name,
                                    unipool_route_kind kind);

unipool_owner unipool_caller_take_owner(unipool_caller *caller);

static inline unipool_owner unipool_caller_owner(unipool_caller *caller) {
  unipool_owner owner = caller->owner;
  return owner < 0 ? unipool_caller_take_owner(caller) : owner;
}

static inline bool unipool_caller_is_framework(const unipool_caller *caller) {
  return caller->kind != UNIPOOL_ROUTE_GENERAL;
}

#endif /* UNIPOOL_INTERCEPT_CALLERS_H_ */
