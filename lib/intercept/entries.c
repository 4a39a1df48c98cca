/* A library reaches the driver by a direct import, by dlsym, or by cuGetProcAddress, which it gets
 * in one of those ways. Each caller has its own set of functions, which is how a call knows it. */
#include "lib/intercept/entries.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <string.h>

#include "lib/intercept/calls.h"
#include "lib/intercept/imports.h"

enum { PER_THREAD_FLAG = 2, FIRST_PER_THREAD_VERSION = 7000, NEWEST_KNOWN_VERSION = 13000 };

/* X(field of unipool_original, name, the export's suffix, the version that brought that form). */
#define CALLS(X)                                           \
  X(alloc, "cuMemAlloc", "_v2", 3020)                      \
  X(alloc_async, "cuMemAllocAsync", "", 0)                 \
  X(alloc_from_pool, "cuMemAllocFromPoolAsync", "", 0)     \
  X(pool_set, "cuMemPoolSetAttribute", "", 0)              \
  X(free, "cuMemFree", "_v2", 3020)                        \
  X(free_async, "cuMemFreeAsync", "", 0)                   \
  X(alloc_pitched, "cuMemAllocPitch", "_v2", 3020)         \
  X(create_array, "cuArrayCreate", "_v2", 3020)            \
  X(create_3d_array, "cuArray3DCreate", "_v2", 3020)       \
  X(create_mipmap, "cuMipmappedArrayCreate", "", 0)        \
  X(create_pages, "cuMemCreate", "", 0)                    \
  X(destroy_context, "cuCtxDestroy", "_v2", 4000)          \
  X(reset_device, "cuDevicePrimaryCtxReset", "_v2", 11000) \
  X(pool_get, "cuMemPoolGetAttribute", "", 0)              \
  X(pool_set_access, "cuMemPoolSetAccess", "", 0)          \
  X(pool_trim, "cuMemPoolTrimTo", "", 0)                   \
  X(look_up_v2, "cuGetProcAddress", "_v2", 12000)          \
  X(look_up, "cuGetProcAddress", "", 0)

#define ID(field, name, suffix, since) CALL_##field,
enum { CALLS(ID) CALL_COUNT };

static const struct {
  const char *name;
  const char *symbol;
  int since;
  void *original;
} calls[] = {
#define ROW(field, name, suffix, since) {name, name suffix, since, (void *)&unipool_original.field},
    CALLS(ROW)};

static void *entry_for_dlsym(int caller, void *handle, const char *symbol);
static CUresult redirect(int caller, CUresult result, const char *name, void **function,
                         int version, cuuint64_t flags);

static CUstream per_thread(CUstream stream) { return stream ? stream : CU_STREAM_PER_THREAD; }

static CUresult retried_per_thread(CUdeviceptr *ptr, size_t size, CUstream stream) {
  return unipool_retried_alloc_async(ptr, size, per_thread(stream));
}

static CUresult retried_from_pool_per_thread(CUdeviceptr *ptr, size_t size, CUmemoryPool pool,
                                             CUstream stream) {
  return unipool_retried_alloc_from_pool(ptr, size, pool, per_thread(stream));
}

/* For the functions that replace dlsym. RTLD_DEFAULT and RTLD_NEXT depend on who calls dlsym, so
 * that call must remain a tail call. */
#ifdef __clang__
#define UNINSTRUMENTED __attribute__((no_sanitize("address"), disable_sanitizer_instrumentation))
#else
#define UNINSTRUMENTED __attribute__((no_sanitize("address", "thread")))
#endif

#define DEFINE_LOOKUPS(n)                                                                       \
  UNINSTRUMENTED static void *dlsym_##n(void *handle, const char *symbol) {                     \
    void *entry = entry_for_dlsym(n, handle, symbol);                                           \
    return entry ? entry : dlsym(handle, symbol);                                               \
  }                                                                                             \
  static CUresult look_up_##n(const char *name, void **found, int version, cuuint64_t flags) {  \
    CUresult result = unipool_original.look_up(name, found, version, flags);                    \
    return redirect(n, result, name, found, version, flags);                                    \
  }                                                                                             \
  static CUresult look_up_v2_##n(const char *name, void **found, int version, cuuint64_t flags, \
                                 void *status) {                                                \
    CUresult result = unipool_original.look_up_v2(name, found, version, flags, status);         \
    return redirect(n, result, name, found, version, flags);                                    \
  }

#define DEFINE_ENTRIES(n)                                                                        \
  DEFINE_LOOKUPS(n)                                                                              \
  static CUresult alloc_##n(CUdeviceptr *ptr, size_t size) {                                     \
    return unipool_routed_alloc(&unipool_callers[n], ptr, size);                                 \
  }                                                                                              \
  static CUresult async_##n(CUdeviceptr *ptr, size_t size, CUstream stream) {                    \
    return unipool_routed_alloc_async(&unipool_callers[n], ptr, size, stream);                   \
  }                                                                                              \
  static CUresult async_per_thread_##n(CUdeviceptr *ptr, size_t size, CUstream stream) {         \
    return async_##n(ptr, size, per_thread(stream));                                             \
  }                                                                                              \
  static CUresult from_pool_##n(CUdeviceptr *ptr, size_t size, CUmemoryPool pool, CUstream on) { \
    return unipool_routed_alloc_from_pool(&unipool_callers[n], ptr, size, pool, on);             \
  }                                                                                              \
  static CUresult from_pool_per_thread_##n(CUdeviceptr *ptr, size_t size, CUmemoryPool pool,     \
                                           CUstream stream) {                                    \
    return from_pool_##n(ptr, size, pool, per_thread(stream));                                   \
  }                                                                                              \
  static CUresult free_async_##n(CUdeviceptr ptr, CUstream stream) {                             \
    return unipool_routed_free_async(&unipool_callers[n], ptr, stream);                          \
  }                                                                                              \
  static CUresult free_per_thread_##n(CUdeviceptr ptr, CUstream stream) {                        \
    return free_async_##n(ptr, per_thread(stream));                                              \
  }                                                                                              \
  static CUresult get_##n(CUmemoryPool pool, CUmemPool_attribute which, void *value) {           \
    return unipool_routed_pool_get(&unipool_callers[n], pool, which, value);                     \
  }                                                                                              \
  static CUresult set_##n(CUmemoryPool pool, CUmemPool_attribute which, void *value) {           \
    return unipool_routed_pool_set(&unipool_callers[n], pool, which, value);                     \
  }

#define COMMON_ENTRIES(n)                                                               \
  [CALL_alloc_pitched] = {unipool_retried_alloc_pitched},                               \
  [CALL_create_array] = {unipool_retried_create_array},                                 \
  [CALL_create_3d_array] = {unipool_retried_create_3d_array},                           \
  [CALL_create_mipmap] = {unipool_retried_create_mipmap},                               \
  [CALL_create_pages] = {unipool_retried_create_pages}, [CALL_look_up] = {look_up_##n}, \
  [CALL_look_up_v2] = {look_up_v2_##n}

#define LIST_RETRIED(n)                                                                         \
  {                                                                                             \
    dlsym_##n, {                                                                                \
      [CALL_alloc] = {unipool_retried_alloc},                                                   \
      [CALL_alloc_async] = {unipool_retried_alloc_async, retried_per_thread},                   \
      [CALL_alloc_from_pool] = {unipool_retried_alloc_from_pool, retried_from_pool_per_thread}, \
      COMMON_ENTRIES(n)                                                                         \
    }                                                                                           \
  }

#define LIST_ENTRIES(n)                                                 \
  {dlsym_##n,                                                           \
   {[CALL_alloc] = {alloc_##n},                                         \
    [CALL_alloc_async] = {async_##n, async_per_thread_##n},             \
    [CALL_alloc_from_pool] = {from_pool_##n, from_pool_per_thread_##n}, \
    [CALL_free] = {unipool_routed_free},                                \
    [CALL_free_async] = {free_async_##n, free_per_thread_##n},          \
    [CALL_destroy_context] = {unipool_routed_destroy_context},          \
    [CALL_reset_device] = {unipool_routed_reset_device},                \
    [CALL_pool_get] = {get_##n},                                        \
    [CALL_pool_set] = {set_##n},                                        \
    [CALL_pool_set_access] = {unipool_routed_pool_set_access},          \
    [CALL_pool_trim] = {unipool_routed_pool_trim},                      \
    COMMON_ENTRIES(n)}},

#define CALLERS(X) \
  X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12) X(13) X(14) X(15)

CALLERS(DEFINE_ENTRIES)
DEFINE_LOOKUPS(UNIPOOL_RETRIED)

__extension__ static const struct {
  void *dlsym;
  struct {
    void *usual;
    void *per_thread; /* for code in which the NULL stream is the thread's own */
  } calls[CALL_COUNT];
} entries[] = {CALLERS(LIST_ENTRIES) LIST_RETRIED(UNIPOOL_RETRIED)};

_Static_assert(sizeof entries / sizeof *entries == UNIPOOL_RETRIED + 1, "one set for each caller");

/* False for a driver without pools. Threads that race here store the same values. */
static bool keep_originals(void) {
  if (unipool_original.current_pool) return true;
  void *current_pool = unipool_driver_export("cuDeviceGetMemPool");
  if (!current_pool) return false;
  for (int call = 0; call < CALL_COUNT; call++)
    atomic_store((void *_Atomic *)calls[call].original, unipool_driver_export(calls[call].symbol));
  atomic_store((void *_Atomic *)&unipool_original.current_pool, current_pool);
  return true;
}

static void *give_entry(int caller, int call, bool is_per_thread) {
  if (!keep_originals() || !atomic_load((void *_Atomic *)calls[call].original)) return NULL;
  /* Lookups are lazy, so a library that allocated before it was routed may still ask for a free. */
  if (call < CALL_free) unipool_callers[caller].taken = true;
  void *special = is_per_thread ? entries[caller].calls[call].per_thread : NULL;
  return special ? special : entries[caller].calls[call].usual;
}

static int call_exported_as(const char *symbol, bool *is_per_thread) {
  for (int call = 0; call < CALL_COUNT && !strncmp(symbol, "cu", 2); call++) {
    if (unipool_is_form_of(symbol, calls[call].symbol, is_per_thread)) return call;
  }
  return -1;
}

void *unipool_entry_for_import(const char *symbol, const unipool_caller *of) {
  int caller = (int)(of - unipool_callers);
  if (!strcmp(symbol, "dlsym")) return entries[caller].dlsym;
  bool is_per_thread;
  int call = call_exported_as(symbol, &is_per_thread);
  return call < 0 ? NULL : give_entry(caller, call, is_per_thread);
}

/* Only the driver's function is replaced, and not another library's of the same name. */
static void *entry_for_export(int caller, const char *symbol, void *function) {
  if (!function || function != unipool_driver_export(symbol)) return NULL;
  bool is_per_thread;
  int call = call_exported_as(symbol, &is_per_thread);
  if (call >= 0) return give_entry(caller, call, is_per_thread);
  call = unipool_implicit_call(symbol, &is_per_thread);
  return unipool_implicit_entry(call, is_per_thread, function);
}

static bool has_entry(const char *symbol) {
  bool is_per_thread;
  return call_exported_as(symbol, &is_per_thread) >= 0 ||
         unipool_implicit_call(symbol, &is_per_thread) >= 0;
}

__attribute__((noinline)) static void *entry_for_dlsym(int caller, void *handle,
                                                       const char *symbol) {
  if (handle == RTLD_NEXT || !has_entry(symbol)) return NULL;
  return entry_for_export(caller, symbol, unipool_look_up_quietly(handle, symbol));
}

void *unipool_entry_for_retry(const char *symbol, void *function) {
  return has_entry(symbol) ? entry_for_export(UNIPOOL_RETRIED, symbol, function) : NULL;
}

/* A later CUDA may give the name to a function with other parameters. */
static bool is_known_form(const char *name, const void *function, int version, cuuint64_t flags) {
  void *known = NULL;
  return version <= NEWEST_KNOWN_VERSION ||
         (unipool_original.look_up_v2 &&
          !unipool_original.look_up_v2(name, &known, NEWEST_KNOWN_VERSION, flags, NULL) &&
          known == function);
}

static CUresult redirect(int caller, CUresult result, const char *name, void **function,
                         int version, cuuint64_t flags) {
  if (result || !*function) return result;
  bool is_per_thread;
  int implicit = unipool_implicit_call(name, &is_per_thread);
  if (implicit >= 0 && is_known_form(name, *function, version, flags)) {
    is_per_thread |= (flags & PER_THREAD_FLAG) && version >= FIRST_PER_THREAD_VERSION;
    *function = unipool_implicit_entry(implicit, is_per_thread, *function);
  }
  for (int call = 0; call < CALL_COUNT; call++) {
    if (strcmp(name, calls[call].name) != 0 || version < calls[call].since) continue;
    void *entry = is_known_form(name, *function, version, flags)
                      ? give_entry(caller, call, flags & PER_THREAD_FLAG)
                      : NULL;
    if (entry) *function = entry;
    break;
  }
  return result;
}
