#include "lib/core/policy/callbacks.h"

#include <stdlib.h>

#include "lib/core/support/message.h"

typedef struct entry {
  struct entry *next;
  uint64_t serial;
  unipool_shortage_callback *callback;
  void *argument;
} entry;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static entry *first;
static uint64_t serials;

static void lock_list(void) { pthread_mutex_lock(&lock); }
static void unlock_list(void) { pthread_mutex_unlock(&lock); }

__attribute__((constructor)) static void watch_forks(void) {
  pthread_atfork(lock_list, unlock_list, unlock_list);
}

/* The link that leads to that pair, or else the last. */
static entry **link_to(unipool_shortage_callback *callback, const void *argument) {
  entry **link = &first;
  while (*link && ((*link)->callback != callback || (*link)->argument != argument))
    link = &(*link)->next;
  return link;
}

unipool_status unipool_on_shortage(unipool_shortage_callback *callback, void *argument) {
  if (!callback) return unipool_fail(UNIPOOL_INVALID_ARGUMENT, "the callback is NULL");
  lock_list();
  entry **link = link_to(callback, argument);
  if (!*link && (*link = malloc(sizeof **link)))
    **link = (entry){NULL, ++serials, callback, argument};
  bool listed = *link;
  unlock_list();
  return listed ? UNIPOOL_OK : unipool_fail_host_memory();
}

unipool_status unipool_remove_on_shortage(unipool_shortage_callback *callback, void *argument) {
  lock_list();
  entry **link = link_to(callback, argument);
  entry *removed = *link;
  if (removed) *link = removed->next;
  unlock_list();
  if (!removed) return unipool_fail(UNIPOOL_INVALID_ARGUMENT, "that callback is not registered");
  free(removed);
  return UNIPOOL_OK;
}

/* Uses serial numbers, since a callback may change the list. New entries run next time. */
static bool advance(entry *current, uint64_t *newest) {
  lock_list();
  if (!current->serial) *newest = serials;
  const entry *next = first;
  while (next && next->serial <= current->serial) next = next->next;
  bool found = next && next->serial <= *newest;
  if (found) *current = *next;
  unlock_list();
  return found;
}

bool unipool_callbacks_run(const unipool_pool_state *pool, size_t size) {
  static _Thread_local bool running;
  if (running) return false;
  UNIPOOL_ASSERT(unipool_ranks_held == 0);
  running = true;
  entry current = {0};
  uint64_t newest = 0;
  while (advance(&current, &newest))
    current.callback(pool->device->ordinal, size, current.argument);
  running = false;
  return current.serial != 0;
}
