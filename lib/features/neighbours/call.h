/* The asker's end: one call to all the neighbours on a device at once, so that they share a wait.
 */
#ifndef UNIPOOL_FEATURES_NEIGHBOURS_CALL_H_
#define UNIPOOL_FEATURES_NEIGHBOURS_CALL_H_

#include "lib/core/support/tuning.h"
#include "lib/features/neighbours/protocol.h"
#include "lib/features/neighbours/sockets.h"

/* How long a neighbour has to answer at all, and then to find a quiet moment on its device. A
 * training step that ends in a synchronization is seldom longer. */
#define UNIPOOL_NEIGHBOURS_TIMEOUT UNIPOOL_SECOND
/* The whole call, which leaves a neighbour time to unmap a large device after that. */
#define UNIPOOL_LONGEST_CALL (3 * UNIPOOL_SECOND)

/* cli/neighbours.py mirrors these two. */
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

/* Asks one that has been counted for its idle memory. It looks for a quiet moment until `until`. */
void unipool_call_trim(unipool_call *call, int index, uint64_t until);

/* Takes in the next reports. The silent are waited for until `timeout`, and those that are
 * trimming until `deadline`. False once there is nobody left to wait for. */
bool unipool_call_hear(unipool_call *call, uint64_t timeout, uint64_t deadline);

/* Those that are still looking for a quiet moment stop. */
void unipool_call_close(unipool_call *call);

#endif /* UNIPOOL_FEATURES_NEIGHBOURS_CALL_H_ */
