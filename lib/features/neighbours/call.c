#include "lib/features/neighbours/call.h"

#include <stdlib.h>

#include "lib/core/cuda/device.h"
#include "lib/core/support/clock.h"
#include "lib/core/support/message.h"
#include "lib/core/support/numbers.h"

static void hang_up(unipool_call *call, int index, unipool_neighbour_state state) {
  unipool_socket_close(call->sockets[index].fd);
  call->sockets[index].fd = -1;
  call->neighbours[index].state = state;
}

static void ask(unipool_call *call, int index, unipool_topic topic, uint64_t timeout) {
  unipool_question question = {UNIPOOL_PROTOCOL, topic, timeout};
  if (!unipool_socket_send(call->sockets[index].fd, &question, sizeof question))
    hang_up(call, index, UNIPOOL_GONE);
}

static void add_neighbour(int socket, int pid, void *argument) {
  unipool_call *call = argument;
  call->sockets[call->count] = (struct pollfd){socket, POLLIN, 0};
  call->neighbours[call->count] = (unipool_neighbour){.pid = pid};
  ask(call, call->count++, UNIPOOL_COUNTERS, 0);
}

unipool_call *unipool_call_open(int ordinal) {
  unipool_call *call = malloc(sizeof *call);
  if (!call) return NULL;
  call->count = 0;
  unipool_slots_visit(ordinal, add_neighbour, call);
  return call;
}

void unipool_call_trim(unipool_call *call, int index, unipool_topic topic, uint64_t until) {
  call->neighbours[index].state = UNIPOOL_TRIMMING;
  ask(call, index, topic, unipool_excess(until, unipool_now()));
}

static void take_report(unipool_call *call, int index) {
  unipool_neighbour *neighbour = &call->neighbours[index];
  uint64_t held = neighbour->report.held;
  if (neighbour->state == UNIPOOL_COUNTED ||
      !unipool_report_receive(call->sockets[index].fd, &neighbour->report)) {
    hang_up(call, index, UNIPOOL_GONE);
  } else if (neighbour->state == UNIPOOL_SILENT) {
    neighbour->state = UNIPOOL_COUNTED;
  } else {
    neighbour->given += unipool_excess(held, neighbour->report.held);
    if (neighbour->report.progress != UNIPOOL_MORE_TO_COME) hang_up(call, index, UNIPOOL_TRIMMED);
  }
}

bool unipool_call_receive(unipool_call *call, uint64_t reply_by, uint64_t deadline) {
  uint64_t until = 0;
  for (int index = 0; index < call->count; index++) {
    unipool_neighbour_state state = call->neighbours[index].state;
    if (state == UNIPOOL_SILENT) until = unipool_max(until, reply_by);
    if (state == UNIPOOL_TRIMMING) until = unipool_max(until, deadline);
  }
  if (!until || !unipool_socket_await(call->sockets, call->count, until)) return false;
  /* One that never stops talking must not keep the call open. */
  bool in_time = unipool_now() < until;
  for (int index = 0; index < call->count; index++) {
    if (call->sockets[index].revents) take_report(call, index);
  }
  return in_time;
}

void unipool_call_close(unipool_call *call) {
  for (int index = 0; index < call->count; index++) unipool_socket_close(call->sockets[index].fd);
  free(call);
}

/* The rest serves `unipool top` and `unipool trim`, which make no context. */

enum { UNIPOOL_TRIM_NOBODY = -1, UNIPOOL_TRIM_ALL = 0 };

UNIPOOL_API unipool_status unipool_adapter_device_uuid(unipool_device_uuid *gpu, int ordinal) {
  UNIPOOL_TRY(unipool_device_check(ordinal));
  if (unipool_device_uuid_of(gpu, ordinal)) return UNIPOOL_OK;
  return unipool_fail(UNIPOOL_DRIVER_ERROR, "the driver gives no UUID for device %d", ordinal);
}

/* `trimmed` is a process ID, or one of the constants above. */
UNIPOOL_API unipool_status unipool_adapter_call_neighbours(
    int ordinal, int trimmed, void (*visit)(const unipool_neighbour *)) {
  UNIPOOL_TRY(unipool_device_check(ordinal));
  unipool_call *call = unipool_call_open(ordinal);
  if (!call) return unipool_fail_host_memory();
  uint64_t start = unipool_now();
  uint64_t reply_by = start + UNIPOOL_NEIGHBOURS_TIMEOUT;
  while (unipool_call_receive(call, reply_by, start + UNIPOOL_LONGEST_CALL)) {
    for (int index = 0; index < call->count; index++) {
      const unipool_neighbour *each = &call->neighbours[index];
      bool chosen = trimmed == UNIPOOL_TRIM_ALL || trimmed == each->pid;
      if (chosen && each->state == UNIPOOL_COUNTED)
        unipool_call_trim(call, index, UNIPOOL_TRIM, reply_by);
    }
  }
  for (int index = 0; index < call->count; index++) visit(&call->neighbours[index]);
  unipool_call_close(call);
  return UNIPOOL_OK;
}
