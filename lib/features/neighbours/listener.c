#include "lib/features/neighbours/listener.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/core/policy/background.h"
#include "lib/core/policy/release.h"
#include "lib/core/policy/stats.h"
#include "lib/core/support/clock.h"
#include "lib/core/support/options.h"
#include "lib/features/neighbours/call.h"
#include "lib/features/neighbours/consent.h"

/* Between two checks of unfinished work. */
#define POLL_INTERVAL UNIPOOL_MILLISECOND

typedef struct caller {
  uint64_t expires;
  uint64_t trims_until; /* 0 unless it has asked for a trim */
  uint64_t held;        /* as it was last told */
  bool needs_consent;
} caller;

/* Entry 0 is the listening socket, and the callers follow. */
typedef struct listener {
  unipool_pool_state *pool;
  int count;
  struct pollfd sockets[1 + UNIPOOL_SLOTS];
  caller callers[1 + UNIPOOL_SLOTS];
} listener;

static _Atomic(listener *) listeners[UNIPOOL_MAX_DEVICES];

static uint64_t reserve_of(const unipool_pool_state *pool) {
  return unipool_option_bytes(UNIPOOL_OPTION_RESERVE, pool->device->total);
}

/* After a reset, the driver cannot be asked, and our segments are all that is known. */
static unipool_totals totals_of(unipool_pool_state *pool) {
  uint64_t ours = unipool_memory_ours(&pool->memory);
  unipool_scope scope;
  if (!unipool_background_enter(pool, &scope)) return (unipool_totals){ours, ours};
  unipool_collect(pool, false);
  unipool_totals totals = unipool_memory_totals(&pool->memory);
  unipool_scope_leave(&scope);
  return totals;
}

static void fill_report(unipool_pool_state *pool, unipool_report *report) {
  unipool_totals totals = totals_of(pool);
  memset(report, 0, sizeof *report);
  report->protocol = UNIPOOL_PROTOCOL;
  report->held = totals.reserved;
  unipool_asleep asleep = unipool_stats_asleep(pool);
  report->idle = unipool_stats_idle(pool, totals, asleep);
  report->asleep = asleep.live;
  report->reserve = reserve_of(pool);
  report->limit = pool->settings.limit;
  report->refuses = unipool_memory_is_pooled(&pool->memory) && !unipool_consents_to_give();
  snprintf(report->program, UNIPOOL_NAME_SIZE, "%s", program_invocation_short_name);
  for (int owner = 0, count = unipool_owner_count(); owner < count; owner++) {
    snprintf(report->owners[owner].name, UNIPOOL_NAME_SIZE, "%s", unipool_owner_name(owner));
    report->owners[owner].live = unipool_counters_live(&pool->counters, owner);
  }
  snprintf(report->owners[UNIPOOL_MAX_OWNERS].name, UNIPOOL_NAME_SIZE, "%.*s",
           UNIPOOL_NAME_SIZE - 1, unipool_unrouted_label().text);
  report->owners[UNIPOOL_MAX_OWNERS].live = unipool_memory_outside(&pool->memory, totals);
}

/* What adapters hold outside the pool stays, since they would wait for the device to free it. */
static bool trim_finished(unipool_pool_state *pool) {
  unipool_release_finished(pool);
  unipool_trim_to(pool, reserve_of(pool));
  return !unipool_memory_is_pooled(&pool->memory) ||
         !(pool->heap.releasable || pool->memory.confining || pool->order.pending.bytes);
}

/* Trims the idle memory beyond the reserve whose work has finished. False if more is to follow. */
static bool try_to_trim(unipool_pool_state *pool) {
  unipool_scope scope;
  if (!unipool_background_enter(pool, &scope)) return true;
  bool done =
      unipool_memory_totals(&pool->memory).reserved <= reserve_of(pool) || trim_finished(pool);
  unipool_scope_leave(&scope);
  return done;
}

static void disconnect(listener *self, int index) {
  unipool_socket_close(self->sockets[index].fd);
  self->count--;
  self->sockets[index] = self->sockets[self->count];
  self->callers[index] = self->callers[self->count];
}

static bool accept_caller(listener *self) {
  int socket = unipool_socket_accept(self->sockets[0].fd);
  if (socket < 0) return false;
  if (self->count > UNIPOOL_SLOTS || !unipool_option_value(UNIPOOL_OPTION_NEIGHBOURS) ||
      !unipool_socket_peer(socket, &(int){0})) {
    unipool_socket_close(socket);
    return true;
  }
  self->sockets[self->count] = (struct pollfd){socket, POLLIN, 0};
  self->callers[self->count++] = (caller){.expires = unipool_now() + UNIPOOL_LONGEST_CALL};
  return true;
}

/* These three say whether the call goes on. */

static bool send_report(listener *self, int index, unipool_progress progress) {
  unipool_report report;
  fill_report(self->pool, &report);
  report.progress = progress;
  if (progress == UNIPOOL_MORE_TO_COME && report.held >= self->callers[index].held) return true;
  self->callers[index].held = report.held;
  return unipool_socket_send(self->sockets[index].fd, &report, sizeof report);
}

/* Ignores the question of a caller that has hung up, as it may have while we were stopped. */
static bool read_question(listener *self, int index) {
  unipool_question question;
  if (self->sockets[index].revents != POLLIN ||
      !unipool_question_receive(self->sockets[index].fd, &question)) {
    return false;
  }
  if (question.topic == UNIPOOL_COUNTERS) return send_report(self, index, UNIPOOL_DONE);
  self->callers[index].needs_consent = question.topic == UNIPOOL_TRIM_IF_WILLING;
  self->callers[index].trims_until =
      unipool_now() + unipool_min(question.timeout, UNIPOOL_NEIGHBOURS_TIMEOUT);
  return true;
}

/* Consent may end between a report and the request, or during a trim. */
static bool check_consent(listener *self, int index) {
  if (!self->callers[index].needs_consent || unipool_consents_to_give()) return true;
  send_report(self, index, UNIPOOL_DONE);
  return false;
}

static void trim(listener *self) {
  bool done = try_to_trim(self->pool);
  uint64_t now = unipool_now();
  for (int index = self->count; --index;) {
    uint64_t until = self->callers[index].trims_until;
    unipool_progress progress = done          ? UNIPOOL_DONE
                                : now < until ? UNIPOOL_MORE_TO_COME
                                              : UNIPOOL_STAYED_BUSY;
    if (until && (!send_report(self, index, progress) || progress != UNIPOOL_MORE_TO_COME))
      disconnect(self, index);
  }
}

/* Returns when to run again if no message comes. */
static uint64_t serve(listener *self) {
  uint64_t next = UINT64_MAX;
  bool trims = false;
  for (int index = self->count; --index;) {
    const caller *each = &self->callers[index];
    if ((self->sockets[index].revents && !read_question(self, index)) ||
        unipool_now() >= each->expires || !check_consent(self, index)) {
      disconnect(self, index);
    } else {
      next = unipool_min(next, each->expires);
      trims |= each->trims_until != 0;
    }
  }
  if (!trims) return next;
  trim(self);
  return unipool_now() + POLL_INTERVAL;
}

static void *run(void *argument) {
  listener *self = argument;
  for (uint64_t next = UINT64_MAX;;) {
    unipool_socket_await(self->sockets, self->count, next);
    /* The program has closed our descriptor, and may use its number for something else. */
    if (self->sockets[0].revents & ~POLLIN) return NULL;
    /* Out of descriptors, the socket stays ready, and must not be polled in a tight loop. */
    if (self->sockets[0].revents && !accept_caller(self)) unipool_sleep_for(UNIPOOL_TICK);
    if (!unipool_background_begin()) return NULL;
    next = serve(self);
    unipool_background_end();
  }
}

void unipool_listener_start(unipool_pool_state *pool) {
  int ordinal = pool->device->ordinal;
  if (!unipool_option_value(UNIPOOL_OPTION_NEIGHBOURS) || listeners[ordinal]) return;
  listener *self = calloc(1, sizeof *self);
  if (!self || !atomic_compare_exchange_strong(&listeners[ordinal], &(listener *){NULL}, self)) {
    free(self);
    return;
  }
  int slot = unipool_slot_take(ordinal);
  self->pool = pool;
  self->sockets[self->count++] = (struct pollfd){slot, POLLIN, 0};
  if (slot >= 0 && !unipool_background_start("unipool-listen", run, self))
    unipool_slot_leave(ordinal, slot);
}
