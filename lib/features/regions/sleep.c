/* Puts regions to sleep and wakes them, on all of their devices or on none. While its contents are
 * being copied, a region's memory counts as plain memory, so that the limit holds. */
#include "lib/core/api/request.h"
#include "lib/core/cuda/wait.h"
#include "lib/core/policy/recovery.h"
#include "lib/core/policy/release.h"
#include "lib/core/support/clock.h"
#include "lib/core/support/message.h"
#include "lib/features/regions/copies.h"

/* One sleep or wake of one region. */
typedef struct change {
  unipool_region *region;
  bool keep;
  uint64_t bytes; /* that have left the devices, or returned */
  uint64_t sent;
  uint64_t counted[UNIPOOL_MAX_DEVICES];
  unipool_effort effort;
  unipool_pool_state *short_of_room;
  uint64_t wanted; /* of that pool */
} change;

typedef unipool_status step(change *now, unipool_pool_state *pool, unipool_pages *pages);

static unipool_pages *pages_of(const change *now, int ordinal) {
  unipool_pool_state *pool = unipool_pool_started(ordinal);
  int number = now->region->number;
  return pool && number <= pool->memory.last_region ? &pool->memory.regions[number] : NULL;
}

/* Takes the step wherever the region has pages, until it fails. */
static unipool_status on_each_device(change *now, step *take) {
  for (int ordinal = 0; ordinal < UNIPOOL_MAX_DEVICES; ordinal++) {
    unipool_pages *pages = pages_of(now, ordinal);
    if (!pages || !pages->bytes) continue;
    unipool_pool_state *pool = unipool_pool_started(ordinal);
    unipool_scope scope;
    UNIPOOL_TRY(unipool_pool_enter(pool, &scope));
    unipool_status status = take(now, pool, pages);
    unipool_scope_leave(&scope);
    UNIPOOL_TRY(status);
  }
  return UNIPOOL_OK;
}

/* Cannot fail. It also ends the count as plain memory. */
static void set_asleep(change *now, bool asleep) {
  if (asleep) now->region->asleep = true;
  for (int ordinal = 0; ordinal < UNIPOOL_MAX_DEVICES; ordinal++) {
    unipool_pages *pages = pages_of(now, ordinal);
    if (!pages) continue;
    unipool_pool_state *pool = unipool_pool_started(ordinal);
    unipool_slow_path_lock(pool);
    pages->asleep = asleep;
    pool->memory.plain -= now->counted[ordinal];
    now->counted[ordinal] = 0;
    unipool_slow_path_unlock(pool);
  }
  now->region->asleep = asleep;
}

/* Waits, and releases what the program has freed, so that it is neither copied nor mapped again. */
static unipool_status settle(change *now, unipool_pool_state *pool, unipool_pages *pages) {
  (void)pages;
  uint64_t deadline = unipool_deadline(UINT64_MAX);
  unipool_collect_and_merge(pool);
  unipool_wait_result waited = {0};
  for (uint64_t devices = 0; !waited.result && devices != unipool_pool_devices(pool);) {
    devices = unipool_pool_devices(pool);
    waited = unipool_wait(devices, deadline);
  }
  if (waited.result == CUDA_ERROR_NOT_READY) {
    return unipool_fail(UNIPOOL_DRIVER_ERROR,
                        "device %d was still busy when the wait for it ended (UNIPOOL_WAIT), so "
                        "region \"%.255s\" is as it was",
                        pool->device->ordinal, now->region->name);
  }
  UNIPOOL_TRY(unipool_driver_status(waited.result, "waiting for the device"));
  unipool_collect(pool, true);
  unipool_release(pool, waited.passed, UNIPOOL_GRAPH_INPUTS);
  return UNIPOOL_OK;
}

static unipool_status under_lock(unipool_pool_state *pool, CUresult (*call)(unipool_pages *),
                                 unipool_pages *pages, const char *doing) {
  unipool_slow_path_lock(pool);
  CUresult result = call(pages);
  unipool_slow_path_unlock(pool);
  return unipool_driver_status(result, doing);
}

static CUresult trim_pages(unipool_pages *pages) { return unipool_pages_trim(pages, 0); }

static unipool_status vacate(change *now, unipool_pool_state *pool, unipool_pages *pages) {
  (void)now;
  return under_lock(pool, unipool_pages_vacate, pages, "unmapping a region");
}

static unipool_status report(change *now, unipool_pool_state *pool, unipool_pages *pages) {
  now->bytes += pages->bytes;
  unipool_memory_note_peaks(&pool->memory);
  if (unipool_trace_is_on())
    unipool_features.profiler.region_event(pool, now->region->number, pages->asleep);
  return UNIPOOL_OK;
}

/* Sleep */

static void count_sent(const unipool_block *block, void *argument) {
  change *now = argument;
  if (block->segment->region == now->region->number && unipool_block_is_live(block) && block->sent)
    now->sent += UNIPOOL_PEEK(block->requested);
}

/* A receiver would keep the pages on the device, and go on reading those after the wake. */
static unipool_status save(change *now, unipool_pool_state *pool, unipool_pages *pages) {
  unipool_heap_visit(&pool->heap, count_sent, now);
  if (now->sent) {
    return unipool_fail(UNIPOOL_UNSUPPORTED,
                        "%s of live blocks have been sent to another process: free them first, or "
                        "send clones from outside the region",
                        UNIPOOL_BYTES(now->sent));
  }
  UNIPOOL_TRY(under_lock(pool, trim_pages, pages, "trimming a region"));
  pool->memory.plain += now->counted[pool->device->ordinal] = pages->bytes;
  return now->keep && pages->bytes ? unipool_copies_save(now->region, pages) : UNIPOOL_OK;
}

static unipool_status fall_asleep(change *now) {
  set_asleep(now, true);
  unipool_status status = on_each_device(now, save);
  if (status) {
    unipool_copies_free(now->region);
    set_asleep(now, false);
    unipool_message_append(" (region \"%.255s\" stays awake)", now->region->name);
    return status;
  }
  status = on_each_device(now, vacate);
  set_asleep(now, true);
  on_each_device(now, report);
  return status;
}

/* The flag is set before the memory has left, and another thread's sleep may yet fail. */
static bool has_fallen_asleep(unipool_region *region) {
  pthread_mutex_lock(&region->lock);
  bool asleep = region->asleep;
  pthread_mutex_unlock(&region->lock);
  return asleep;
}

static unipool_status sleep_one(change *now) {
  if (has_fallen_asleep(now->region)) return UNIPOOL_OK;
  UNIPOOL_TRY(on_each_device(now, settle));
  pthread_mutex_lock(&now->region->lock);
  unipool_status status = now->region->asleep ? UNIPOOL_OK : fall_asleep(now);
  pthread_mutex_unlock(&now->region->lock);
  return status;
}

/* Wake */

/* Asking first spares the driver from filling the device before it refuses. */
static unipool_status restore(change *now, unipool_pool_state *pool, unipool_pages *pages) {
  UNIPOOL_TRY(under_lock(pool, trim_pages, pages, "trimming a region"));
  uint64_t bytes = pages->bytes;
  if (!bytes) return UNIPOOL_OK;
  now->short_of_room = pool;
  now->wanted = bytes;
  if ((now->effort != UNIPOOL_LAST_TRY && bytes > unipool_memory_room(&pool->memory)) ||
      !unipool_growth_count_pages(pool, pages, now->effort))
    return UNIPOOL_OUT_OF_MEMORY;
  now->counted[pool->device->ordinal] = bytes;
  return under_lock(pool, unipool_pages_restore, pages, "mapping a region");
}

static unipool_status load(change *now, unipool_pool_state *pool, unipool_pages *pages) {
  now->short_of_room = pool;
  now->wanted = pages->bytes;
  return now->region->copy_count ? unipool_copies_load(pages) : UNIPOOL_OK;
}

static unipool_status wake_up(change *now) {
  unipool_status status = on_each_device(now, restore);
  if (!status) status = on_each_device(now, load);
  if (status) on_each_device(now, vacate);
  set_asleep(now, status);
  if (status) return status;
  unipool_copies_free(now->region);
  on_each_device(now, report);
  return UNIPOOL_OK;
}

static unipool_status try_to_wake(unipool_pool_state *pool, unipool_effort effort, void *argument) {
  (void)pool;
  change *now = argument;
  now->effort = effort;
  pthread_mutex_lock(&now->region->lock);
  unipool_status status = now->region->asleep ? wake_up(now) : UNIPOOL_OK;
  pthread_mutex_unlock(&now->region->lock);
  return status;
}

static unipool_status wake_one(change *now) {
  if (!now->region->asleep) return UNIPOOL_OK;
  UNIPOOL_TRY(on_each_device(now, settle));
  unipool_status status = try_to_wake(NULL, UNIPOOL_IF_ROOM, now);
  for (uint64_t recovered = 0; status == UNIPOOL_OUT_OF_MEMORY && now->short_of_room;) {
    unipool_pool_state *pool = now->short_of_room;
    int ordinal = pool->device->ordinal;
    bool gives_up = recovered & unipool_device_bit(ordinal);
    recovered |= unipool_device_bit(ordinal);
    unipool_scope scope;
    UNIPOOL_TRY(unipool_pool_enter(pool, &scope));
    if (gives_up) {
      unipool_request_fail(pool, &(unipool_request){now->wanted, ordinal, UNIPOOL_NO_STREAM});
      unipool_message_append(" (region \"%.255s\" stays asleep)", now->region->name);
      now->short_of_room = NULL;
    } else {
      status = unipool_recover(pool, now->wanted, try_to_wake, now);
    }
    unipool_scope_leave(&scope);
  }
  return status;
}

static unipool_status change_each(const char *name, unipool_status (*apply)(change *), bool keep,
                                  uint64_t *bytes) {
  int first;
  int last;
  if (unipool_forked) return unipool_driver_start();
  UNIPOOL_TRY(unipool_regions_named(name, &first, &last));
  for (int number = first; number <= last; number++) {
    change now = {unipool_region_numbered(number), keep};
    unipool_status status = apply(&now);
    if (bytes) *bytes += now.bytes;
    UNIPOOL_TRY(status);
  }
  return UNIPOOL_OK;
}

/* The core knows of a capture from its first allocation. */
static bool is_capturing(void) {
  for (int ordinal = 0; ordinal < UNIPOOL_MAX_DEVICES && !unipool_forked; ordinal++) {
    unipool_pool_state *pool = unipool_pool_started(ordinal);
    if (!pool) continue;
    unipool_captures_open_on(&pool->order.captures, UNIPOOL_NO_STREAM, 0); /* closes ended ones */
    if (pool->order.captures.open) return true;
  }
  return false;
}

unipool_status unipool_sleep(const char *name, int keep, uint64_t *bytes) {
  if (bytes) *bytes = 0;
  if (is_capturing())
    return unipool_fail(UNIPOOL_UNSUPPORTED,
                        "a region cannot sleep while a graph is being captured");
  return change_each(name, sleep_one, keep, bytes);
}

unipool_status unipool_wake(const char *name, uint64_t *bytes) {
  if (bytes) *bytes = 0;
  return change_each(name, wake_one, false, bytes);
}
