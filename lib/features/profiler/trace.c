/* Writes the trace that docs/reference/traces.md describes. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "lib/core/policy/features.h"
#include "lib/core/support/clock.h"
#include "lib/core/support/message.h"
#include "lib/core/support/options.h"
#include "lib/core/support/owners.h"
#include "lib/features/profiler/csv.h"
#include "lib/features/profiler/marks.h"

#define HEADER                                                                    \
  "Thread,Time,Action,Pointer,Size,Stream,Device,Owner,Elapsed,Reserved,Outside," \
  "Tag,File,Line,Function,Site,Callers\n"

enum {
  LONGEST_NUMBERS = 512,
  /* No byte of text takes more than four, and no site's number or punctuation more than 32. */
  LONGEST_SITE = 4 * (UNIPOOL_FILE_CAPACITY + UNIPOOL_FUNCTION_CAPACITY) + 32,
  LONGEST_ROW = LONGEST_NUMBERS + 4 * UNIPOOL_TAG_CAPACITY + UNIPOOL_DEEPEST_SITE * LONGEST_SITE
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char wanted[UNIPOOL_OPTION_CAPACITY];
static struct stat asked_for; /* the file called `wanted`, which has other spellings */
static int file = -1;
static off_t written;
static uint64_t opened_at;
static char buffer[(1 << 16) + LONGEST_ROW];
static size_t buffered;
static char last_totals[UNIPOOL_MAX_DEVICES + 1][48];
static bool callers_written[UNIPOOL_MOST_SITES];

static void close_file(void) {
  if (file >= 0) close(file);
  file = -1;
  buffered = 0;
  unipool_features.profiler.tracing = false;
}

/* A write that fails is cut back to its last whole row, and ends the trace. */
static void flush(void) {
  for (size_t done = 0; done < buffered;) {
    ssize_t count = write(file, buffer + done, buffered - done);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) {
      unipool_warn("the trace %s ends here: %s", wanted, strerror(errno));
      while (done && buffer[done - 1] != '\n') done--;
      (void)!ftruncate(file, written + (off_t)done);
      close_file();
      return;
    }
    done += (size_t)count;
  }
  written += (off_t)buffered;
  buffered = 0;
}

static void lock_trace(void) { pthread_mutex_lock(&lock); }
static void unlock_trace(void) { pthread_mutex_unlock(&lock); }

/* The child opens a file of its own if it goes on to start a device. */
static void leave_file_to_parent(void) {
  close_file();
  wanted[0] = '\0';
  unlock_trace();
}

static void watch_forks(void) { pthread_atfork(lock_trace, unlock_trace, leave_file_to_parent); }

__attribute__((destructor)) static void flush_if_on(void) {
  if (!unipool_trace_is_on()) return;
  lock_trace();
  flush();
  unlock_trace();
}

/* The first process to lock `path` writes there. Any other puts its id before the extension. */
static int claim_file(const char *path) {
  const int flags = O_WRONLY | O_CREAT | O_CLOEXEC;
  int claimed = open(path, flags, 0666);
  if (claimed < 0) return -1;
  if (!flock(claimed, LOCK_EX | LOCK_NB) || errno != EWOULDBLOCK) {
    (void)!ftruncate(claimed, 0);
    return claimed;
  }
  close(claimed);
  const char *extension = strrchr(path, '.');
  if (!extension || strchr(extension, '/')) extension = path + strlen(path);
  char own[UNIPOOL_OPTION_CAPACITY + 16];
  snprintf(own, sizeof own, "%.*s.%d%s", (int)(extension - path), path, (int)getpid(), extension);
  return open(own, flags | O_TRUNC, 0666);
}

/* A slip such as `--trace train.py` must not cost the user that file. */
static bool holds_something_else(const char *path) {
  char start[sizeof "Thread," - 1];
  int existing = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
  if (existing < 0) return false;
  ssize_t count = pread(existing, start, sizeof start, 0);
  close(existing);
  return count > 0 && memcmp(start, HEADER, (size_t)count) != 0;
}

static bool is_open_already(const char *path) {
  struct stat named;
  return file >= 0 && !stat(path, &named) && named.st_dev == asked_for.st_dev &&
         named.st_ino == asked_for.st_ino;
}

static unipool_status switch_to(const char *path) {
  if (is_open_already(path)) return UNIPOOL_OK;
  if (holds_something_else(path)) {
    return unipool_fail(UNIPOOL_INVALID_ARGUMENT,
                        "UNIPOOL_TRACE (option trace): %.512s exists and is not a trace", path);
  }
  int next = *path ? claim_file(path) : -1;
  if (*path && next < 0) {
    return unipool_fail(UNIPOOL_INVALID_ARGUMENT,
                        "UNIPOOL_TRACE (option trace): cannot write %.512s: %s", path,
                        strerror(errno));
  }
  flush();
  close_file();
  memcpy(wanted, path, strlen(path) + 1);
  if (next < 0) return UNIPOOL_OK;
  file = next;
  stat(path, &asked_for);
  written = 0;
  memset(last_totals, 0, sizeof last_totals);
  memset(callers_written, 0, sizeof callers_written);
  opened_at = unipool_now();
  unipool_features.profiler.tracing = true;
  buffered = (size_t)snprintf(buffer, sizeof buffer, HEADER);
  flush();
  return UNIPOOL_OK;
}

static unipool_status follow_option(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, watch_forks);
  char path[UNIPOOL_OPTION_CAPACITY];
  UNIPOOL_TRY(unipool_get_option("trace", path, sizeof path));
  lock_trace();
  unipool_status status = strcmp(path, wanted) ? switch_to(path) : UNIPOOL_OK;
  unlock_trace();
  return status;
}

/* Callers would fill most of the file, so only the first row of each site has them. */
static char *put_origin(char *at, const char *tag, uint32_t number) {
  const unipool_site *site = unipool_adapter_site(number);
  at = unipool_cell_text(at, tag);
  if (!site) return stpcpy(at, ",,,,,");
  at = unipool_cell_text(stpcpy(at, ","), site->file);
  at += sprintf(at, ",%d,", site->line);
  at = unipool_cell_text(at, site->function);
  at += sprintf(at, ",%" PRIu32 ",", number);
  if (!callers_written[number]) at = unipool_cell_sites(at, site->caller);
  callers_written[number] = true;
  return at;
}

static void write_row(const char *action, unipool_block_info block, const char *owner,
                      const char *totals, uint32_t mark) {
  unipool_tag_text tag = unipool_tag_read(unipool_mark_tag(mark));
  struct timespec now;
  struct tm clock;
  uintptr_t stream = block.stream == UNIPOOL_NO_STREAM ? 0 : (uintptr_t)block.stream;
  lock_trace();
  if (buffered > sizeof buffer - LONGEST_ROW) flush();
  if (file >= 0) {
    clock_gettime(CLOCK_REALTIME, &now);
    localtime_r(&now.tv_sec, &clock);
    buffered += (size_t)snprintf(
        buffer + buffered, LONGEST_NUMBERS,
        "%ld,%02d:%02d:%02d.%06ld,%s,0x%" PRIxPTR ",%zu,0x%" PRIxPTR ",%d,%s,%" PRIu64 ",%s,",
        syscall(SYS_gettid), clock.tm_hour, clock.tm_min, clock.tm_sec, now.tv_nsec / 1000, action,
        (uintptr_t)block.ptr, block.size, stream, block.device < 0 ? -1 : block.device, owner,
        (unipool_now() - opened_at) / 1000, totals);
    char *end = put_origin(buffer + buffered, tag.text, unipool_mark_site(mark));
    *end++ = '\n';
    buffered = (size_t)(end - buffer);
  }
  unlock_trace();
}

/* Written as an empty allocation and its free, which readers of older formats can skip. */
static void write_totals(int device, uint64_t reserved, uint64_t outside) {
  if (device == UNIPOOL_HOST) device = -1;
  char totals[sizeof *last_totals];
  snprintf(totals, sizeof totals, "%" PRIu64 ",%" PRIu64, reserved, outside);
  lock_trace();
  bool changed = strcmp(totals, last_totals[device + 1]) != 0;
  memcpy(last_totals[device + 1], totals, sizeof totals);
  unlock_trace();
  if (!changed) return;
  unipool_block_info nothing = {.device = device};
  unipool_label unrouted = unipool_unrouted_label();
  write_row("allocate", nothing, unrouted.text, totals, 0);
  write_row("free", nothing, unrouted.text, ",", 0);
}

/* Any row but a free's gets the calling thread's site and tag. */
static void write_event(const char *action, unipool_block_info block, unipool_owner owner) {
  uint32_t mark = strcmp(action, "free") ? unipool_mark_here(owner) : 0;
  write_row(action, block, unipool_owner_name(owner), ",", mark);
}

/* Without the slow path's lock, a segment that the driver counts and we do not yet would look like
 * an unrouted library's. Samplers wait for each other, or a request's row could overtake its
 * sample. */
static void sample(unipool_pool_state *pool) {
  static pthread_mutex_t sampling = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&sampling);
  if (unipool_slow_path_try_lock(pool)) {
    unipool_totals totals = unipool_memory_totals(&pool->memory);
    write_totals(pool->heap.device, totals.reserved, unipool_memory_outside(&pool->memory, totals));
    unipool_slow_path_unlock(pool);
  }
  pthread_mutex_unlock(&sampling);
}

typedef struct region_rows {
  int region;
  size_t count;
  size_t capacity;
  struct region_row {
    unipool_block_info block;
    unipool_owner owner;
    uint32_t mark;
  } * all;
} region_rows;

static void collect_row(const unipool_block *block, void *argument) {
  region_rows *rows = argument;
  if (block->segment->region != rows->region || !unipool_block_is_live(block)) return;
  if (rows->count == rows->capacity) {
    struct region_row *larger = realloc(rows->all, (2 * rows->capacity + 64) * sizeof *larger);
    if (!larger) return;
    rows->all = larger;
    rows->capacity = 2 * rows->capacity + 64;
  }
  rows->all[rows->count++] = (struct region_row){
      unipool_block_describe(block), UNIPOOL_PEEK(block->owner), UNIPOOL_PEEK(block->site)};
}

/* A row takes the tags' lock, which comes before the heap's. */
static void write_region(unipool_pool_state *pool, int region, bool asleep) {
  region_rows rows = {region};
  unipool_heap_visit(&pool->heap, collect_row, &rows);
  for (size_t index = 0; index < rows.count; index++) {
    const struct region_row *row = &rows.all[index];
    write_row(asleep ? "sleep" : "wake", row->block, unipool_owner_name(row->owner), ",",
              row->mark);
  }
  free(rows.all);
  sample(pool);
}

__attribute__((constructor)) static void register_feature(void) {
  unipool_features.profiler.apply_options = follow_option;
  unipool_features.profiler.event = write_event;
  unipool_features.profiler.region_event = write_region;
  unipool_features.profiler.sample = sample;
  unipool_features.profiler.flush = flush_if_on;
}
