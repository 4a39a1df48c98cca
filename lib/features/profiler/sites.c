#include "lib/features/profiler/sites.h"

#include <pthread.h>
#include <search.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* 0 if no valid character starts here. */
static size_t character_length(const unsigned char *at) {
  static const unsigned smallest[] = {0, 0, 0x80, 0x800, 0x10000};
  if (*at < 0x80) return 1;
  if (*at < 0xC0 || *at > 0xF4) return 0;
  size_t length = *at >= 0xF0 ? 4 : *at >= 0xE0 ? 3 : 2;
  unsigned point = *at & (0x7FU >> length);
  for (size_t index = 1; index < length; index++) {
    if ((at[index] & 0xC0) != 0x80) return 0;
    point = point << 6 | (at[index] & 0x3FU);
  }
  return point < smallest[length] || point > 0x10FFFF || (point & ~0x7FFU) == 0xD800 ? 0 : length;
}

void unipool_text_append(char *to, size_t capacity, const char *text) {
  size_t used = strlen(to);
  while (*text) {
    size_t valid = character_length((const unsigned char *)text);
    size_t length = valid ? valid : 1;
    if (used + length >= capacity) break;
    memcpy(to + used, valid ? text : "?", length);
    used += length;
    text += length;
  }
  to[used] = '\0';
}

/* Recursion makes chains of callers without end, and must leave room for the lines themselves. */
enum { MOST_WITH_CALLERS = UNIPOOL_MOST_SITES / 4 * 3 };

typedef struct record {
  unipool_site site;
  uint32_t number;
  char text[];
} record;

static _Atomic(const unipool_site *) sites[UNIPOOL_MOST_SITES];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *tree;
static uint32_t last;

static void lock_sites(void) { pthread_mutex_lock(&lock); }
static void unlock_sites(void) { pthread_mutex_unlock(&lock); }

__attribute__((constructor)) static void watch_forks(void) {
  pthread_atfork(lock_sites, unlock_sites, unlock_sites);
}

static int compare(const void *one, const void *other) {
  const unipool_site *first = one;
  const unipool_site *second = other;
  if (first->caller != second->caller)
    return (uintptr_t)first->caller < (uintptr_t)second->caller ? -1 : 1;
  if (first->line != second->line) return first->line < second->line ? -1 : 1;
  int order = strcmp(first->function, second->function);
  return order ? order : strcmp(first->file, second->file);
}

static uint32_t find_or_add(const unipool_site *site, uint32_t room) {
  record **found = tfind(site, &tree, compare);
  if (found) return (*found)->number;
  size_t file = strlen(site->file) + 1;
  size_t function = strlen(site->function) + 1;
  record *added = last + 1 < room ? malloc(sizeof *added + file + function) : NULL;
  if (!added) return 0;
  added->site = *site;
  added->site.file = memcpy(added->text, site->file, file);
  added->site.function = memcpy(added->text + file, site->function, function);
  if (!tsearch(added, &tree, compare)) {
    free(added);
    return 0;
  }
  added->number = ++last;
  sites[last] = &added->site;
  return last;
}

uint32_t unipool_adapter_add_site(uint32_t caller, const char *file, int line,
                                  const char *function) {
  char clean_file[UNIPOOL_FILE_CAPACITY] = "";
  char clean_function[UNIPOOL_FUNCTION_CAPACITY] = "";
  unipool_text_append(clean_file, sizeof clean_file, file);
  unipool_text_append(clean_function, sizeof clean_function, function);
  unipool_site site = {clean_file, clean_function, line, sites[caller]};
  lock_sites();
  uint32_t number = caller ? find_or_add(&site, MOST_WITH_CALLERS) : 0;
  site.caller = NULL;
  if (!number) number = find_or_add(&site, UNIPOOL_MOST_SITES);
  unlock_sites();
  return number;
}

const unipool_site *unipool_adapter_site(uint32_t number) { return sites[number]; }
