/* Routing, for the bundled adapters. It may change in any release. See docs/reference/routing.md.
 */
#ifndef UNIPOOL_INTERCEPT_ROUTE_H_
#define UNIPOOL_INTERCEPT_ROUTE_H_

#include "lib/core/adapter.h"

#ifdef __cplusplus
extern "C" {
#endif

/* What is known of a library's callers. */
typedef enum unipool_route_kind {
  /* Nothing. Code that is not routed may free their memory, so it gets addresses that the driver
   * refuses to free. */
  UNIPOOL_ROUTE_GENERAL,
  /* A framework's allocator, which frees all that it takes. Its release threshold is ignored. */
  UNIPOOL_ROUTE_FRAMEWORK,
  /* The same, and the thresholds that it sets from now on add up to its limit on each device. */
  UNIPOOL_ROUTE_CAPPED_FRAMEWORK,
  /* A framework's allocator in place of cudaMalloc. Programs count on cudaFree to wait for every
   * borrower, so each block counts as lent. */
  UNIPOOL_ROUTE_LENDING_FRAMEWORK
} unipool_route_kind;

/* Routes the loaded libraries called `library`, as unipool_route reads a name, under the owner
 * `name`. Loads nothing: UNIPOOL_INVALID_ARGUMENT if there is
 * none. UNIPOOL_UNSUPPORTED if routing is off, or they have no import to replace. */
UNIPOOL_API unipool_status unipool_adapter_route(const char *library, const char *name,
                                                 unipool_route_kind kind);

/* Loads `library` as unipool_route would, and routes nothing. */
UNIPOOL_API unipool_status unipool_adapter_route_load(const char *library);

/* The owner that unipool_route would count `library` under. Valid until this thread's next call. */
UNIPOOL_API const char *unipool_adapter_route_name(const char *library);

UNIPOOL_API bool unipool_adapter_route_is_on(void);

/* Whether a library routed under `name` has taken a routed call in place of the driver's. None does
 * if it looked the driver up before it was routed. */
UNIPOOL_API bool unipool_adapter_route_taken(const char *name);

/* Retries the listed libraries among those loaded since the last call, and any in `packages`, which
 * are real paths and end with NULL. With `route_runtime`, it routes a shared runtime among them. */
UNIPOOL_API void unipool_adapter_retry_new_libraries(const char *const *packages,
                                                     bool route_runtime);

/* Retries the library that `address` lies in. */
UNIPOOL_API void unipool_adapter_retry_library_at(const void *address);

/* The retried form of one of the driver's functions. Any other function is returned as it is. */
UNIPOOL_API void *unipool_adapter_retried_function(void *function);

/* What the `limit` option comes to on a device of `total` bytes. Starts nothing. */
UNIPOOL_API uint64_t unipool_adapter_limit_on_device(uint64_t total);

/* Has a loaded TensorFlow understand TF_GPU_ALLOCATOR=unipool. It warns where it cannot. */
UNIPOOL_API void unipool_adapter_serve_tensorflow(void);

#ifdef __cplusplus
}
#endif

#endif /* UNIPOOL_INTERCEPT_ROUTE_H_ */
