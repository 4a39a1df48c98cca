/* What a block of a training job is for. Its allocation seldom shows that, since a saved activation
 * and a temporary are made alike. They differ in when they die, so a kind is settled at the free.
 */
#ifndef UNIPOOL_FEATURES_PROFILER_KINDS_H_
#define UNIPOOL_FEATURES_PROFILER_KINDS_H_

#include "lib/core/adapter.h"

/* In the order of KINDS in unipool/profiler/models.py. */
typedef enum unipool_kind {
  UNIPOOL_PARAMETERS,
  UNIPOOL_GRADIENTS,
  UNIPOOL_OPTIMIZER_STATE,
  UNIPOOL_ACTIVATIONS,
  UNIPOOL_TEMPORARIES,
  UNIPOOL_GRAPHS,
  UNIPOOL_OTHER,
  UNIPOOL_KINDS,
  UNIPOOL_UNSETTLED = UNIPOOL_KINDS
} unipool_kind;

typedef enum unipool_phase {
  UNIPOOL_IN_NO_PHASE,
  UNIPOOL_IN_FORWARD,
  UNIPOOL_IN_RECOMPUTATION, /* a forward pass inside a backward one */
  UNIPOOL_IN_BACKWARD,
  UNIPOOL_IN_OPTIMIZER
} unipool_phase;

typedef struct unipool_purpose {
  uint32_t module; /* a number that the provider gives meaning to; 0 for none */
  uint8_t phase;   /* in which it was allocated */
  uint8_t kind;
} unipool_purpose;

/* Moments, each given as the count of allocations before it. */
typedef struct unipool_passes {
  uint64_t worked; /* a backward pass last began or allocated, or a request failed */
  uint64_t ended;  /* one last succeeded */
} unipool_passes;

typedef enum unipool_fate { UNIPOOL_KEPT, UNIPOOL_FREED, UNIPOOL_FREED_BY_BACKWARD } unipool_fate;

/* `birth` counts the allocations up to and including the block's. */
static inline unipool_kind unipool_kind_of(unipool_purpose purpose, uint64_t birth,
                                           unipool_fate fate, unipool_passes passes) {
  if (purpose.kind != UNIPOOL_UNSETTLED) return purpose.kind;
  bool awaited_backward = birth <= passes.worked && purpose.phase != UNIPOOL_IN_BACKWARD;
  if (awaited_backward && fate == UNIPOOL_FREED_BY_BACKWARD) return UNIPOOL_ACTIVATIONS;
  if (birth <= passes.ended || purpose.phase == UNIPOOL_IN_NO_PHASE) return UNIPOOL_OTHER;
  bool forward = purpose.phase == UNIPOOL_IN_FORWARD || purpose.phase == UNIPOOL_IN_RECOMPUTATION;
  return forward && (awaited_backward || fate == UNIPOOL_KEPT) ? UNIPOOL_ACTIVATIONS
                                                               : UNIPOOL_TEMPORARIES;
}

#endif /* UNIPOOL_FEATURES_PROFILER_KINDS_H_ */
