/* Chooses the libraries to route, and their names. */
#include "lib/intercept/route.h"

#include <ctype.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "lib/core/support/message.h"
#include "lib/core/support/options.h"
#include "lib/core/support/parse.h"
#include "lib/intercept/entries.h"
#include "lib/intercept/imports.h"

typedef struct rewriting {
  const unipool_caller *caller;
  int replaced;
  bool calls_runtime;
} rewriting;

static void *choose_entry(const char *symbol, const void *current, void *argument) {
  (void)current;
  rewriting *now = argument;
  now->calls_runtime |= !strncmp(symbol, "cudaMalloc", 10) || !strncmp(symbol, "cudaFree", 8);
  return unipool_entry_for_import(symbol, now->caller);
}

/* The calls that unipool and the driver make must stay their own. */
static bool may_route(const unipool_library *library) {
  return !unipool_library_holds(library, unipool_callers) &&
         !unipool_library_holds(library, unipool_driver_export("cuInit"));
}

bool unipool_adapter_route_is_on(void) {
  char text[UNIPOOL_OPTION_CAPACITY];
  uint64_t on = 0;
  return unipool_get_option("route", text, sizeof text) || unipool_parse_flag(text, &on) || on;
}

static unipool_status rewrite(rewriting *done, const char *library, const char *name,
                              unipool_route_kind kind) {
  unipool_library found;
  unipool_caller *caller;
  int cursor = 0;
  if (!unipool_library_find(&found, library, &cursor))
    return unipool_fail(UNIPOOL_INVALID_ARGUMENT, "no library called %s is loaded", library);
  UNIPOOL_TRY(unipool_caller_enrol(&caller, name, kind));
  done->caller = caller;
  do {
    if (may_route(&found)) done->replaced += unipool_library_rewrite(&found, choose_entry, done);
  } while (unipool_library_find(&found, library, &cursor));
  return UNIPOOL_OK;
}

unipool_status unipool_adapter_route(const char *library, const char *name,
                                     unipool_route_kind kind) {
  if (!unipool_adapter_route_is_on())
    return unipool_fail(UNIPOOL_UNSUPPORTED, "UNIPOOL_ROUTE is off");
  rewriting done = {0};
  UNIPOOL_TRY(rewrite(&done, library, name, kind));
  /* The shared runtime makes the driver calls for all who link it, under a name of its own. */
  if (done.calls_runtime) rewrite(&done, UNIPOOL_RUNTIME, UNIPOOL_RUNTIME, UNIPOOL_ROUTE_GENERAL);
  if (done.replaced) return UNIPOOL_OK;
  return unipool_fail(UNIPOOL_UNSUPPORTED,
                      "%s has no import that can be routed: not dlsym, and none of CUDA's "
                      "allocation calls",
                      library);
}

unipool_status unipool_adapter_route_load(const char *library) {
  if (!library || !*library)
    return unipool_fail(UNIPOOL_INVALID_ARGUMENT, "the name of the library to route is empty");
  unipool_library found;
  if (unipool_library_find(&found, library, &(int){0})) return UNIPOOL_OK;
  char file[PATH_MAX];
  if (strchr(library, '/') || strstr(library, ".so")) {
    snprintf(file, sizeof file, "%s", library);
  } else {
    snprintf(file, sizeof file, "%s%s.so", strncmp(library, "lib", 3) ? "lib" : "", library);
  }
  if (dlopen(file, RTLD_LAZY)) return UNIPOOL_OK;
  return unipool_fail(UNIPOOL_INVALID_ARGUMENT,
                      "cannot route %s, which is not loaded and does not load: %s", library,
                      dlerror());
}

/* "/opt/libfoo.so.1" gives "foo", in the letters that an owner's name may have. */
const char *unipool_adapter_route_name(const char *library) {
  static _Thread_local char name[UNIPOOL_CALLER_NAME_CAPACITY];
  const char *file = basename(library);
  if (!strncmp(file, "lib", 3)) file += 3;
  while (*file && !isalpha((unsigned char)*file)) file++;
  int length = 0;
  while (isalnum((unsigned char)file[length]) || file[length] == '_') length++;
  if (!length || !strcmp(library, "self")) return "c";
  snprintf(name, sizeof name, "%.*s", length, file);
  return name;
}

unipool_status unipool_route(const char *library) {
  UNIPOOL_TRY(unipool_adapter_route_load(library));
  if (!unipool_adapter_route_is_on()) return UNIPOOL_OK;
  return unipool_adapter_route(library, unipool_adapter_route_name(library), UNIPOOL_ROUTE_GENERAL);
}
