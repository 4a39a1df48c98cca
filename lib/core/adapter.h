/* What the bundled adapters need beyond the public API. It may change in any release. */
#ifndef UNIPOOL_CORE_ADAPTER_H_
#define UNIPOOL_CORE_ADAPTER_H_

#include <stdbool.h>
#include <unipool/unipool.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { UNIPOOL_MAX_DEVICES = 64 };

/* For an allocation: ready on every stream. For a free: no stream besides the block's own. */
#define UNIPOOL_NO_STREAM ((unipool_stream)UINTPTR_MAX)

/* What an adapter knows of a stream, which the core would otherwise have to ask or assume. */
typedef enum unipool_lifetime {
  UNIPOOL_MORTAL, /* may be destroyed as soon as the call returns */
  UNIPOOL_HELD,   /* lives until the block is freed */
  UNIPOOL_KEPT    /* never dies, and its captures are announced */
} unipool_lifetime;

typedef struct unipool_request {
  size_t size;
  int device;
  unipool_stream stream;
  unipool_lifetime lifetime;
  unipool_owner owner;
} unipool_request;

typedef struct unipool_block_info {
  void *ptr;
  size_t size;
  int device;
  unipool_stream stream;
} unipool_block_info;

/* The `try` forms touch only the cache and never block, so a caller may hold its interpreter's
 * lock. They return NULL or false, with nothing changed, when the full form is needed. */
UNIPOOL_API void *unipool_adapter_try_alloc(const unipool_request *request);
UNIPOOL_API unipool_status unipool_adapter_alloc(void **ptr, const unipool_request *request);
UNIPOOL_API bool unipool_adapter_try_free(void *ptr, unipool_stream stream);
UNIPOOL_API unipool_status unipool_adapter_free(void *ptr, unipool_stream stream,
                                                unipool_block_info *freed);

/* `device` says whose default stream is meant: UNIPOOL_ALL_DEVICES if that is unknown. */
UNIPOOL_API unipool_status unipool_adapter_record(void *ptr, unipool_stream stream, int device,
                                                  unipool_lifetime lifetime);

UNIPOOL_API bool unipool_adapter_find(void *ptr, unipool_block_info *info);

/* `visit` runs under the table's lock, and must not call unipool. */
UNIPOOL_API void unipool_adapter_visit(unipool_owner owner,
                                       void (*visit)(const unipool_block_info *, void *),
                                       void *argument);

/* Brackets a capture on a UNIPOOL_KEPT stream: +1 before it begins, and -1 after it ends but before
 * its graph is destroyed. */
UNIPOOL_API void unipool_adapter_announce_capture(int device, int change);

/* Bytes that the pool holds and nobody uses, cache included. Cheaper than unipool_get_stats. */
UNIPOOL_API uint64_t unipool_adapter_idle_bytes(int device);

UNIPOOL_API unipool_status unipool_adapter_limit_owner(int device, unipool_owner owner,
                                                       uint64_t bytes);

/* `reclaim` is called during recovery, with no lock held, to free memory held outside the pool. */
UNIPOOL_API void unipool_adapter_on_shortage(void (*reclaim)(void));

/* Starts the device, and restores the release threshold that another library has overwritten. */
UNIPOOL_API unipool_status unipool_adapter_restore_policy(int device);

/* Names a library that takes from the pool directly, for messages and traces. */
UNIPOOL_API void unipool_adapter_name_outsider(const char *name);

/* Reads the variables and opens the trace. Does not start CUDA. */
UNIPOOL_API unipool_status unipool_adapter_load_options(void);

/* NULL past the last option. */
UNIPOOL_API const char *unipool_adapter_option_name(int index);

/* Whether there is a driver library to load. Does not start CUDA. */
UNIPOOL_API bool unipool_adapter_driver_present(void);

/* Whether anyone has given this thread a context. Does not load or start CUDA. */
UNIPOOL_API bool unipool_adapter_context_exists(void);

/* These start the driver, and create no context. */
UNIPOOL_API unipool_status unipool_adapter_describe_driver(int *version, int *devices);
UNIPOOL_API unipool_status unipool_adapter_describe_device(int device, char *name, int capacity,
                                                           uint64_t *total, int *has_pools);
UNIPOOL_API unipool_status unipool_adapter_current_device(int *device);
UNIPOOL_API unipool_status unipool_adapter_pool_of(unipool_pool *pool, void *ptr);

#ifdef __cplusplus
}
#endif

#endif /* UNIPOOL_CORE_ADAPTER_H_ */
