/* The tags in use, numbered from 1. A tag's text is its whole path, as in "request/kv cache". It
 * lives while someone holds it or a block has it, now or at the peak, so a program may make any
 * number. */
#ifndef UNIPOOL_FEATURES_PROFILER_TAGS_H_
#define UNIPOOL_FEATURES_PROFILER_TAGS_H_

#include "lib/features/profiler/sites.h"

enum { UNIPOOL_MOST_TAGS = 1 << (32 - UNIPOOL_SITE_BITS), UNIPOOL_TAG_CAPACITY = 256 };

/* Sets `in_use[tag]` for the tag of every such block. It may take the heaps' locks. */
typedef void unipool_tag_scan(bool *in_use);

enum { UNIPOOL_SAME_REGION = -1 };

/* Holds the tag `name` inside `outer`, which puts what is allocated under it in `region`. NULL adds
 * nothing to the text. With no room for it, gives one that says so. */
uint32_t unipool_tag_hold(uint32_t outer, const char *name, int region, unipool_tag_scan *scan);

/* Takes no lock. */
int unipool_tag_region(uint32_t tag);

/* The same, with a scan of all pools. */
UNIPOOL_API uint32_t unipool_adapter_hold_tag(uint32_t outer, const char *name, int region);
UNIPOOL_API void unipool_adapter_release_tag(uint32_t tag);

typedef struct unipool_tag_text {
  char text[UNIPOOL_TAG_CAPACITY];
} unipool_tag_text;

/* Empty for 0, and for a tag that has died. */
unipool_tag_text unipool_tag_read(uint32_t tag);

#endif /* UNIPOOL_FEATURES_PROFILER_TAGS_H_ */
