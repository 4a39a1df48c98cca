/* The regions that the process has named, and which one a thread allocates in. */
#ifndef UNIPOOL_FEATURES_REGIONS_REGIONS_H_
#define UNIPOOL_FEATURES_REGIONS_REGIONS_H_

#include "lib/core/policy/features.h"

typedef struct unipool_region {
  const char *name;
  int number;
  atomic_bool asleep;
  /* Held to put it to sleep or wake it, before any lock of the core. A shortage callback may call
   * either, so it is not held during recovery on a device. */
  pthread_mutex_t lock;
  void **copies; /* of its pages, in pinned memory */
  size_t copy_count;
} unipool_region;

/* The numbers of the region called `name`, or with NULL of all. */
unipool_status unipool_regions_named(const char *name, int *first, int *last);

unipool_region *unipool_region_numbered(int number);

#endif /* UNIPOOL_FEATURES_REGIONS_REGIONS_H_ */
