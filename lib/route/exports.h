/* Looks up what loaded libraries export, on behalf of code that has called dlsym itself. */
#ifndef UNIPOOL_ROUTE_EXPORTS_H_
#define UNIPOOL_ROUTE_EXPORTS_H_

/* For what stands in for dlsym. RTLD_DEFAULT and RTLD_NEXT depend on who calls that, so it must
 * remain a tail call. */
#ifdef __clang__
#define UNIPOOL_UNINSTRUMENTED \
  __attribute__((no_sanitize("address"), disable_sanitizer_instrumentation))
#else
#define UNIPOOL_UNINSTRUMENTED __attribute__((no_sanitize("address", "thread")))
#endif

/* The caller's own lookup may yet succeed, so this leaves no error for it to find. */
void *unipool_look_up_quietly(void *handle, const char *symbol);

/* The driver's own function, or NULL if it lacks that or is not loaded. */
void *unipool_driver_export(const char *symbol);

#endif /* UNIPOOL_ROUTE_EXPORTS_H_ */
