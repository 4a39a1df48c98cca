#include "lib/intercept/callers.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "lib/core/support/message.h"

unipool_caller unipool_callers[UNIPOOL_RETRIED + 1];

/* Callers are only ever appended, so readers need no lock. */
static atomic_int count;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* A caller is counted only once it is complete, so a forked child can simply reset the lock. */
static void reset_lock(void) { pthread_mutex_init(&lock, NULL); }

__attribute__((constructor)) static void survive_forks(void) {
  pthread_atfork(NULL, NULL, reset_lock);
}

unipool_caller *unipool_caller_find(const char *name) {
  for (int index = 0, known = count; index < known; index++) {
    if (!strcmp(unipool_callers[index].name, name)) return &unipool_callers[index];
  }
  return NULL;
}

static unipool_caller *find_or_add(const char *name) {
  pthread_mutex_lock(&lock);
  unipool_caller *caller = unipool_caller_find(name);
  if (!caller && count < UNIPOOL_MAX_CALLERS) {
    caller = &unipool_callers[count];
    caller->owner = -1;
    snprintf(caller->name, sizeof caller->name, "%s", name);
    count++;
  }
  pthread_mutex_unlock(&lock);
  return caller;
}

unipool_status unipool_caller_enrol(unipool_caller **caller, const char *name,
                                    unipool_route_kind kind) {
  *caller = find_or_add(name);
  if (!*caller) {
    return unipool_fail(UNIPOOL_UNSUPPORTED, "no room to route %s: %d names are routed already",
                        name, UNIPOOL_MAX_CALLERS);
  }
  if (kind == UNIPOOL_ROUTE_GENERAL) return UNIPOOL_OK;
  (*caller)->kind = kind;
  for (int device = 0; device < UNIPOOL_MAX_DEVICES; device++) (*caller)->caps[device] = 0;
  return UNIPOOL_OK;
}

unipool_owner unipool_caller_take_owner(unipool_caller *caller) {
  unipool_owner owner;
  if (unipool_get_owner(&owner, caller->name)) {
    unipool_warn("%s; its memory is counted under c", unipool_last_error());
    owner = 0;
  }
  caller->owner = owner;
  return owner;
}

bool unipool_adapter_route_taken(const char *name) {
  const unipool_caller *caller = unipool_caller_find(name);
  return caller && caller->taken;
}
