#include "lib/features/profiler/profile.h"

#include <stdlib.h>
#include <string.h>

#include "lib/core/api/start.h"
#include "lib/core/heap/table.h"
#include "lib/core/policy/features.h"
#include "lib/core/support/clock.h"
#include "lib/core/support/message.h"

/* The blocks of the peak are the entries born up to its moment. So a new peak copies nothing: it
 * only vacates the entries that were kept for the last one. Entry 0 stands for none. */
typedef struct pool_profile {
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
} pool_profile;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pool_profile *profiles[UNIPOOL_MAX_DEVICES + 1];
static bool incomplete;
static uint64_t allocations = 1; /* so that no moment or birth is 0 */
static unipool_passes passes;
static _Atomic uint64_t started_at;
static unipool_purpose_provider *_Atomic purpose_provider;
/* Judged by its latest allocation, which spares each free a walk of the stack. */
static _Thread_local bool runs_backward;

static const unipool_purpose unknown = {.kind = UNIPOOL_OTHER};

static void lock_profiles(void) { pthread_mutex_lock(&lock); }
static void unlock_profiles(void) { pthread_mutex_unlock(&lock); }

/* NULL if the host is out of memory. */
static pool_profile *profile_of(int device) {
  pool_profile **found = &profiles[unipool_next_number(device)];
  if (!*found) *found = calloc(1, sizeof **found);
  if (!*found) incomplete = true;
  return *found;
}

static void vacate(pool_profile *profile, uint32_t index) {
  profile->entries[index] = (unipool_entry){.next = profile->vacant};
  profile->vacant = index;
}

static bool has_vacancy(pool_profile *profile) {
  if (profile->vacant) return true;
  if (profile->count + 1 >= profile->capacity) {
    uint32_t capacity = 2 * profile->capacity + 1024;
    unipool_entry *larger = realloc(profile->entries, capacity * sizeof *larger);
    if (!larger) return false;
    profile->entries = larger;
    profile->capacity = capacity;
  }
  vacate(profile, ++profile->count);
  return true;
}

static void move_peak(pool_profile *profile) {
  profile->peak = profile->live;
  profile->peak_moment = allocations;
  while (profile->freed) {
    uint32_t index = profile->freed;
    profile->freed = profile->entries[index].next;
    vacate(profile, index);
  }
}

static void remove_entry(unipool_block *block) {
  uint32_t index = block->entry;
  if (!index) return;
  block->entry = 0;
  pool_profile *profile = profiles[unipool_next_number(block->device)];
  unipool_entry *entry = &profile->entries[index];
  unipool_fate fate = runs_backward ? UNIPOOL_FREED_BY_BACKWARD : UNIPOOL_FREED;
  entry->purpose.kind = (uint8_t)unipool_kind_of(entry->purpose, entry->birth, fate, passes);
  unipool_timeline_add(&profile->timeline, entry->birth, entry->size, entry->owner,
                       entry->purpose.kind);
  profile->live -= entry->size;
  if (entry->birth > profile->peak_moment) {
    vacate(profile, index);
    return;
  }
  entry->freed = true;
  entry->next = profile->freed;
  profile->freed = index;
}

static void add_entry(unipool_block *block, unipool_purpose purpose) {
  /* The start may have given an entry to a block whose free was under way. */
  remove_entry(block);
  pool_profile *profile = profile_of(block->device);
  if (!profile || !has_vacancy(profile)) {
    incomplete = true;
    return;
  }
  unipool_entry *entry = &profile->entries[block->entry = profile->vacant];
  profile->vacant = entry->next;
  *entry = (unipool_entry){.birth = ++allocations,
                           .size = UNIPOOL_PEEK(block->requested),
                           .purpose = purpose,
                           .mark = UNIPOOL_PEEK(block->site),
                           .owner = UNIPOOL_PEEK(block->owner)};
  profile->live += entry->size;
  if (profile->live > profile->peak) move_peak(profile);
  unipool_timeline_rise(&profile->timeline, allocations, profile->live);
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
  lock_profiles();
  add_entry(block, purpose);
  if (purpose.phase == UNIPOOL_IN_BACKWARD) passes.worked = allocations;
  unlock_profiles();
}

static void note_free(unipool_block *block) {
  lock_profiles();
  remove_entry(block);
  unlock_profiles();
}

static void reset_peak(const unipool_pool_state *pool) {
  lock_profiles();
  pool_profile *profile = profile_of(pool->heap.device);
  if (profile) move_peak(profile);
  unlock_profiles();
}

static void adopt(const unipool_block *block, void *unused) {
  (void)unused;
  lock_profiles();
  if (unipool_block_is_live(block) && !block->entry) add_entry((unipool_block *)block, unknown);
  unlock_profiles();
}

void unipool_adapter_start_profile(unipool_purpose_provider *provider) {
  purpose_provider = provider;
  uint64_t never = 0;
  if (unipool_forked || !atomic_compare_exchange_strong(&started_at, &never, unipool_now())) return;
  pthread_atfork(lock_profiles, unlock_profiles, unlock_profiles);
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
  lock_profiles();
  passes.worked = allocations;
  if (succeeded) passes.ended = allocations;
  unlock_profiles();
}

void unipool_profile_note_failure(void) {
  if (!unipool_profile_is_on()) return;
  lock_profiles();
  passes.worked = allocations;
  unlock_profiles();
}

void unipool_adapter_classify(void *ptr, size_t size, unipool_kind kind, uint32_t module) {
  unipool_block *block = unipool_forked || !ptr ? NULL : unipool_table_claim(ptr);
  if (!block) return;
  lock_profiles();
  if (block->entry) {
    unipool_entry *entry = &profiles[unipool_next_number(block->device)]->entries[block->entry];
    entry->purpose.kind = (uint8_t)kind;
    entry->purpose.module = entry->size > size ? 0 : module;
  }
  unlock_profiles();
  unipool_block_publish(block);
}

static void visit_entries(const pool_profile *profile, bool at_peak,
                          void (*visit)(const unipool_entry *, void *), void *argument) {
  for (uint32_t index = 1; profile && index <= profile->count; index++) {
    unipool_entry entry = profile->entries[index];
    if (!entry.birth || (at_peak ? entry.birth > profile->peak_moment : entry.freed)) continue;
    entry.purpose.kind = (uint8_t)unipool_kind_of(entry.purpose, entry.birth, UNIPOOL_KEPT, passes);
    visit(&entry, argument);
  }
}

bool unipool_profile_visit(int device, bool at_peak, void (*visit)(const unipool_entry *, void *),
                           void *argument) {
  if (!unipool_profile_is_on()) return true;
  lock_profiles();
  visit_entries(profiles[unipool_next_number(device)], at_peak, visit, argument);
  bool complete = !incomplete;
  unlock_profiles();
  return complete;
}

static const unipool_point *present(pool_profile *profile) {
  profile->sample.moment = allocations;
  profile->sample.nanoseconds = unipool_now();
  profile->sample.live = profile->live;
  return &profile->sample;
}

/* The device's own figure is slow to get, and mostly moves with the pool's. */
static void sample(unipool_pool_state *pool) {
  const unipool_memory *memory = &pool->memory;
  uint64_t held = unipool_memory_totals(memory).reserved;
  uint64_t now = unipool_now();
  lock_profiles();
  pool_profile *profile = profile_of(pool->heap.device);
  bool reads_device =
      profile && !memory->on_the_host &&
      (held != profile->sample.held || now > profile->device_read_at + UNIPOOL_TICK);
  unlock_profiles();
  if (!profile) return;
  uint64_t device = reads_device ? unipool_excess(memory->total, unipool_memory_room(memory)) : 0;
  lock_profiles();
  profile->sample.held = held;
  if (reads_device) {
    profile->sample.device = device;
    profile->device_read_at = now;
  }
  unipool_timeline_sample(&profile->timeline, present(profile));
  unlock_profiles();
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
  lock_profiles();
  pool_profile *profile = profile_of(device);
  bool complete = profile && !incomplete;
  if (complete) {
    *copy = profile->timeline;
    unipool_timeline_close(copy, present(profile));
    visit_entries(profile, false, add_to_timeline, copy);
    unipool_timeline_close(copy, present(profile));
  }
  unlock_profiles();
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
