#include "lib/features/neighbours/protocol.h"

#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#include "lib/core/cuda/device.h"
#include "lib/features/neighbours/sockets.h"

typedef struct seat_name {
  char text[96];
} seat_name;

/* Seats count from 1. The name before them is the turn. */
enum { TURN = 0 };
static atomic_int own_seats[UNIPOOL_MAX_DEVICES];

bool unipool_card_name_of(unipool_card_name *card, int ordinal) {
  CUuuid uuid;
  if (unipool_cuda.device_uuid(&uuid, ordinal)) return false;
  char *end = card->text + sprintf(card->text, "GPU");
  for (int at = 0; at < (int)sizeof uuid.bytes; at++) {
    bool starts_group = !at || (at >= 4 && at <= 10 && at % 2 == 0);
    end += sprintf(end, "%s%02x", starts_group ? "-" : "", (unsigned char)uuid.bytes[at]);
  }
  return true;
}

static seat_name name_of(const unipool_card_name *card, int seat) {
  seat_name name;
  snprintf(name.text, sizeof name.text, "unipool/%u/%s/%d", geteuid(), card->text, seat);
  return name;
}

int unipool_seat_take(int ordinal) {
  unipool_card_name card;
  int socket = unipool_card_name_of(&card, ordinal) ? unipool_socket_open() : -1;
  for (int seat = 1; socket >= 0 && seat <= UNIPOOL_SEATS; seat++) {
    if (!unipool_socket_listen(socket, name_of(&card, seat).text)) continue;
    own_seats[ordinal] = seat;
    return socket;
  }
  unipool_socket_close(socket);
  return -1;
}

void unipool_seat_leave(int ordinal, int socket) {
  own_seats[ordinal] = 0;
  unipool_socket_close(socket);
}

bool unipool_turn_take(int ordinal, int *socket) {
  unipool_card_name card;
  *socket = unipool_card_name_of(&card, ordinal) ? unipool_socket_open() : -1;
  if (*socket < 0 || unipool_socket_listen(*socket, name_of(&card, TURN).text)) return true;
  bool anothers = errno == EADDRINUSE;
  unipool_socket_close(*socket);
  *socket = -1;
  return !anothers;
}

void unipool_seats_visit(int ordinal, void (*met)(int socket, int pid, void *), void *argument) {
  unipool_card_name card;
  int socket = unipool_card_name_of(&card, ordinal) ? unipool_socket_open() : -1;
  for (int seat = 1, pid; socket >= 0 && seat <= UNIPOOL_SEATS; seat++) {
    if (seat == own_seats[ordinal] || !unipool_socket_connect(socket, name_of(&card, seat).text))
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
         question->protocol == UNIPOOL_PROTOCOL &&
         (question->topic == UNIPOOL_COUNTERS || question->topic == UNIPOOL_TRIM);
}

static void make_printable(char name[UNIPOOL_NAME_SIZE]) {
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
  make_printable(sent.program);
  for (int owner = 0; owner <= UNIPOOL_MAX_OWNERS; owner++) make_printable(sent.owners[owner].name);
  *report = sent;
  return true;
}
