#include "lib/route/known.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

typedef struct entry {
  struct entry *next;
  char *name;
  unipool_treatment treatment;
} entry;

/* It only grows, and has no lock for a thread inside the loader to wait for. */
static _Atomic(entry *) newest;

_Thread_local bool unipool_loading_named;

void unipool_known_settle(const char *name, unipool_treatment treatment) {
  char *real = strchr(name, '/') ? realpath(name, NULL) : NULL;
  if (!real && !(real = strdup(name))) return;
  const entry *found = newest;
  while (found && (found->treatment != treatment || strcmp(found->name, real) != 0))
    found = found->next;
  entry *added = found ? NULL : malloc(sizeof *added);
  if (!added) {
    free(real);
    return;
  }
  *added = (entry){newest, real, treatment};
  while (!atomic_compare_exchange_weak(&newest, &added->next, added)) {
  }
}

bool unipool_known_as(const unipool_library *library, const char *real,
                      unipool_treatment treatment) {
  const entry *each = newest;
  while (each &&
         (each->treatment != treatment || !unipool_library_is_called(library, real, each->name)))
    each = each->next;
  return each;
}
