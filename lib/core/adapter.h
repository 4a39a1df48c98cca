/* What the bundled adapters need beyond the public API. It may change in any release. */
#ifndef UNIPOOL_CORE_ADAPTER_H_
#define UNIPOOL_CORE_ADAPTER_H_

#include <stdbool.h>
#include <unipool/unipool.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { UNIPOOL_MAX_DEVICES = 64, UNIPOOL_REGIONS = 256 /* numbered from 1; 0 is none */ };

/* What an adapter knows of a stream, which the core would otherwise have to ask or assume. */
typedef enum unipool_lifetime {
  UNIPOOL_STREAM_MAY_DIE,        /* may be destroyed as soon as the call returns */
  UNIPOOL_STREAM_OUTLIVES_BLOCK, /* lives until the block is freed */
  UNIPOOL_STREAM_PERMANENT       /* never dies, so its handle is never given to another */
} unipool_lifetime;

typedef struct unipool_request {
  size_t size;
  int device;
  unipool_stream stream;
  unipool_lifetime lifetime;
  unipool_owner owner;
  bool asks_for_peers; /* the caller calls unipool_adapter_open_to_peer whenever it needs that */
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

/* As unipool_free. */
UNIPOOL_API unipool_status unipool_adapter_free(void *ptr, unipool_stream stream,
                                                unipool_block_info *freed);

/* A free that names no stream, as when an array dies. The thread's `current` stream serves only to
 * notice a capture whose graph uses the block. If it may have died, it is touched only while it is
 * known to be in a capture. A live block is always freed, even if the driver is unusable. */
UNIPOOL_API bool unipool_adapter_try_drop(void *ptr, unipool_stream current,
                                          unipool_lifetime lifetime);
UNIPOOL_API unipool_status unipool_adapter_drop(void *ptr, unipool_stream current,
                                                unipool_lifetime lifetime,
                                                unipool_block_info *freed);

/* Takes plain memory from the driver. UNIPOOL_OUT_OF_MEMORY has it called again after recovery,
 * with the primary context current and captures relaxed. Neither is set up for the first call. */
typedef unipool_status unipool_take(void **ptr, size_t size, void *argument);

/* Counts what `take` gives under the request's owner, and holds it to the limits. The memory stays
 * the caller's: no other function here accepts it. If `take` itself comes through here, the outer
 * owner gets the bytes. On UNIPOOL_OUT_OF_HOST_MEMORY, the caller frees what it took. */
UNIPOOL_API unipool_status unipool_adapter_take_plain(void **ptr, const unipool_request *request,
                                                      unipool_take *take, void *argument);

/* For a caller that learns only afterwards what its library took. Its `take` gives no address, so
 * that the request is held to the limits and not counted, and then it names each piece here. */
UNIPOOL_API unipool_status unipool_adapter_count_plain(void *ptr, const unipool_request *request);

/* Call it before the driver frees such memory. False if `ptr` is not counted. */
UNIPOOL_API bool unipool_adapter_forget_plain(void *ptr);

/* `device` says whose default stream is meant: UNIPOOL_ALL_DEVICES if that is unknown. */
UNIPOOL_API unipool_status unipool_adapter_record(void *ptr, unipool_stream stream, int device,
                                                  unipool_lifetime lifetime);

UNIPOOL_API bool unipool_adapter_find(void *ptr, unipool_block_info *info);

/* The live block that `address` lies in, and its segment: one allocation of the driver's. Slower
 * than unipool_adapter_find. The caller keeps the block from being freed meanwhile. */
typedef struct unipool_location {
  unipool_block_info block;
  unipool_owner owner;
  void *segment;
  size_t segment_size;
} unipool_location;

UNIPOOL_API bool unipool_adapter_locate(const void *address, unipool_location *found);

/* What another process needs, besides a descriptor, to map a segment or some mapped pages. */
typedef struct unipool_export {
  char gpu[16]; /* its UUID, since each process numbers the devices in its own way */
  char for_driver[64];
  uint64_t segment;                      /* its address in the sender */
  int64_t device;                        /* in the sender */
  uint64_t view, slot, pages, page_size; /* 0 for a segment of the pool */
} unipool_export;

/* Has `pool=auto` choose an exportable pool from now on, rather than the default one. */
UNIPOOL_API void unipool_adapter_expect_exports(void);

/* Has it choose mapped pages from now on, as in any rank of a distributed job. `why` must last. */
UNIPOOL_API void unipool_adapter_note_distributed(const char *why);

/* Exports the block that `address` lies in: its mapped pages, or its segment of the pool. For the
 * latter it gives the pool's descriptor, which stays the core's and is not inherited, and
 * `pool=auto` changes to pages. UNIPOOL_INVALID_POINTER if there is no block, or one of plain
 * memory, which has the driver's own handle. UNIPOOL_UNSUPPORTED if its memory cannot be sent. The
 * caller keeps the block until every receiver has closed it. */
UNIPOOL_API unipool_status unipool_adapter_export(const void *address, unipool_export *exported,
                                                  int *descriptor);

/* Gives the descriptor that one receiver needs for mapped pages, which the caller closes. */
UNIPOOL_API unipool_status unipool_adapter_serve_pages(int *descriptor);

/* The receiver's side, which starts no pool of its own. The descriptor stays the caller's. Every
 * segment is closed as often as it was opened, and keeps its import open until then. Pages go to
 * `device` if that is neither -1 nor the sender's own number for a GPU that we see. */
typedef struct unipool_import unipool_import;

UNIPOOL_API unipool_status unipool_adapter_open_pool(unipool_import **import, int *device,
                                                     const unipool_export *any, int descriptor);
UNIPOOL_API unipool_status unipool_adapter_open_segment(unipool_import *import,
                                                        const unipool_export *exported,
                                                        void **segment);
/* No queued work may be using it. */
UNIPOOL_API unipool_status unipool_adapter_close_segment(unipool_import *import,
                                                         const unipool_export *exported);
UNIPOOL_API void unipool_adapter_close_pool(unipool_import *import);

/* Whether all work on the device has finished. It does not wait, and may fail to notice. */
UNIPOOL_API bool unipool_adapter_is_idle(int device);

/* Waits for all work on the device, and breaks no capture. */
UNIPOOL_API unipool_status unipool_adapter_await_device(int device);

/* Runs a wait of an out-of-memory request or a trim, by calling `step` until that returns true. A
 * step takes at most a tenth of a second where markers work. It returns false if it has given up
 * instead. */
typedef bool unipool_waiter(bool (*step)(void *), void *argument);
UNIPOOL_API void unipool_adapter_set_waiter(unipool_waiter *waiter);

/* A graph is being captured, and any live block may be its input. Each keeps to its own stream once
 * it is freed, until an out-of-memory request or a trim. */
UNIPOOL_API void unipool_adapter_note_capture(int device);

/* The owner is about to destroy this stream. If its work has finished, its blocks need no marker to
 * serve the next stream that gets the handle. */
UNIPOOL_API void unipool_adapter_leave_stream(unipool_stream stream, unipool_owner owner);

/* When a freed block of the host pool may be used again, besides after its recorded streams. */
typedef enum unipool_host_reuse {
  UNIPOOL_REUSE_AFTER_STREAMS, /* every use is recorded */
  UNIPOOL_REUSE_IN_SIZE_CLASS, /* by its owner, for the same power of two; else after a marker */
  UNIPOOL_REUSE_NEVER          /* it serves in place of a device's memory */
} unipool_host_reuse;

/* `device` is the one to start if the process has no context yet. */
UNIPOOL_API unipool_status unipool_adapter_host_alloc(void **ptr, size_t size, unipool_owner owner,
                                                      unipool_host_reuse reuse, int device);
/* For a caller that can do without. A refusal comes with no recovery, and counts as no failure. */
UNIPOOL_API unipool_status unipool_adapter_host_alloc_if_room(void **ptr, size_t size,
                                                              unipool_owner owner,
                                                              unipool_host_reuse reuse, int device);
UNIPOOL_API void *unipool_adapter_host_try_alloc(size_t size, unipool_owner owner,
                                                 unipool_host_reuse reuse);
UNIPOOL_API bool unipool_adapter_host_try_free(void *ptr);

/* A free that names no stream. Returns the block's size, or 0 if `ptr` is no such block. */
UNIPOOL_API size_t unipool_adapter_host_drop(void *ptr);

/* From now on, a forked child gets its own copy of the host pool's live blocks. */
UNIPOOL_API unipool_status unipool_adapter_host_copy_for_children(void);

/* Whether this is a forked child, and `ptr` was a block of any pool at the fork. */
UNIPOOL_API bool unipool_adapter_inherited(const void *ptr);

/* Records a use of the host block that `address` lies in. Of a stream that may die it covers the
 * work queued so far. UNIPOOL_INVALID_POINTER, with no message, if there is no such block. */
UNIPOOL_API unipool_status unipool_adapter_host_record(const void *address, unipool_stream stream,
                                                       int device, unipool_lifetime lifetime);

UNIPOOL_API bool unipool_adapter_host_in_use(void);

/* The host pool's `misses`, with no driver call. */
UNIPOOL_API uint64_t unipool_adapter_host_growths(void);

/* As unipool_trim(UNIPOOL_ALL_DEVICES), but pinned memory stays. */
UNIPOOL_API unipool_status unipool_adapter_trim_devices(void);

/* Becomes true when the first region is named, for callers that cannot afford a call. */
UNIPOOL_API const volatile bool *unipool_adapter_regions_in_use(void);

/* The number of the region that this thread allocates in, or 0. */
UNIPOOL_API int unipool_adapter_current_region(unipool_owner owner);

/* UNIPOOL_ASLEEP if `address` lies in a live block of a region that sleeps. */
UNIPOOL_API unipool_status unipool_adapter_check_awake(const void *address);

/* The number of the region called `name`, which is added if new. */
UNIPOOL_API unipool_status unipool_adapter_get_region(int *region, const char *name);

/* A range in one of the segments that the core has taken from the driver. */
typedef struct unipool_extent {
  void *segment;
  size_t segment_size;
  size_t size;
  bool idle; /* on a free list; otherwise live, or freed and not yet on one */
  bool live;
  bool plain;               /* see unipool_adapter_take_plain */
  unipool_owner owner;      /* of a live block */
  unipool_block_info block; /* its size and stream only for a live one */
} unipool_extent;

/* Visits every segment's extents in order. `visit` runs under a lock, and must not call unipool. */
UNIPOOL_API void unipool_adapter_visit(void (*visit)(const unipool_extent *, void *),
                                       void *argument);

/* Lets kernels on `peer` reach the pool of `device`. */
UNIPOOL_API unipool_status unipool_adapter_open_to_peer(int device, int peer);

/* The statistic `idle`, cheaper than from unipool_get_stats. */
UNIPOOL_API uint64_t unipool_adapter_idle_bytes(int device);

UNIPOOL_API unipool_status unipool_adapter_limit_owner(int device, unipool_owner owner,
                                                       uint64_t bytes);

/* `reclaim` is called during recovery, with no lock held, to free memory held outside the pool. */
UNIPOOL_API void unipool_adapter_on_shortage(void (*reclaim)(void));

/* For a callback: a sentence for the message, should the request fail. Empty for none. */
UNIPOOL_API void unipool_adapter_note_shortage(int device, const char *note);

/* Copies the message of the device's latest failed request, and returns its size, or 0. */
UNIPOOL_API size_t unipool_adapter_last_failure(int device, char *message, size_t capacity);

/* For a callback that must know what it interrupts: the name of the owner whose request this thread
 * is serving. NULL outside a request, and in one for plain memory. */
UNIPOOL_API const char *unipool_adapter_requester(void);

/* The `wait` option from now, but no more than `longest`, in nanoseconds of CLOCK_MONOTONIC. */
UNIPOOL_API uint64_t unipool_adapter_deadline(uint64_t longest);

/* Whether the process waits at an interactive prompt, for `neighbours=auto`. True lapses after a
 * second, since a cell that holds its interpreter's lock keeps the caller from saying otherwise. */
UNIPOOL_API void unipool_adapter_note_prompt(bool waiting);

UNIPOOL_API unipool_status unipool_adapter_start(int device);
UNIPOOL_API bool unipool_adapter_has_started(int device);

/* Starts the device, and restores the release threshold that another library has overwritten. */
UNIPOOL_API unipool_status unipool_adapter_restore_policy(int device);

/* Names a library that takes from the pool directly, for messages and traces. */
UNIPOOL_API void unipool_adapter_name_unrouted(const char *name);

/* Reads the variables and opens the trace. Does not start CUDA. */
UNIPOOL_API unipool_status unipool_adapter_load_options(void);

UNIPOOL_API bool unipool_adapter_option_is_on(const char *name);

/* NULL past the last option. */
UNIPOOL_API const char *unipool_adapter_option_name(int index);
UNIPOOL_API bool unipool_adapter_option_is_switch(int index);

/* Whether there is a driver library to load. Does not start CUDA. */
UNIPOOL_API bool unipool_adapter_driver_present(void);

/* Whether that is why the driver has failed to start. */
UNIPOOL_API bool unipool_adapter_driver_too_old(void);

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
