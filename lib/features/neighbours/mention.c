#include "lib/features/neighbours/mention.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "lib/core/support/message.h"
#include "lib/features/neighbours/nvml.h"

/* More would crowd the rest out of the message. */
enum { MOST_MENTIONED = 32 };

typedef struct others {
  unipool_call *call;
  int mentioned;
} others;

static bool is_worth_a_mention(const unipool_neighbour *neighbour) {
  return neighbour->state == UNIPOOL_SILENT ||
         (neighbour->state == UNIPOOL_COUNTED && neighbour->report.held);
}

/* Takes the neighbour with that ID out of the call. With none, takes the one that holds most, and
 * then the silent, which may hold anything. */
static bool take_neighbour(unipool_call *call, unsigned pid, unipool_neighbour *taken) {
  unipool_neighbour *next = NULL;
  for (int index = 0; call && index < call->count; index++) {
    unipool_neighbour *each = &call->neighbours[index];
    if (!is_worth_a_mention(each) || (pid && (unsigned)each->pid != pid)) continue;
    if (!next || each->report.held > next->report.held) next = each;
  }
  if (!next) return false;
  *taken = *next;
  next->state = UNIPOOL_GONE;
  return true;
}

static void mention_pool(const unipool_report *report) {
  unipool_message_append(" holds %s, of which %s is idle", UNIPOOL_BYTES(report->held),
                         UNIPOOL_BYTES(report->idle));
  if (report->reserve)
    unipool_message_append(", and has a reserve of %s", UNIPOOL_BYTES(report->reserve));
}

static void mention_name(unsigned pid) {
  char name[UNIPOOL_NAME_SIZE];
  snprintf(name, sizeof name, "/proc/%u/comm", pid);
  FILE *file = fopen(name, "re");
  if (!file) return;
  if (fgets(name, sizeof name, file)) {
    name[strcspn(name, "\n")] = '\0';
    unipool_make_printable(name);
    unipool_message_append(" (%s)", name);
  }
  fclose(file);
}

/* Only an ID that is `local` means the same to /proc and to the neighbours. */
static void mention_process(others *all, const unipool_process *process, bool local) {
  unipool_neighbour neighbour;
  bool has_pool = local && process->pid && take_neighbour(all->call, process->pid, &neighbour);
  if (all->mentioned++ >= MOST_MENTIONED) return;
  unipool_message_append(" Process %u", process->pid);
  if (local) mention_name(process->pid);
  if (process->use == UNIPOOL_USE_UNKNOWN) {
    unipool_message_append(" is on this GPU");
  } else {
    unipool_message_append(" uses %s", UNIPOOL_BYTES(process->use));
  }
  if (has_pool && neighbour.state == UNIPOOL_SILENT) {
    unipool_message_append(", and does not answer");
  } else if (has_pool) {
    unipool_message_append("; its pool");
    mention_pool(&neighbour.report);
  }
  unipool_message_append(".");
}

static void mention_listed(others *all, int ordinal, bool has_context) {
  unipool_process listed[UNIPOOL_MOST_PROCESSES];
  unsigned count = unipool_nvml_processes(ordinal, listed);
  const unipool_process *own = NULL;
  for (unsigned index = 0; index < count && !own; index++) {
    if (listed[index].pid == (unsigned)getpid()) own = &listed[index];
  }
  bool local = own || !has_context;
  if (own && own->use != UNIPOOL_USE_UNKNOWN)
    unipool_message_append(" This process uses %s in all.", UNIPOOL_BYTES(own->use));
  if (count && !local)
    unipool_message_append(
        " NVML's process IDs are not this container's, so it lists this one too.");
  for (unsigned index = 0; index < count; index++) {
    if (&listed[index] != own) mention_process(all, &listed[index], local);
  }
}

static void mention_unlisted(const unipool_neighbour *neighbour) {
  if (neighbour->pid) {
    unipool_message_append(" Process %d", neighbour->pid);
  } else {
    unipool_message_append(" A process in another container");
  }
  if (neighbour->state == UNIPOOL_SILENT) {
    unipool_message_append(" is on this GPU, and does not answer");
  } else {
    unipool_message_append(" (%s)", neighbour->report.program);
    mention_pool(&neighbour->report);
  }
  unipool_message_append(".");
}

/* The neighbour that refuses to give most, or NULL. */
static const unipool_neighbour *find_keeper(const unipool_call *call) {
  const unipool_neighbour *keeper = NULL;
  uint64_t most = UNIPOOL_GRANULE;
  for (int index = 0; call && index < call->count; index++) {
    const unipool_neighbour *each = &call->neighbours[index];
    uint64_t spare = unipool_report_spare(&each->report);
    if (each->state != UNIPOOL_COUNTED || !each->report.refuses || spare < most) continue;
    keeper = each;
    most = spare;
  }
  return keeper;
}

void unipool_mention_processes(int ordinal, unipool_call *answered, bool has_context) {
  others all = {answered, 0};
  const unipool_neighbour *keeper = find_keeper(answered);
  mention_listed(&all, ordinal, has_context);
  for (unipool_neighbour next; take_neighbour(answered, 0, &next);) {
    if (all.mentioned++ < MOST_MENTIONED) mention_unlisted(&next);
  }
  if (all.mentioned > MOST_MENTIONED)
    unipool_message_append(" nvidia-smi shows %d more.", all.mentioned - MOST_MENTIONED);
  if (!keeper) return;
  unipool_message_append(" A running job keeps its idle memory: take it with `unipool trim");
  if (keeper->pid) unipool_message_append(" %d", keeper->pid);
  unipool_message_append("`, or start that job with UNIPOOL_NEIGHBOURS=on.");
}
