/* The client: calls all the neighbours on a device at once, so that they share one wait. */
#ifndef UNIPOOL_FEATURES_NEIGHBOURS_CALL_H_
#define UNIPOOL_FEATURES_NEIGHBOURS_CALL_H_

#include "lib/core/support/tuning.h"
#include "lib/features/neighbours/protocol.h"
#include "lib/features/neighbours/sockets.h"

/* How long a neighbour has to answer, and then for its work to finish. A training step that ends in
 * a synchronization is seldom longer. */
#define UNIPOOL_NEIGHBOURS_TIMEOUT UNIPOOL_SECOND
/* The whole call, which leaves a neighbour time to unmap a large device after that. */
#define UNIPOOL_LONGEST_CALL (3 * UNIPOOL_SECOND)

/* The Python package mirrors these two. */
typedef enum unipool_neighbour_state {
  UNIPOOL_SILENT,
  UNIPOOL_COUNTED,
  UNIPOOL_TRIMMING,
  UNIPOOL_TRIMMED,
  UNIPOOL_GONE /* it has ended, takes no part, or cannot be understood */
} unipool_neighbour_state;

typedef struct unipool_neighbour {
  int pid;
  unipool_neighbour_state state;
  uint64_t given;
  unipool_report report; /* the latest; zeros while it is silent */
} unipool_neighbour;

typedef struct unipool_call {
  int count;
  unipool_neighbour neighbours[UNIPOOL_SLOTS];
  struct pollfd sockets[UNIPOOL_SLOTS];
} unipool_call;

/* Asks all for their counters. NULL if the host is out of memory. It needs no context. */
unipool_call *unipool_call_open(int ordinal);

/* Asks a neighbour that has reported to trim. It goes on, as its work finishes, until `until`. */
void unipool_call_trim(unipool_call *call, int index, unipool_topic topic, uint64_t until);

/* Receives the next reports. It waits for first reports until `reply_by`, and for trims until
 * `deadline`. False once nobody is left to wait for. */
bool unipool_call_receive(unipool_call *call, uint64_t reply_by, uint64_t deadline);

/* Also ends the trims that are in progress. */
void unipool_call_close(unipool_call *call);

#endif /* UNIPOOL_FEATURES_NEIGHBOURS_CALL_H_ */
