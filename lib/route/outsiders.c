#include "lib/route/outsiders.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>

#include "lib/core/base/tuning.h"
#include "lib/core/cuda/driver.h"
#include "lib/route/entries.h"
#include "lib/route/exports.h"
#include "lib/route/implicit.h"
#include "lib/route/known.h"
#include "lib/route/small_cache.h"
#include "lib/route/source.h"

/* How the names of files begin, after "lib". FFmpeg can use a GPU, and mostly does not. */
#define RETRIED "cublas cudnn cufft curand cusolver cusparse cutensor nccl avcodec avfilter avutil"
/* These need little. The last are our own, and PyTorch's where conda has put them. */
#define PASSED_OVER                                                                       \
  "cuda.so cudadebugger cufile cupti nvidia- nvperf nvrtc nvJitLink nvjpeg nvshmem nvvm " \
  "mpi.so open-pal unipool torch- c10_cuda torch_cpu torch_cuda torch_nvshmem torch_python"

/* There is no lock, since a thread that holds the loader's would wait for it. Two threads may
 * examine one library, which does no harm. */
static _Atomic uint64_t loads_seen;
static _Thread_local uint64_t loads_seen_while_naming;
static _Atomic(const void *) in_ctypes;
static atomic_bool routing_is_on;
static atomic_bool routes_runtime;
static atomic_bool runtime_may_have_started;

void unipool_adapter_know_libraries(const char *name, bool retried) {
  unipool_known_settle(name, retried ? UNIPOOL_RETRY : UNIPOOL_PASS_OVER);
}

void unipool_adapter_route_later_libraries(bool any, bool runtime) {
  routing_is_on = any;
  routes_runtime = any && runtime;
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

static void *choose_entry(const char *symbol, void *caller) {
  return unipool_entry_for_import(symbol, caller);
}

static bool rewrite(const unipool_library *library, void *(*choose)(const char *, void *),
                    unipool_caller *caller) {
  if (routing_is_on && unipool_library_keep(library))
    unipool_library_rewrite(library, choose, caller);
  return routing_is_on;
}

__attribute__((noinline)) static void *examine_lookup(void *handle, const char *symbol) {
  if (handle == RTLD_NEXT || strncmp(symbol, "cu", 2) != 0) return NULL;
  void *function = unipool_look_up_quietly(handle, symbol);
  void *entry = function ? unipool_adapter_examine_function(symbol, function) : NULL;
  return entry == function ? NULL : entry;
}

UNIPOOL_UNINSTRUMENTED static void *examining_dlsym(void *handle, const char *symbol) {
  void *entry = examine_lookup(handle, symbol);
  return entry ? entry : dlsym(handle, symbol);
}

/* For ctypes and cffi. Many packages bring them, and few of those for CUDA. */
static void *choose_dlsym(const char *symbol, void *unused) {
  (void)unused;
  return strcmp(symbol, "dlsym") ? NULL : __extension__(void *) examining_dlsym;
}

/* Retries the library if it is one for that. The runtime's users are judged in its place. */
static bool is_served(const unipool_library *library, const char *real, bool was_in_use) {
  unipool_caller *retried = &unipool_callers[UNIPOOL_RETRIED];
  if (begins_with_any(real, PASSED_OVER " " UNIPOOL_RUNTIME) ||
      unipool_known_as(library, real, UNIPOOL_PASS_OVER) ||
      (unipool_loading_named && unipool_known_as(library, real, UNIPOOL_AWAIT)))
    return true;
  if (begins_with_any(real, "_cffi_backend")) return rewrite(library, choose_dlsym, NULL);
  /* It may be part of the program, which is then judged as any other. */
  if (unipool_library_holds(library, in_ctypes)) rewrite(library, choose_dlsym, NULL);
  if (begins_with_any(real, RETRIED) || unipool_known_as(library, real, UNIPOOL_RETRY))
    return rewrite(library, choose_entry, retried) && !was_in_use;
  if (unipool_adapter_first_outsider()) return false; /* which spares reading its file */
  unipool_source source = unipool_library_source(real);
  return source == UNIPOOL_ASKS_RUNTIME ? runtime_is_routed() : source == UNIPOOL_ASKS_NOBODY;
}

static void route_if_runtime(const unipool_library *library) {
  if (!routes_runtime || !unipool_library_is_called(library, "", "lib" UNIPOOL_RUNTIME)) return;
  unipool_caller *runtime;
  if (!unipool_caller_enrol(&runtime, UNIPOOL_RUNTIME, UNIPOOL_ROUTE_GENERAL))
    rewrite(library, choose_entry, runtime);
}

static void examine(const unipool_library *library, bool was_in_use) {
  /* The kernel's library has no file. Another's segments may have gone, so they are not read. */
  if ((uintptr_t)library->segments - getauxval(AT_SYSINFO_EHDR) < 4 * UNIPOOL_KIB) return;
  const char *path = *library->path ? library->path : "/proc/self/exe";
  char *real = realpath(path, NULL);
  if (!is_served(library, real ? real : path, was_in_use)) unipool_adapter_keep_cache_small(path);
  free(real);
}

/* They count as seen only afterwards, so that no other thread can use one too soon. */
static void examine_unseen(bool were_in_use) {
  /* The thread that loads may have a small stack. */
  unipool_library *library = unipool_forked ? NULL : malloc(sizeof *library);
  if (!library) return;
  uint64_t seen = unipool_max(loads_seen, unipool_loading_named ? loads_seen_while_naming : 0);
  uint64_t loads;
  int count = unipool_library_count(&loads);
  int first = (int)unipool_excess((uint64_t)count, loads - seen);
  /* A runtime may be listed after its users. */
  for (int at = first; at < count && unipool_library_at(library, at); at++)
    route_if_runtime(library);
  for (int at = first; at < count && unipool_library_at(library, at); at++)
    examine(library, were_in_use);
  /* An awaited one is examined again, in case it does not get routed. */
  if (unipool_loading_named) {
    loads_seen_while_naming = loads;
  } else {
    unipool_peak_raise(&loads_seen, loads);
  }
  free(library);
}

bool unipool_adapter_examine_first_libraries(const void *part_of_ctypes) {
  in_ctypes = part_of_ctypes;
  CUcontext current = NULL;
  bool started = unipool_forked || unipool_driver_was_started(&current);
  runtime_may_have_started = started && unipool_caller_find(UNIPOOL_RUNTIME);
  examine_unseen(current != NULL);
  return started;
}

void unipool_adapter_examine_new_libraries(void) {
  if (!unipool_library_list_may_be_locked()) examine_unseen(false);
}

/* A look at the driver's exports can run its constructors, which would bring us here again.
 * What a fork handler loads is left to the next look. */
void unipool_adapter_examine_while_loading(void) {
  if (unipool_holding_loader || unipool_forking) return;
  int cancellation; /* a thread that ended here would keep the loader's lock */
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
  unipool_holding_loader = true;
  examine_unseen(false);
  unipool_holding_loader = false;
  pthread_setcancelstate(cancellation, NULL);
}

void *unipool_adapter_examine_function(const char *symbol, void *function) {
  void *entry = unipool_entry_for_retry(symbol, function);
  if (entry && routing_is_on) return entry;
  /* What the driver takes for itself is too little to slow every step for. */
  if (unipool_implicit_call(symbol, &(bool){false}) >= 0) return function;
  if (entry || (!strncmp(symbol, "cudaMalloc", 10) && !runtime_is_routed()))
    unipool_adapter_keep_cache_small(symbol);
  return function;
}

void *unipool_adapter_examine_unnamed_function(void *function) {
  Dl_info found;
  bool exported = dladdr(function, &found) && found.dli_saddr == function && found.dli_sname;
  return exported ? unipool_adapter_examine_function(found.dli_sname, function) : function;
}

void unipool_adapter_confirm_retried(const char *name) {
  if (!unipool_callers[UNIPOOL_RETRIED].taken && !unipool_adapter_route_taken(UNIPOOL_RUNTIME))
    unipool_adapter_keep_cache_small(name);
}
