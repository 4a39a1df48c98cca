/* The messages between the processes on a device. Each listens on the first free slot, a numbered
 * socket name. A client connects to every slot and gets a report. It may then ask for a trim, and
 * gets more reports until one is final. */
#ifndef UNIPOOL_FEATURES_NEIGHBOURS_PROTOCOL_H_
#define UNIPOOL_FEATURES_NEIGHBOURS_PROTOCOL_H_

#include "lib/core/support/numbers.h"
#include "lib/core/support/owners.h"

/* Trying a socket slot takes a few microseconds. About this many contexts fill a large device. */
enum { UNIPOOL_SLOTS = 128, UNIPOOL_NAME_SIZE = 32 };

/* Opens every message. The last letter changes whenever a message does. */
#define UNIPOOL_PROTOCOL UINT64_C(0x426c6f6f70696e75) /* "unipoolB" */

typedef enum unipool_topic {
  UNIPOOL_COUNTERS = 1,
  UNIPOOL_TRIM,           /* from `unipool trim` */
  UNIPOOL_TRIM_IF_WILLING /* from a neighbour that wants the memory */
} unipool_topic;

typedef struct unipool_question {
  uint64_t protocol;
  uint64_t topic;
  uint64_t timeout; /* how long a trim may wait for work to finish, in nanoseconds */
} unipool_question;

typedef enum unipool_progress {
  UNIPOOL_DONE = 1,
  UNIPOOL_MORE_TO_COME,
  UNIPOOL_STAYED_BUSY
} unipool_progress;

/* The Python package mirrors it. */
typedef struct unipool_report {
  uint64_t protocol;
  uint64_t progress;
  uint64_t held; /* of the device */
  uint64_t idle;
  uint64_t reserve;
  uint64_t limit;
  uint64_t refuses; /* it would trim only for `unipool trim` */
  uint64_t asleep;  /* of the owners' live bytes */
  char program[UNIPOOL_NAME_SIZE];
  struct {
    char name[UNIPOOL_NAME_SIZE];
    uint64_t live;
  } owners[UNIPOOL_MAX_OWNERS + 1]; /* the last is for unrouted libraries */
} unipool_report;

/* The idle memory beyond its reserve. */
static inline uint64_t unipool_report_spare(const unipool_report *report) {
  return unipool_min(report->idle, unipool_excess(report->held, report->reserve));
}

void unipool_make_printable(char name[UNIPOOL_NAME_SIZE]);

/* A device's UUID, as NVIDIA's tools write it. */
typedef struct unipool_device_uuid {
  char text[48];
} unipool_device_uuid;

/* The driver has started. It needs no context. */
bool unipool_device_uuid_of(unipool_device_uuid *gpu, int ordinal);

/* Gives a listening socket, or -1 if there is no socket slot to be had. */
int unipool_slot_take(int ordinal);
void unipool_slot_leave(int ordinal, int socket);

/* Takes the device's turn, which one process holds until it closes `socket` or ends. False if
 * another has it. Where sockets fail it is true, and `socket` is -1. */
bool unipool_turn_take(int ordinal, int *socket);

/* Calls `met` with a connection to each of the user's other processes on the device. */
void unipool_slots_visit(int ordinal, void (*met)(int socket, int pid, void *), void *argument);

/* False if the other end has gone, or has sent anything else. A report's names come out as
 * printable ASCII. */
bool unipool_question_receive(int socket, unipool_question *question);
bool unipool_report_receive(int socket, unipool_report *report);

#endif /* UNIPOOL_FEATURES_NEIGHBOURS_PROTOCOL_H_ */
