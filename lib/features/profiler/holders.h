/* The holders that only the profile knows. */
#ifndef UNIPOOL_FEATURES_PROFILER_HOLDERS_H_
#define UNIPOOL_FEATURES_PROFILER_HOLDERS_H_

#include "lib/features/profiler/kinds.h"

/* What a visitor's `holder` is the start of. */
typedef struct unipool_profile_holder {
  unipool_holder holder;
  uint32_t module;
  unipool_kind kind;
} unipool_profile_holder;

/* As unipool_visit_holders, but modules and kinds tell holders apart too. */
UNIPOOL_API unipool_status unipool_adapter_visit_profile(int device, bool at_peak, int depth,
                                                         unipool_holder_visitor *visit,
                                                         void *argument);

#endif /* UNIPOOL_FEATURES_PROFILER_HOLDERS_H_ */
