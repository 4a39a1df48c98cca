#include "lib/features/profiler/marks.h"

#include "lib/core/policy/features.h"
#include "lib/core/support/message.h"
#include "lib/core/support/options.h"
#include "lib/core/support/owners.h"

/* No more fit in a tag's text, at two characters each. Deeper pushes are only counted. */
enum { DEEPEST = UNIPOOL_TAG_CAPACITY / 2 };

static unipool_mark_provider *_Atomic mark_provider;

static _Thread_local struct {
  size_t depth;
  uint16_t tags[DEEPEST];
} pushed;

static uint32_t pushed_tag(void) {
  return pushed.depth ? pushed.tags[unipool_min(pushed.depth, DEEPEST) - 1] : 0;
}

static uint32_t combine(const char *owner, bool with_site) {
  unipool_mark_provider *provider = mark_provider;
  uint32_t mark = provider ? provider(owner, with_site) : 0;
  uint32_t tag = pushed_tag();
  return tag ? unipool_mark(unipool_mark_site(mark), tag) : mark;
}

void unipool_adapter_set_mark_provider(unipool_mark_provider *provider) {
  mark_provider = provider;
  unipool_features.profiler.marking = true;
}

uint32_t unipool_mark_here(unipool_owner owner) {
  return combine(unipool_owner_name(owner), unipool_option_value(UNIPOOL_OPTION_SITES));
}

static int region_of(uint32_t mark) { return unipool_tag_region(unipool_mark_tag(mark)); }

void unipool_marks_push(const char *name, int region, unipool_tag_scan *scan) {
  /* Every allocation reads the flag, and a needless write would take it from their caches. */
  if (!UNIPOOL_PEEK(unipool_features.profiler.marking)) unipool_features.profiler.marking = true;
  if (pushed.depth < DEEPEST) {
    uint32_t outer = unipool_mark_tag(combine(NULL, false));
    pushed.tags[pushed.depth] = (uint16_t)unipool_tag_hold(outer, name, region, scan);
  }
  pushed.depth++;
}

unipool_status unipool_pop_tag(void) {
  if (!pushed.depth) return unipool_fail(UNIPOOL_INVALID_ARGUMENT, "this thread has pushed no tag");
  if (--pushed.depth < DEEPEST) unipool_adapter_release_tag(pushed.tags[pushed.depth]);
  return UNIPOOL_OK;
}

__attribute__((constructor)) static void register_feature(void) {
  unipool_features.profiler.mark = unipool_mark_here;
  unipool_features.profiler.region_of = region_of;
}
