#include "lib/features/pinned/ram.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/core/support/numbers.h"

/* A group's limit binds those below it. In a container, only the upper part of the path exists. */
static uint64_t lowest_limit(const char *root, const char *mount, char *group, const char *name) {
  uint64_t lowest = UINT64_MAX;
  for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
    char path[2 * PATH_MAX];
    char text[32];
    *end = '\0';
    snprintf(path, sizeof path, "%s/sys/fs/cgroup%s%s/%s", root, mount, group, name);
    FILE *file = fopen(path, "re");
    if (!file) continue;
    uint64_t limit = fgets(text, sizeof text, file) ? strtoull(text, NULL, 10) : 0; /* or "max" */
    if (limit) lowest = unipool_min(lowest, limit);
    fclose(file);
  }
  return lowest;
}

uint64_t unipool_ram_total(const char *root) {
  uint64_t total = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
  char line[PATH_MAX];
  snprintf(line, sizeof line, "%s/proc/self/cgroup", root);
  FILE *groups = fopen(line, "re");
  if (!groups) return total;
  while (fgets(line, sizeof line, groups)) {
    line[strcspn(line, "\n")] = '\0';
    char *old = strstr(line, ":memory:");
    if (old) {
      old += strlen(":memory:");
      total = unipool_min(total, lowest_limit(root, "/memory", old, "memory.limit_in_bytes"));
    } else if (!strncmp(line, "0::", 3)) {
      total = unipool_min(total, lowest_limit(root, "", line + 3, "memory.max"));
    }
  }
  fclose(groups);
  return total;
}
