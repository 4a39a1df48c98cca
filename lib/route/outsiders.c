#include "lib/route/outsiders.h"

#include <stdlib.h>
#include <string.h>

#include "lib/core/base/clock.h"
#include "lib/core/policy/background.h"
#include "lib/route/entries.h"
#include "lib/route/imports.h"
#include "lib/route/source.h"

/* How the names of files begin, after "lib". FFmpeg can use a GPU, and mostly does not. */
#define RETRIED                                                                        \
  "cublas cudnn cufft curand cusolver cusparse cutensor nccl avcodec avfilter avutil " \
  "_cffi_backend"
/* These need little. The last are our own, and PyTorch's where conda has put them. */
#define PASSED_OVER                                                                       \
  "cuda.so cudadebugger cufile cupti nvidia- nvperf nvrtc nvJitLink nvjpeg nvshmem nvvm " \
  "mpi.so open-pal unipool torch- c10_cuda torch_cpu torch_cuda torch_nvshmem torch_python"

typedef struct known {
  struct known *next;
  bool retried;
  char name[];
} known;

/* There is no lock, since a thread that holds the loader's would wait for it. Two threads may
 * examine one library, which does no harm. */
static _Atomic(known *) all_known;
static _Atomic uint64_t loads_seen;
static _Atomic(const char *) first_outsider;
static atomic_bool handed_back;
static atomic_bool routes_runtime;
static atomic_bool runtime_may_have_started;

void unipool_adapter_know_libraries(const char *name, bool retried) {
  size_t size = strlen(name) + 1;
  known *added = malloc(sizeof *added + size);
  if (!added) return;
  added->retried = retried;
  memcpy(added->name, name, size);
  added->next = all_known;
  while (!atomic_compare_exchange_weak(&all_known, &added->next, added)) {
  }
}

void unipool_adapter_route_later_runtimes(bool routed) { routes_runtime = routed; }

const char *unipool_adapter_first_outsider(void) { return first_outsider; }

static void *hand_back(void *unused) {
  if (unipool_background_begin()) {
    unipool_adapter_expect_outsiders();
    unipool_background_end();
  }
  handed_back = true;
  return unused;
}

/* Another thread may be inside the driver and waiting for the loader's lock, which this one may
 * hold. So the driver is called from a thread that we can stop waiting for. */
static void keep_cache_small(const char *cause) {
  if (first_outsider) return;
  char *copy = strdup(cause);
  if (!atomic_compare_exchange_strong(&first_outsider, &(const char *){NULL}, copy)) free(copy);
  unipool_outsiders_expect();
  if (!unipool_devices_in_use() || !unipool_background_start("unipool-give", hand_back, NULL))
    return;
  uint64_t start = unipool_now();
  while (!handed_back && unipool_pause(start, start + 2 * UNIPOOL_LONGEST_WAIT_IN_FREE)) {
  }
}

static bool runtime_is_routed(void) {
  const unipool_caller *runtime = unipool_caller_find(UNIPOOL_RUNTIME);
  return runtime && routes_runtime && (runtime->taken || !runtime_may_have_started);
}

static bool begins_with_any(const char *path, const char *words) {
  const char *name = basename(path);
  if (!strncmp(name, "lib", 3)) name += 3;
  for (size_t length; *words; words += length + (words[length] == ' ')) {
    length = strcspn(words, " ");
    if (!strncmp(name, words, length)) return true;
  }
  return false;
}

static bool is_known(const unipool_library *library, const char *real, bool as_retried) {
  const known *each = all_known;
  while (each &&
         (each->retried != as_retried || !unipool_library_is_called(library, real, each->name)))
    each = each->next;
  return each;
}

static void *choose_entry(const char *symbol, void *caller) {
  return unipool_entry_for_import(symbol, caller);
}

static bool rewrite(const unipool_library *library, unipool_caller *caller) {
  if (!unipool_adapter_route_is_on()) return false;
  if (unipool_library_keep(library) && unipool_entries_suit(library))
    unipool_library_rewrite(library, choose_entry, caller);
  return true;
}

/* Retries the library if it is one for that. The runtime's users are judged in its place. */
static bool is_served(const unipool_library *library, const char *real, bool was_in_use) {
  if (begins_with_any(real, PASSED_OVER " " UNIPOOL_RUNTIME) || is_known(library, real, false))
    return true;
  if (begins_with_any(real, RETRIED) || is_known(library, real, true))
    return rewrite(library, &unipool_callers[UNIPOOL_RETRIED]) && !was_in_use;
  if (first_outsider) return true;
  unipool_source source = unipool_library_source(real);
  return source == UNIPOOL_ASKS_RUNTIME ? runtime_is_routed() : source == UNIPOOL_ASKS_NOBODY;
}

static void route_if_runtime(const unipool_library *library) {
  unipool_caller *runtime;
  if (routes_runtime && begins_with_any(library->path, UNIPOOL_RUNTIME) &&
      unipool_adapter_route_is_on() &&
      !unipool_caller_enrol(&runtime, UNIPOOL_RUNTIME, UNIPOOL_ROUTE_GENERAL))
    rewrite(library, runtime);
}

static void examine(const unipool_library *library, bool was_in_use) {
  char real[PATH_MAX];
  const char *path = *library->path ? library->path : UNIPOOL_PROGRAM;
  if (!strchr(path, '/')) return; /* the kernel's library has no file */
  if (!is_served(library, realpath(path, real) ? real : path, was_in_use)) keep_cache_small(path);
}

/* They count as seen only afterwards, so that no other thread can use one too soon. */
static void examine_unseen(bool were_in_use) {
  if (unipool_forked) return;
  uint64_t seen = loads_seen;
  uint64_t loads;
  int count = unipool_library_count(&loads);
  int first = (int)unipool_excess(count, loads - seen);
  unipool_library library;
  /* A runtime may be listed after its users. */
  for (int at = first; at < count && unipool_library_at(&library, at); at++)
    route_if_runtime(&library);
  for (int at = first; at < count && unipool_library_at(&library, at); at++)
    examine(&library, were_in_use);
  unipool_peak_raise(&loads_seen, loads);
}

bool unipool_adapter_examine_first_libraries(void) {
  CUcontext current = NULL;
  bool started = unipool_forked || unipool_driver_was_started(&current);
  runtime_may_have_started = started && unipool_caller_find(UNIPOOL_RUNTIME);
  examine_unseen(current != NULL);
  return started;
}

void unipool_adapter_examine_new_libraries(void) { examine_unseen(false); }

/* A look at the driver's exports can run its constructors, which would bring us here again. */
void unipool_adapter_examine_while_loading(void) {
  if (unipool_holding_loader) return;
  unipool_holding_loader = true;
  examine_unseen(false);
  unipool_holding_loader = false;
}

void *unipool_adapter_examine_function(const char *symbol, void *function) {
  void *entry = unipool_entry_for_retry(symbol, function);
  if (entry && unipool_adapter_route_is_on()) return entry;
  if (entry || (!strncmp(symbol, "cudaMalloc", 10) && !runtime_is_routed()))
    keep_cache_small(symbol);
  return function;
}

void unipool_adapter_confirm_retried(const char *name) {
  if (!unipool_callers[UNIPOOL_RETRIED].taken && !unipool_adapter_route_taken(UNIPOOL_RUNTIME))
    keep_cache_small(name);
}
