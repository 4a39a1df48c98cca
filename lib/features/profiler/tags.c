#include "lib/features/profiler/tags.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "lib/features/profiler/sites.h"

enum {
  OVERFLOW = 1, /* plus the region's number */
  FIRST = OVERFLOW + UNIPOOL_REGIONS,
  /* A sweep walks every block, so a table that stays full is swept once for this many new names. */
  NAMES_PER_SWEEP = UNIPOOL_MOST_TAGS / 32
};

typedef struct record {
  const char *text;
  int region;
  uint32_t holds;
  uint32_t next_vacant;
} record;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static record tags[UNIPOOL_MOST_TAGS];
static _Atomic uint8_t regions[UNIPOOL_MOST_TAGS]; /* the same, for readers with no lock */
static void *tree;
static uint32_t last = FIRST - 1;
static uint32_t vacant;
static uint32_t names_since_sweep;

static void lock_tags(void) { pthread_mutex_lock(&lock); }
static void unlock_tags(void) { pthread_mutex_unlock(&lock); }

__attribute__((constructor)) static void prepare(void) {
  for (int region = 0; region < UNIPOOL_REGIONS; region++) {
    tags[OVERFLOW + region].text = "(too many tags)";
    regions[OVERFLOW + region] = (uint8_t)region;
  }
  pthread_atfork(lock_tags, unlock_tags, unlock_tags);
}

static int compare(const void *one, const void *other) {
  const record *first = one;
  const record *second = other;
  return first->region != second->region ? first->region - second->region
                                         : strcmp(first->text, second->text);
}

static void vacate(uint32_t tag) {
  free((char *)tags[tag].text);
  tags[tag] = (record){.next_vacant = vacant};
  vacant = tag;
}

/* A block gets a tag only while that is held, so the scan misses no block of an unheld tag. */
static void sweep(unipool_tag_scan *scan) {
  static bool in_use[UNIPOOL_MOST_TAGS];
  memset(in_use, 0, sizeof in_use);
  scan(in_use);
  for (uint32_t tag = FIRST; tag <= last; tag++) {
    if (tags[tag].holds || in_use[tag]) continue;
    tdelete(&tags[tag], &tree, compare);
    vacate(tag);
  }
  names_since_sweep = 0;
}

static uint32_t add(const char *text, int region, unipool_tag_scan *scan) {
  names_since_sweep++;
  if (!vacant && last + 1 < UNIPOOL_MOST_TAGS) vacate(++last);
  if (!vacant && names_since_sweep >= NAMES_PER_SWEEP) sweep(scan);
  uint32_t tag = vacant;
  if (!tag) return OVERFLOW + (uint32_t)region;
  vacant = tags[tag].next_vacant;
  tags[tag].text = strdup(text);
  tags[tag].region = region;
  regions[tag] = (uint8_t)region;
  if (tags[tag].text && tsearch(&tags[tag], &tree, compare)) return tag;
  vacate(tag);
  return OVERFLOW + (uint32_t)region;
}

int unipool_tag_region(uint32_t tag) { return regions[tag]; }

uint32_t unipool_tag_hold(uint32_t outer, const char *name, int region, unipool_tag_scan *scan) {
  if (region == UNIPOOL_SAME_REGION) region = regions[outer];
  unipool_tag_text path = unipool_tag_read(outer);
  if (name && *path.text) unipool_text_append(path.text, sizeof path.text, "/");
  if (name) unipool_text_append(path.text, sizeof path.text, name);
  lock_tags();
  record **found = tfind(&(record){path.text, region}, &tree, compare);
  uint32_t tag = found ? (uint32_t)(*found - tags) : add(path.text, region, scan);
  tags[tag].holds++;
  unlock_tags();
  return tag;
}

void unipool_adapter_release_tag(uint32_t tag) {
  lock_tags();
  tags[tag].holds--;
  unlock_tags();
}

unipool_tag_text unipool_tag_read(uint32_t tag) {
  unipool_tag_text copy = {""};
  if (!tag) return copy;
  lock_tags();
  if (tags[tag].text) memcpy(copy.text, tags[tag].text, strlen(tags[tag].text));
  unlock_tags();
  return copy;
}
