#include "lib/features/profiler/ledger.h"

#include <stdlib.h>
#include <string.h>

#include "lib/core/api/start.h"
#include "lib/core/heap/table.h"
#include "lib/core/policy/features.h"
#include "lib/core/support/clock.h"
#include "lib/core/support/message.h"

/* The blocks of the peak are the entries born up to its moment. So a new peak copies nothing: it
 * only vacates the entries that were kept for the last one. Entry 0 stands for none. */
typedef struct ledger {
  unipool_entry *entries;
  uint32_t count;
  uint32_t capacity;
  uint32_t vacant;
  uint32_t freed;
  uint64_t live;
  uint64_t peak;
  uint64_t peak_moment;
  unipool_point sample; /* the latest */
  uint64_t device_read_at;
  unipool_timeline timeline;
} ledger;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ledger *ledgers[UNIPOOL_MAX_DEVICES + 1];
static bool incomplete;
static uint64_t allocations = 1; /* so that no moment or birth is 0 */
static unipool_passes passes;
static _Atomic uint64_t started_at;
static unipool_purpose_provider *_Atomic purpose_provider;
/* Judged by its latest allocation, which spares each free a walk of the stack. */
static _Thread_local bool runs_backward;

static const unipool_purpose unknown = {.kind = UNIPOOL_OTHER};

static void lock_ledgers(void) { pthread_mutex_lock(&lock); }
static void unlock_ledgers(void) { pthread_mutex_unlock(&lock); }

/* NULL if the host is out of memory. */
static ledger *ledger_of(int device) {
  ledger **found = &ledgers[unipool_next_number(device)];
  if (!*found) *found = calloc(1, sizeof **found);
  if (!*found) incomplete = true;
  return *found;
}

static void vacate(ledger *book, uint32_t index) {
  book->entries[index] = (unipool_entry){.next = book->vacant};
  book->vacant = index;
}

static bool has_vacancy(ledger *book) {
  if (book->vacant) return true;
  if (book->count + 1 >= book->capacity) {
    uint32_t capacity = 2 * book->capacity + 1024;
    unipool_entry *larger = realloc(book->entries, capacity * sizeof *larger);
    if (!larger) return false;
    book->entries = larger;
    book->capacity = capacity;
  }
  vacate(book, ++book->count);
  return true;
}

static void move_peak(ledger *book) {
  book->peak = book->live;
  book->peak_moment = allocations;
  while (book->freed) {
    uint32_t index = book->freed;
    book->freed = book->entries[index].next;
    vacate(book, index);
  }
}

static void remove_entry(unipool_block *block) {
  uint32_t index = block->entry;
  if (!index) return;
  block->entry = 0;
  ledger *book = ledgers[unipool_next_number(block->device)];
  unipool_entry *entry = &book->entries[index];
  unipool_fate fate = runs_backward ? UNIPOOL_FREED_BY_BACKWARD : UNIPOOL_FREED;
  entry->purpose.kind = (uint8_t)unipool_kind_of(entry->purpose, entry->birth, fate, passes);
  unipool_timeline_add(&book->timeline, entry->birth, entry->size, entry->owner,
                       entry->purpose.kind);
  book->live -= entry->size;
  if (entry->birth > book->peak_moment) {
    vacate(book, index);
    return;
  }
  entry->freed = true;
  entry->next = book->freed;
  book->freed = index;
}

static void add_entry(unipool_block *block, unipool_purpose purpose) {
  /* The start may have given an entry to a block whose free was under way. */
  remove_entry(block);
  ledger *book = ledger_of(block->device);
  if (!book || !has_vacancy(book)) {
    incomplete = true;
    return;
  }
  unipool_entry *entry = &book->entries[block->entry = book->vacant];
  book->vacant = entry->next;
  *entry = (unipool_entry){.birth = ++allocations,
                           .size = UNIPOOL_PEEK(block->requested),
                           .purpose = purpose,
                           .mark = UNIPOOL_PEEK(block->site),
                           .owner = UNIPOOL_PEEK(block->owner)};
  book->live += entry->size;
  if (book->live > book->peak) move_peak(book);
  unipool_timeline_rise(&book->timeline, allocations, book->live);
}

static void note_allocation(unipool_block *block) {
  unipool_purpose_provider *provider = purpose_provider;
  unipool_purpose purpose = provider ? provider(unipool_owner_name(UNIPOOL_PEEK(block->owner)),
                                                UNIPOOL_PEEK(block->stream) != UNIPOOL_NO_STREAM)
                                     : unknown;
  if (block->used_by_graph) purpose.kind = UNIPOOL_GRAPHS;
  if (purpose.kind == UNIPOOL_UNSETTLED)
    runs_backward =
        purpose.phase == UNIPOOL_IN_BACKWARD || purpose.phase == UNIPOOL_IN_RECOMPUTATION;
  lock_ledgers();
  add_entry(block, purpose);
  if (purpose.phase == UNIPOOL_IN_BACKWARD) passes.worked = allocations;
  unlock_ledgers();
}

static void note_free(unipool_block *block) {
  lock_ledgers();
  remove_entry(block);
  unlock_ledgers();
}

static void reset_peak(const unipool_pool_state *pool) {
  lock_ledgers();
  ledger *book = ledger_of(pool->heap.device);
  if (book) move_peak(book);
  unlock_ledgers();
}

static void adopt(const unipool_block *block, void *unused) {
  (void)unused;
  lock_ledgers();
  if (unipool_block_is_live(block) && !block->entry) add_entry((unipool_block *)block, unknown);
  unlock_ledgers();
}

void unipool_adapter_start_ledger(unipool_purpose_provider *provider) {
  purpose_provider = provider;
  uint64_t never = 0;
  if (unipool_forked || !atomic_compare_exchange_strong(&started_at, &never, unipool_now())) return;
  pthread_atfork(lock_ledgers, unlock_ledgers, unlock_ledgers);
  unipool_features.profiler.recording = true;
  unipool_features.profiler.marking = true;
  for (int number = UNIPOOL_HOST; number < UNIPOOL_MAX_DEVICES;
       number = unipool_next_number(number)) {
    unipool_pool_state *pool = unipool_pool_numbered(number);
    if (pool) unipool_heap_visit(&pool->heap, adopt, NULL);
  }
}

void unipool_adapter_note_backward(bool succeeded) {
  runs_backward = false;
  lock_ledgers();
  passes.worked = allocations;
  if (succeeded) passes.ended = allocations;
  unlock_ledgers();
}

void unipool_ledger_note_failure(void) {
  if (!unipool_ledger_is_on()) return;
  lock_ledgers();
  passes.worked = allocations;
  unlock_ledgers();
}

void unipool_adapter_classify(void *ptr, size_t size, unipool_kind kind, uint32_t module) {
  unipool_block *block = unipool_forked || !ptr ? NULL : unipool_table_claim(ptr);
  if (!block) return;
  lock_ledgers();
  if (block->entry) {
    unipool_entry *entry = &ledgers[unipool_next_number(block->device)]->entries[block->entry];
    entry->purpose.kind = (uint8_t)kind;
    entry->purpose.module = entry->size > size ? 0 : module;
  }
  unlock_ledgers();
  unipool_block_publish(block);
}

static void visit_entries(const ledger *book, bool at_peak,
                          void (*visit)(const unipool_entry *, void *), void *argument) {
  for (uint32_t index = 1; book && index <= book->count; index++) {
    unipool_entry entry = book->entries[index];
    if (!entry.birth || (at_peak ? entry.birth > book->peak_moment : entry.freed)) continue;
    entry.purpose.kind = (uint8_t)unipool_kind_of(entry.purpose, entry.birth, UNIPOOL_KEPT, passes);
    visit(&entry, argument);
  }
}

bool unipool_ledger_visit(int device, bool at_peak, void (*visit)(const unipool_entry *, void *),
                          void *argument) {
  if (!unipool_ledger_is_on()) return true;
  lock_ledgers();
  visit_entries(ledgers[unipool_next_number(device)], at_peak, visit, argument);
  bool complete = !incomplete;
  unlock_ledgers();
  return complete;
}

static const unipool_point *present(ledger *book) {
  book->sample.moment = allocations;
  book->sample.nanoseconds = unipool_now();
  book->sample.live = book->live;
  return &book->sample;
}

/* The device's own figure is slow to get, and mostly moves with the pool's. */
static void sample(unipool_pool_state *pool) {
  const unipool_memory *memory = &pool->memory;
  uint64_t held = unipool_memory_totals(memory).reserved;
  uint64_t now = unipool_now();
  lock_ledgers();
  ledger *book = ledger_of(pool->heap.device);
  bool reads_device = book && !memory->on_the_host &&
                      (held != book->sample.held || now > book->device_read_at + UNIPOOL_TICK);
  unlock_ledgers();
  if (!book) return;
  uint64_t device = reads_device ? unipool_excess(memory->total, unipool_memory_room(memory)) : 0;
  lock_ledgers();
  book->sample.held = held;
  if (reads_device) {
    book->sample.device = device;
    book->device_read_at = now;
  }
  unipool_timeline_sample(&book->timeline, present(book));
  unlock_ledgers();
}

unipool_status unipool_adapter_sample(int device) {
  unipool_pool_state *pool;
  unipool_scope scope;
  UNIPOOL_TRY(unipool_start_and_enter(&pool, device, &scope));
  sample(pool);
  unipool_scope_leave(&scope);
  return UNIPOOL_OK;
}

static void add_to_timeline(const unipool_entry *entry, void *timeline) {
  unipool_timeline_add(timeline, entry->birth, entry->size, entry->owner, entry->purpose.kind);
}

/* The live blocks are in no point yet, so they are added to a copy. */
static bool copy_timeline(int device, unipool_timeline *copy) {
  lock_ledgers();
  ledger *book = ledger_of(device);
  bool complete = book && !incomplete;
  if (complete) {
    *copy = book->timeline;
    unipool_timeline_close(copy, present(book));
    visit_entries(book, false, add_to_timeline, copy);
    unipool_timeline_close(copy, present(book));
  }
  unlock_ledgers();
  return complete;
}

unipool_status unipool_adapter_read_timeline(int device, unipool_point *points, size_t *count) {
  UNIPOOL_TRY(unipool_adapter_sample(device));
  unipool_timeline *copy = malloc(sizeof *copy);
  *count = copy && copy_timeline(device, copy) ? copy->count : 0;
  for (size_t index = 0; index < *count; index++) {
    points[index] = copy->points[index];
    points[index].nanoseconds -= started_at;
    for (int column = 0; index && column < UNIPOOL_COLUMNS; column++)
      points[index].columns[column] += points[index - 1].columns[column];
  }
  free(copy);
  return *count ? UNIPOOL_OK : unipool_fail_host_memory();
}

__attribute__((constructor)) static void register_feature(void) {
  unipool_features.profiler.note_allocation = note_allocation;
  unipool_features.profiler.note_free = note_free;
  unipool_features.profiler.reset_peak = reset_peak;
  unipool_features.profiler.tick = sample;
}
