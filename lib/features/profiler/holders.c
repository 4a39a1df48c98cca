/* Groups the live blocks, or the profile's, by owner, tag and line. */
#include <stdlib.h>
#include <string.h>

#include "lib/core/api/start.h"
#include "lib/core/policy/features.h"
#include "lib/core/support/message.h"
#include "lib/core/support/options.h"
#include "lib/features/profiler/holders.h"
#include "lib/features/profiler/marks.h"
#include "lib/features/profiler/profile.h"

/* Enough to show a leak in each of several frameworks beside a model's weights. */
enum { MOST_MENTIONED = 5 };

typedef struct group {
  uint64_t size;
  uint64_t count;
  uint32_t mark;
  unipool_owner owner;
  uint32_t module;
  unipool_kind kind;
  bool asleep;
} group;

typedef struct groups {
  group *all;
  size_t count;
  size_t capacity;
  bool incomplete;
} groups;

static void append(groups *found, group one) {
  if (found->incomplete) return;
  if (found->count == found->capacity) {
    found->capacity = 2 * found->capacity + 64;
    group *larger = realloc(found->all, found->capacity * sizeof *larger);
    found->incomplete = !larger;
    if (!larger) return;
    found->all = larger;
  }
  found->all[found->count++] = one;
}

static void collect(const unipool_block *block, void *found) {
  if (!unipool_block_is_live(block)) return;
  const unipool_memory *memory = &unipool_pool_numbered(block->device)->memory;
  append(found, (group){UNIPOOL_PEEK(block->requested), 1, UNIPOOL_PEEK(block->site),
                        UNIPOOL_PEEK(block->owner), 0, UNIPOOL_OTHER,
                        unipool_memory_sleeps(memory, block->segment->region)});
}

static void collect_entry(const unipool_entry *entry, void *found) {
  append(found, (group){entry->size, 1, entry->mark, entry->owner, entry->purpose.module,
                        entry->purpose.kind});
}

static const unipool_site *site_of(const group *one) {
  return unipool_adapter_site(unipool_mark_site(one->mark));
}

static int compare_sites(const unipool_site *first, const unipool_site *second, int depth) {
  for (; depth && first != second; depth--, first = first->caller, second = second->caller) {
    if (!first || !second) return first ? 1 : -1;
    int order = first->line - second->line;
    if (!order) order = strcmp(first->file, second->file);
    if (!order) order = strcmp(first->function, second->function);
    if (order) return order;
  }
  return 0;
}

static int by_origin(const void *one, const void *other, void *depth) {
  const group *first = one;
  const group *second = other;
  int order = first->owner - second->owner;
  if (!order) order = first->asleep - second->asleep;
  if (!order) order = (int)first->module - (int)second->module;
  if (!order) order = (int)first->kind - (int)second->kind;
  if (!order) order = (int)unipool_mark_tag(first->mark) - (int)unipool_mark_tag(second->mark);
  return order ? order : compare_sites(site_of(first), site_of(second), *(int *)depth);
}

static int largest_first(const void *one, const void *other, void *depth) {
  uint64_t first = ((const group *)one)->size;
  uint64_t second = ((const group *)other)->size;
  return first == second ? by_origin(one, other, depth) : first > second ? -1 : 1;
}

static void merge(groups *found, int depth) {
  qsort_r(found->all, found->count, sizeof(group), by_origin, &depth);
  group *kept = found->all;
  for (const group *next = kept + 1; next < found->all + found->count; next++) {
    if (by_origin(kept, next, &depth)) {
      *++kept = *next;
    } else {
      kept->size += next->size;
      kept->count++;
    }
  }
  found->count = (size_t)(kept - found->all) + 1;
  qsort_r(found->all, found->count, sizeof(group), largest_first, &depth);
}

/* Callers beyond `depth` differ within the group, so the visitor gets a chain that ends there. */
static void show(const group *one, int depth, unipool_holder_visitor *visit, void *argument) {
  unipool_site chain[UNIPOOL_DEEPEST_SITE];
  unipool_tag_text tag = unipool_tag_read(unipool_mark_tag(one->mark));
  unipool_profile_holder whole = {
      {unipool_owner_name(one->owner), tag.text, NULL, one->size, one->count, one->asleep},
      one->module,
      one->kind};
  const unipool_site **link = &whole.holder.site;
  const unipool_site *site = site_of(one);
  for (int index = 0; site && index < depth && index < UNIPOOL_DEEPEST_SITE; index++) {
    chain[index] = *site;
    *link = &chain[index];
    link = &chain[index].caller;
    site = site->caller;
  }
  *link = NULL;
  visit(&whole.holder, argument);
}

static groups live_in(unipool_pool_state *pool) {
  groups found = {0};
  unipool_heap_visit(&pool->heap, collect, &found);
  return found;
}

/* Visits the `most` largest, and frees all. False if the host was out of memory. */
static bool visit_largest(groups found, int depth, size_t most, unipool_holder_visitor *visit,
                          void *argument) {
  if (found.count && !found.incomplete) {
    merge(&found, depth);
    for (size_t index = 0; index < found.count && index < most; index++)
      show(&found.all[index], depth, visit, argument);
  }
  free(found.all);
  return !found.incomplete;
}

static void mention(const unipool_holder *holder, void *argument) {
  int *mentioned = argument;
  const unipool_site *site = holder->site;
  unipool_message_append("%s %s by %s", (*mentioned)++ ? ";" : " The largest holders:",
                         UNIPOOL_BYTES(holder->size), holder->owner);
  if (*holder->tag) unipool_message_append(" for \"%s\"", holder->tag);
  if (holder->asleep) unipool_message_append(" (asleep)");
  if (site) unipool_message_append(" at %s:%d in %s", site->file, site->line, site->function);
}

static void explain(unipool_pool_state *pool) {
  unipool_profile_note_failure();
  int mentioned = 0;
  if (unipool_features.profiler.marking)
    visit_largest(live_in(pool), 1, MOST_MENTIONED, mention, &mentioned);
  if (mentioned) unipool_message_append(".");
  if (!unipool_option_value(UNIPOOL_OPTION_SITES))
    unipool_message_append(" To see which lines of Python hold the memory, set UNIPOOL_SITES=on.");
}

static void note_tag(const unipool_block *block, void *in_use) {
  if (unipool_block_is_live(block))
    ((bool *)in_use)[unipool_mark_tag(UNIPOOL_PEEK(block->site))] = true;
}

static void note_entry_tag(const unipool_entry *entry, void *in_use) {
  ((bool *)in_use)[unipool_mark_tag(entry->mark)] = true;
}

static void scan_tags(bool *in_use) {
  for (int number = UNIPOOL_HOST; number < UNIPOOL_MAX_DEVICES && !unipool_forked;
       number = unipool_next_number(number)) {
    unipool_pool_state *pool = unipool_pool_numbered(number);
    if (pool) unipool_heap_visit(&pool->heap, note_tag, in_use);
    if (pool) unipool_profile_visit(number, true, note_entry_tag, in_use);
  }
}

uint32_t unipool_adapter_hold_tag(uint32_t outer, const char *name, int region) {
  return unipool_tag_hold(outer, name, region, scan_tags);
}

static void push_region(const char *name, int region) {
  unipool_marks_push(name, region, scan_tags);
}

unipool_status unipool_push_tag(const char *name) {
  if (!name || !*name) return unipool_fail(UNIPOOL_INVALID_ARGUMENT, "a tag needs a name");
  push_region(name, UNIPOOL_SAME_REGION);
  return UNIPOOL_OK;
}

unipool_status unipool_visit_holders(int ordinal, int depth, unipool_holder_visitor *visit,
                                     void *argument) {
  if (!visit || depth < 0) {
    return unipool_fail(UNIPOOL_INVALID_ARGUMENT, "holders need a visitor, and a depth from 0");
  }
  unipool_pool_state *pool;
  UNIPOOL_TRY(unipool_start_numbered(&pool, ordinal));
  return visit_largest(live_in(pool), depth, SIZE_MAX, visit, argument)
             ? UNIPOOL_OK
             : unipool_fail_host_memory();
}

unipool_status unipool_adapter_visit_profile(int device, bool at_peak, int depth,
                                             unipool_holder_visitor *visit, void *argument) {
  unipool_pool_state *pool;
  UNIPOOL_TRY(unipool_start_numbered(&pool, device));
  groups found = {0};
  if (!unipool_profile_visit(device, at_peak, collect_entry, &found)) found.incomplete = true;
  return visit_largest(found, depth, SIZE_MAX, visit, argument) ? UNIPOOL_OK
                                                                : unipool_fail_host_memory();
}

__attribute__((constructor)) static void register_feature(void) {
  unipool_features.profiler.explain = explain;
  unipool_features.profiler.push_region = push_region;
}
