/* A mark is a block's site and tag in one word, unrelated to markers. 0 stands for neither. */
#ifndef UNIPOOL_FEATURES_PROFILER_MARKS_H_
#define UNIPOOL_FEATURES_PROFILER_MARKS_H_

#include "lib/core/support/numbers.h"
#include "lib/features/profiler/tags.h"

static inline uint32_t unipool_mark(uint32_t site, uint32_t tag) {
  return tag << UNIPOOL_SITE_BITS | site;
}
static inline uint32_t unipool_mark_site(uint32_t mark) { return mark % UNIPOOL_MOST_SITES; }
static inline uint32_t unipool_mark_tag(uint32_t mark) { return mark >> UNIPOOL_SITE_BITS; }

/* Gives an interpreter's mark for the calling thread. It must not wait, since the caller may hold
 * any framework lock. `owner` is a name, or NULL if nothing is being allocated. */
typedef uint32_t unipool_mark_provider(const char *owner, bool with_site);

UNIPOOL_API void unipool_adapter_set_mark_provider(unipool_mark_provider *provider);

/* Puts the thread under one more tag, until unipool_pop_tag. */
void unipool_marks_push(const char *name, int region, unipool_tag_scan *scan);

/* The mark for what this thread allocates now. */
uint32_t unipool_mark_here(unipool_owner owner);

#endif /* UNIPOOL_FEATURES_PROFILER_MARKS_H_ */
