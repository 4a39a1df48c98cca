#include "lib/features/neighbours/protocol.h"

#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#include "lib/core/cuda/device.h"
#include "lib/features/neighbours/sockets.h"

typedef struct slot_name {
  char text[96];
} slot_name;

/* Slots count from 1. Name 0 is the turn: a lock among the device's processes. */
enum { TURN = 0 };
static atomic_int own_slots[UNIPOOL_MAX_DEVICES];

bool unipool_device_uuid_of(unipool_device_uuid *gpu, int ordinal) {
  CUuuid uuid;
  if (unipool_cuda.device_uuid(&uuid, ordinal)) return false;
  char *end = gpu->text + sprintf(gpu->text, "GPU");
  for (int at = 0; at < (int)sizeof uuid.bytes; at++) {
    bool starts_group = !at || (at >= 4 && at <= 10 && at % 2 == 0);
    end += sprintf(end, "%s%02x", starts_group ? "-" : "", (unsigned char)uuid.bytes[at]);
  }
  return true;
}

static slot_name name_of(const unipool_device_uuid *gpu, int slot) {
  slot_name name;
  snprintf(name.text, sizeof name.text, "unipool/%u/%s/%d", geteuid(), gpu->text, slot);
  return name;
}

int unipool_slot_take(int ordinal) {
  unipool_device_uuid gpu;
  int socket = unipool_device_uuid_of(&gpu, ordinal) ? unipool_socket_open() : -1;
  for (int slot = 1; socket >= 0 && slot <= UNIPOOL_SLOTS; slot++) {
    if (!unipool_socket_listen(socket, name_of(&gpu, slot).text)) continue;
    own_slots[ordinal] = slot;
    return socket;
  }
  unipool_socket_close(socket);
  return -1;
}

void unipool_slot_leave(int ordinal, int socket) {
  own_slots[ordinal] = 0;
  unipool_socket_close(socket);
}

bool unipool_turn_take(int ordinal, int *socket) {
  unipool_device_uuid gpu;
  *socket = unipool_device_uuid_of(&gpu, ordinal) ? unipool_socket_open() : -1;
  if (*socket < 0 || unipool_socket_listen(*socket, name_of(&gpu, TURN).text)) return true;
  bool anothers = errno == EADDRINUSE;
  unipool_socket_close(*socket);
  *socket = -1;
  return !anothers;
}

void unipool_slots_visit(int ordinal, void (*met)(int socket, int pid, void *), void *argument) {
  unipool_device_uuid gpu;
  int socket = unipool_device_uuid_of(&gpu, ordinal) ? unipool_socket_open() : -1;
  for (int slot = 1, pid; socket >= 0 && slot <= UNIPOOL_SLOTS; slot++) {
    if (slot == own_slots[ordinal] || !unipool_socket_connect(socket, name_of(&gpu, slot).text))
      continue;
    if (unipool_socket_peer(socket, &pid)) {
      met(socket, pid, argument);
    } else {
      unipool_socket_close(socket);
    }
    socket = unipool_socket_open();
  }
  unipool_socket_close(socket);
}

bool unipool_question_receive(int socket, unipool_question *question) {
  return unipool_socket_receive(socket, question, sizeof *question) &&
         question->protocol == UNIPOOL_PROTOCOL && question->topic >= UNIPOOL_COUNTERS &&
         question->topic <= UNIPOOL_TRIM_IF_WILLING;
}

void unipool_make_printable(char name[UNIPOOL_NAME_SIZE]) {
  name[UNIPOOL_NAME_SIZE - 1] = '\0';
  for (; *name; name++) {
    if (*name < ' ' || *name > '~') *name = '?';
  }
}

bool unipool_report_receive(int socket, unipool_report *report) {
  unipool_report sent;
  if (!unipool_socket_receive(socket, &sent, sizeof sent) || sent.protocol != UNIPOOL_PROTOCOL ||
      sent.progress < UNIPOOL_DONE || sent.progress > UNIPOOL_STAYED_BUSY ||
      sent.idle > sent.held) {
    return false;
  }
  unipool_make_printable(sent.program);
  for (int owner = 0; owner <= UNIPOOL_MAX_OWNERS; owner++)
    unipool_make_printable(sent.owners[owner].name);
  *report = sent;
  return true;
}
