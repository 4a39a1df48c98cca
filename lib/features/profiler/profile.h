/* The `profile` option: an entry for each block that is live, or was at its pool's peak, and each
 * pool's timeline. An allocation or a free costs the same however many blocks there are. */
#ifndef UNIPOOL_FEATURES_PROFILER_PROFILE_H_
#define UNIPOOL_FEATURES_PROFILER_PROFILE_H_

#include "lib/features/profiler/timeline.h"

/* Says what the calling thread allocates for. It must not wait, as a mark provider must not. */
typedef unipool_purpose unipool_purpose_provider(const char *owner, bool has_stream);

/* Starts for good. Blocks that are live already get entries, and the peak counts from now. */
UNIPOOL_API void unipool_adapter_start_profile(unipool_purpose_provider *provider);

/* Call it on one thread before a backward pass, and after it unless it is inside another. */
UNIPOOL_API void unipool_adapter_note_backward(bool succeeded);

/* Settles the kind of the block that starts at `ptr`, if there is one, for its whole life. One that
 * is larger than `size` holds more than this array, and so gets no module. */
UNIPOOL_API void unipool_adapter_classify(void *ptr, size_t size, unipool_kind kind,
                                          uint32_t module);

/* Samples a pool as the monitor does. */
UNIPOOL_API unipool_status unipool_adapter_sample(int device);

/* Fills up to UNIPOOL_MOST_POINTS, of which the last is the present. Their times count from the
 * start of the profile, and their columns are whole, not differences. */
UNIPOOL_API unipool_status unipool_adapter_read_timeline(int device, unipool_point *points,
                                                         size_t *count);

typedef struct unipool_entry {
  uint64_t birth; /* the count of allocations, with this one; 0 if the entry is vacant */
  uint64_t size;
  unipool_purpose purpose;
  uint32_t mark;
  uint32_t next; /* among the vacant, or the freed */
  uint8_t owner;
  bool freed;
} unipool_entry;

/* Gives each entry with a kind. `visit` runs under the profile's lock, which is the last of all.
 * False if blocks are missing, because the host ran out of memory. */
bool unipool_profile_visit(int device, bool at_peak, void (*visit)(const unipool_entry *, void *),
                           void *argument);

/* The pass that the request was for may end here, and what it has saved is no temporary. */
void unipool_profile_note_failure(void);

#endif /* UNIPOOL_FEATURES_PROFILER_PROFILE_H_ */
