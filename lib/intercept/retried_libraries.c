/* Chooses the libraries that are not routed, but whose calls are made again after a trim if they
 * find no memory. The Python package says when to look. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "lib/intercept/entries.h"
#include "lib/intercept/imports.h"

/* How the names of files begin, after "lib". */
#define RETRIED                                                                        \
  "cublas cudnn cufft curand cusolver cusparse cutensor nccl avcodec avfilter avutil " \
  "_cffi_backend"
/* The calls that unipool and the driver make must stay their own, wherever their files lie. */
#define NEVER_RETRIED "unipool cuda.so"
#define CUPYS_RUNTIME "/cupy_backends/"

static bool begins_with_any(const char *path, const char *words) {
  const char *name = basename(path);
  if (!strncmp(name, "lib", 3)) name += 3;
  for (size_t length; *words; words += length + (words[length] == ' ')) {
    length = strcspn(words, " ");
    if (!strncmp(name, words, length)) return true;
  }
  return false;
}

static bool is_retried(const unipool_library *library, const char *const *packages) {
  if (begins_with_any(library->path, NEVER_RETRIED)) return false;
  if (begins_with_any(library->path, RETRIED) || strstr(library->path, CUPYS_RUNTIME)) return true;
  char real[PATH_MAX];
  if (!*packages || !realpath(library->path, real)) return false;
  while (*packages && !unipool_library_is_called(library, real, *packages)) packages++;
  return *packages;
}

static bool is_ours(const void *function) {
  Dl_info found;
  Dl_info own;
  return dladdr(function, &found) && dladdr(unipool_callers, &own) &&
         found.dli_fbase == own.dli_fbase;
}

/* A library that has been routed stays so. */
static void *choose_entry(const char *symbol, const void *current, void *caller) {
  void *entry = unipool_entry_for_import(symbol, caller);
  return entry && !is_ours(current) ? entry : NULL;
}

static void rewrite(const unipool_library *library, unipool_caller *caller) {
  if (unipool_library_keep(library)) unipool_library_rewrite(library, choose_entry, caller);
}

void unipool_adapter_retry_new_libraries(const char *const *packages, bool route_runtime) {
  /* There is no lock, since it does no harm if two threads look at one library. */
  static _Atomic uint64_t loads_seen;
  uint64_t seen = loads_seen;
  uint64_t loads;
  int count = unipool_library_count(&loads);
  int first = loads - seen < (uint64_t)count ? count - (int)(loads - seen) : 0;
  unipool_library library;
  for (int at = first; at < count && unipool_library_at(&library, at); at++) {
    unipool_caller *runtime;
    if (unipool_library_is_called(&library, "", "lib" UNIPOOL_RUNTIME)) {
      if (route_runtime && !unipool_caller_enrol(&runtime, UNIPOOL_RUNTIME, UNIPOOL_ROUTE_GENERAL))
        rewrite(&library, runtime);
    } else if (is_retried(&library, packages)) {
      rewrite(&library, &unipool_callers[UNIPOOL_RETRIED]);
    }
  }
  /* They count as seen only now, so that no other thread can use one too soon. */
  loads_seen = loads;
}

void unipool_adapter_retry_library_at(const void *address) {
  unipool_library library;
  if (unipool_library_holding(&library, address))
    rewrite(&library, &unipool_callers[UNIPOOL_RETRIED]);
}

void *unipool_adapter_retried_function(void *function) {
  Dl_info found;
  bool exported = dladdr(function, &found) && found.dli_saddr == function && found.dli_sname;
  void *entry = exported ? unipool_entry_for_retry(found.dli_sname, function) : NULL;
  return entry ? entry : function;
}
