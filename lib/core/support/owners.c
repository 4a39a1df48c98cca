#include "lib/core/support/owners.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "lib/core/adapter.h"
#include "lib/core/support/message.h"

enum { NAME_CAPACITY = 32, MAX_UNROUTED = 3 };

#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"

/* Names are only ever appended, so readers need no lock. */
typedef struct name_table {
  atomic_int count;
  char names[UNIPOOL_MAX_OWNERS][NAME_CAPACITY];
} name_table;

static name_table owners = {1, {"c"}};
static name_table unrouted;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int find(const name_table *in, const char *name) {
  for (int index = 0, count = in->count; index < count; index++) {
    if (!strcmp(in->names[index], name)) return index;
  }
  return -1;
}

static int find_or_add(name_table *in, const char *name, int room) {
  int index = find(in, name);
  if (index >= 0) return index;
  pthread_mutex_lock(&lock);
  index = find(in, name);
  if (index < 0 && in->count < room) {
    index = in->count;
    snprintf(in->names[index], NAME_CAPACITY, "%s", name);
    in->count++;
  }
  pthread_mutex_unlock(&lock);
  return index;
}

unipool_status unipool_get_owner(unipool_owner *owner, const char *name) {
  /* The narrow alphabet keeps a name plain text in a trace, even for a spreadsheet. */
  if (!owner || !name || !strspn(name, LETTERS) || strlen(name) >= NAME_CAPACITY ||
      name[strspn(name, LETTERS "0123456789_-.")]) {
    return unipool_fail(UNIPOOL_INVALID_ARGUMENT,
                        "an owner needs a place, and a name made of a letter and then up to 30 "
                        "letters, digits, '_', '-' or '.'");
  }
  *owner = find_or_add(&owners, name, UNIPOOL_MAX_OWNERS);
  if (*owner >= 0) return UNIPOOL_OK;
  return unipool_fail(UNIPOOL_UNSUPPORTED, "no room for owner %s: there are %d already", name,
                      UNIPOOL_MAX_OWNERS);
}

unipool_status unipool_owner_check(unipool_owner owner) {
  if (owner >= 0 && owner < owners.count) return UNIPOOL_OK;
  return unipool_fail(UNIPOOL_INVALID_ARGUMENT, "there is no owner %d", owner);
}

int unipool_owner_count(void) { return owners.count; }

const char *unipool_owner_name(unipool_owner owner) { return owners.names[owner]; }

void unipool_adapter_name_unrouted(const char *name) { find_or_add(&unrouted, name, MAX_UNROUTED); }

bool unipool_unrouted_named(void) { return unrouted.count > 0; }

unipool_label unipool_unrouted_label(void) {
  unipool_label label;
  size_t length = 0;
  for (int index = 0, count = unrouted.count; index < count; index++) {
    length += (size_t)snprintf(label.text + length, sizeof label.text - length, "%s+",
                               unrouted.names[index]);
  }
  snprintf(label.text + length, sizeof label.text - length, "other");
  return label;
}

_Thread_local const char *unipool_requester;

const char *unipool_adapter_requester(void) { return unipool_requester; }
