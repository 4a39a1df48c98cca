/* unipool: one stream-ordered CUDA memory pool per device, shared by a whole process.
 *
 * Every function is thread-safe. None aborts or throws: each returns a status, and leaves the
 * reason for a failure in unipool_last_error(). The first call that names a device loads the driver
 * and retains that device's primary context. No call changes the thread's current context.
 *
 * A freed block goes back to the stream and owner that allocated it. Others get it only after a
 * marker has passed, which shows that all work queued before the free has finished. A marker covers
 * a device's primary context, and any that has owned a stream given here or been current at an
 * allocation. It blocks nothing and breaks no capture.
 *
 * Empty segments past the `cache` option, 3% of the device by default, go back to the driver's pool
 * without a wait. A background thread releases idle memory there, for any library to allocate.
 *
 * When calls block:
 * - An allocation that cannot be served otherwise waits for the GPU, if that could free anything,
 *   and up to a few seconds for other processes' idle memory.
 * - unipool_trim waits for the GPU, for each pool that has memory to release. So do unipool_sleep
 *   and unipool_wake, for each device that the region has memory on.
 * - The first call on a device can wait for busy streams, while the driver creates unipool's own.
 *   On a full device it also waits for other processes' idle memory.
 * - Nothing else waits for the GPU: no free, and no allocation that can grow the pool.
 * The `wait` option bounds the first two, and has no limit by default. It cannot do so on a driver
 * where markers fail their test at start. */
#ifndef UNIPOOL_UNIPOOL_H_
#define UNIPOOL_UNIPOOL_H_

#include <stddef.h>
#include <stdint.h>

#define UNIPOOL_VERSION "0.2.0"
#define UNIPOOL_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* A cudaStream_t or CUstream. NULL, cudaStreamLegacy and cudaStreamPerThread name the default
 * streams of the current context if that is on the block's device, and otherwise those of that
 * device's primary context. Do not pass a stream that another thread is capturing. Before CUDA 12.0
 * a new stream with a destroyed one's handle passes for it, so synchronize before destroying. */
typedef struct CUstream_st *unipool_stream;

/* For an allocation: ready on every stream, and reused only after a marker. For a free: no stream
 * besides those already known. */
#define UNIPOOL_NO_STREAM ((unipool_stream)UINTPTR_MAX)

/* A cudaMemPool_t or CUmemoryPool. */
typedef struct CUmemPoolHandle_st *unipool_pool;

/* Whom bytes are counted under. Owners are numbered from 0, which is named "c". */
typedef int unipool_owner;

typedef enum unipool_status {
  UNIPOOL_OK = 0,
  UNIPOOL_OUT_OF_MEMORY = 1,
  UNIPOOL_INVALID_ARGUMENT = 2, /* also a bad UNIPOOL_* variable */
  UNIPOOL_INVALID_POINTER = 3,  /* not from unipool, or freed already */
  UNIPOOL_INVALID_DEVICE = 4,
  UNIPOOL_UNAVAILABLE = 5, /* no driver, one before 11.2, no GPU, or a forked child */
  UNIPOOL_UNSUPPORTED = 6,
  UNIPOOL_DRIVER_ERROR = 7,
  UNIPOOL_OUT_OF_HOST_MEMORY = 8,
  UNIPOOL_ASLEEP = 9 /* the thread's region is */
} unipool_status;

/* Allocates `size` bytes, aligned to at least 256, for work that `stream` runs from now on. Another
 * stream may use them once it is ordered after this point. Size 0 gives NULL, as does any failure.
 *
 * While `stream` is being captured, the block is ordinary memory that only this capture can reuse
 * until its graph is destroyed. On CUDA 11.2, that lasts until the process ends. */
UNIPOOL_API unipool_status unipool_alloc(void **ptr, size_t size, int device,
                                         unipool_stream stream);

/* As unipool_alloc, counted under `owner`. */
UNIPOOL_API unipool_status unipool_alloc_as(void **ptr, size_t size, int device,
                                            unipool_stream stream, unipool_owner owner);

/* Frees `ptr` after the work now queued on `stream`, on the stream that allocated it (which may
 * have been destroyed) and on every recorded stream. Does not wait for that work. NULL is ignored.
 * A failure changes nothing.
 *
 * While `stream` is being captured, the block is kept for that graph in the same way. A stream's
 * callback may free. In a forked child this does nothing. */
UNIPOOL_API unipool_status unipool_free(void *ptr, unipool_stream stream);

/* Declares that `stream` uses the block too, so that its free comes after all work queued there by
 * then. Call it before or after queueing the use. `stream` may be destroyed before the free, so
 * unless it is the legacy stream or the block's own, the block is reused only after a marker. */
UNIPOOL_API unipool_status unipool_record_stream(void *ptr, unipool_stream stream);

/* Allocates page-locked host memory, aligned to at least 256, which the CPU and every device
 * can reach at once. Size 0 gives NULL, as does any failure. */
UNIPOOL_API unipool_status unipool_host_alloc(void **ptr, size_t size);

/* Frees such memory. It is used again only when the work now queued on `stream`, and on every
 * stream given to unipool_record_stream, has finished. Here a default stream is the current
 * device's. With UNIPOOL_NO_STREAM and no recorded stream, it may be used again at once. */
UNIPOOL_API unipool_status unipool_host_free(void *ptr, unipool_stream stream);

/* In place of a device, names the host pool for trimming, statistics and holders. */
#define UNIPOOL_HOST (-100)

/* Waits for the work now queued and returns idle memory to the device, except what lies between
 * live blocks or has been exported. If `wait` runs out, it returns less and still succeeds.
 * With UNIPOOL_ALL_DEVICES, does so for each device in use and the host pool, and starts none. */
UNIPOOL_API unipool_status unipool_trim(int device);
#define UNIPOOL_ALL_DEVICES (-1)

/* The driver's handle for the shared pool, which the caller must not destroy. On mapped pages
 * or plain memory it is the device's default pool, which is counted, limited and trimmed with them.
 * UNIPOOL_UNSUPPORTED on a device without pools. */
UNIPOOL_API unipool_status unipool_get_pool(unipool_pool *pool, int device);

/* In bytes, unless marked. Set `struct_size` before the call; later releases only append fields. */
typedef struct unipool_stats {
  size_t struct_size;
  uint64_t device_total;
  uint64_t device_free;
  uint64_t reserved; /* what the pool holds of the device, with counted plain memory */
  uint64_t reserved_peak;
  uint64_t used; /* the part of `reserved` that the driver has handed to anyone */
  uint64_t used_peak;
  uint64_t allocated; /* asked of unipool and not yet freed */
  uint64_t allocated_peak;
  uint64_t rounding; /* added to `allocated` by rounding sizes up */
  uint64_t cached;   /* the part of `idle` in unipool's cache, for one stream or for any */
  uint64_t pending;  /* freed, and held for a graph or for work that may be running */
  uint64_t outside;  /* the part of `used` that was taken from the pool without unipool */
  uint64_t spilled;  /* now in host memory */
  uint64_t limit;    /* 0 for none */
  uint64_t release_threshold;
  uint64_t cache_limit; /* the `cache` option */
  uint64_t hits;        /* count of allocations from the cache */
  uint64_t misses;      /* count of the other allocations */
  uint64_t retries;     /* count of requests that needed recovery */
  uint64_t failures;    /* count of requests that ran out of memory */
  uint64_t spills;      /* count of requests served from host memory */
  /* The largest request that the device could serve now, within `limit` and without spilling.
   * Another thread or process may take the memory first. */
  uint64_t available;
  /* The part of `reserved` that no live block or graph holds: cached, in gaps, still busy with
   * queued work, or in the driver's pool. */
  uint64_t idle;
  /* Where new memory comes from: "pool", "mapped", "plain", "managed" or "pinned". Both texts live
   * as long as the process. */
  const char *source;
  const char *source_reason;
  uint64_t asleep; /* the part of `allocated` that is in sleeping regions, and off the device */
} unipool_stats;

/* Figures are exact when no other call overlaps. For UNIPOOL_HOST, the device is the RAM that the
 * process may use, and `device_free` is what the pool has left of that. */
UNIPOOL_API unipool_status unipool_get_stats(unipool_stats *stats, int device);

typedef struct unipool_owner_stats {
  size_t struct_size;
  const char *name; /* lives as long as the process */
  uint64_t allocated;
  uint64_t allocated_peak;
  uint64_t limit;   /* 0 for none */
  uint64_t spilled; /* the part of `allocated` that lies in host memory */
} unipool_owner_stats;

/* UNIPOOL_INVALID_ARGUMENT past the last owner, which ends a walk over them. */
UNIPOOL_API unipool_status unipool_get_owner_stats(unipool_owner_stats *stats, int device,
                                                   unipool_owner owner);

/* Sets each peak of the device to its current value. */
UNIPOOL_API unipool_status unipool_reset_peaks(int device);

/* The owner called `name`: a letter, then up to 30 letters, digits, '_', '-' or '.'. It is added if
 * new. A process has room for 16. */
UNIPOOL_API unipool_status unipool_get_owner(unipool_owner *owner, const char *name);

/* Names what this thread allocates until the matching pop. Tags nest, as in "request/kv cache". The
 * name is UTF-8 and is copied; a whole path is cut at 255 bytes. Does not start CUDA. */
UNIPOOL_API unipool_status unipool_push_tag(const char *name);
UNIPOOL_API unipool_status unipool_pop_tag(void);

/* Puts the device memory that this thread allocates in the region `name`, until the matching pop.
 * It is a tag as well. The innermost region counts, and with NULL that is none. A process has room
 * for 255 names. Does not start CUDA. */
UNIPOOL_API unipool_status unipool_push_region(const char *name);
UNIPOOL_API unipool_status unipool_pop_region(void);

/* Waits for the work now queued, and returns the region's memory to the device. Its blocks keep
 * their addresses and may be freed, but nothing may touch them. With `keep`, their contents go to
 * pinned host memory. A NULL `name` means every region, in turn. `bytes`, unless NULL, gets what
 * has left the device. A region that it fails for stays awake. */
UNIPOOL_API unipool_status unipool_sleep(const char *name, int keep, uint64_t *bytes);

/* Undoes that, with recovery if memory is short. A region that it fails for stays asleep. */
UNIPOOL_API unipool_status unipool_wake(const char *name, uint64_t *bytes);

/* A line of Python that has allocated, as the `sites` option records it. */
typedef struct unipool_site {
  const char *file;
  const char *function;
  int line;
  const struct unipool_site *caller; /* or NULL */
} unipool_site;

/* The live blocks that have one owner, tag and site. Later releases only append fields. */
typedef struct unipool_holder {
  const char *owner;
  const char *tag;          /* empty for none */
  const unipool_site *site; /* NULL if unknown */
  uint64_t size;
  uint64_t count;
  uint64_t asleep; /* 1 if they are in a sleeping region */
} unipool_holder;

/* `holder` and all that it points to last until this returns. It may call unipool. */
typedef void unipool_holder_visitor(const unipool_holder *holder, void *argument);

/* Visits the device's holders, largest first. `depth` lines tell them apart: with 0 only owners and
 * tags do, with 1 the line that allocated, with 2 its caller too. */
UNIPOOL_API unipool_status unipool_visit_holders(int device, int depth,
                                                 unipool_holder_visitor *visit, void *argument);

/* Called before a request for `size` bytes spills or fails, which is then tried again. It runs on
 * the thread that asked, under no lock of unipool's, and must not throw. It may call any function
 * here; its own requests call no callbacks. It may run under JAX's or TensorFlow's allocator lock,
 * so it must not free their arrays. Running out of host memory calls none. */
typedef void unipool_shortage_callback(int device, size_t size, void *argument);

/* Callbacks run in the order of their adding. A pair that is there already stays there once. */
UNIPOOL_API unipool_status unipool_on_shortage(unipool_shortage_callback *callback, void *argument);

/* Does not wait: another thread that has already run out of memory may still make the call. */
UNIPOOL_API unipool_status unipool_remove_on_shortage(unipool_shortage_callback *callback,
                                                      void *argument);

/* Overrides an option's UNIPOOL_* variable: ("limit", "20GiB"). An empty value restores the
 * default. Does not start CUDA. `pool` cannot change once a device is in use. */
UNIPOOL_API unipool_status unipool_set_option(const char *name, const char *value);

/* Copies an option's value as text. Fails if it does not fit, or if its variable is invalid. */
UNIPOOL_API unipool_status unipool_get_option(const char *name, char *value, size_t capacity);

/* Sends a library's own CUDA allocations through unipool, counted under its name. `library` is a
 * path, a file's name such as "libfoo.so" or just "foo", or "self" for the program. It is loaded if
 * need be, and stays loaded. Call this before the library's first CUDA call, or it has no effect.
 * Does not start CUDA, and cannot be undone. While the `route` option is off, it succeeds and
 * routes nothing. Only routed code may free what the library gets from cudaMallocAsync. */
UNIPOOL_API unipool_status unipool_route(const char *library);

/* Why this thread's last failed call failed. Valid until its next failure. */
UNIPOOL_API const char *unipool_last_error(void);

/* The loaded library's UNIPOOL_VERSION. */
UNIPOOL_API const char *unipool_version(void);

/* Code compiled with `--default-stream per-thread` means its own thread's stream by NULL. */
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
static inline unipool_stream unipool_or_per_thread_(unipool_stream stream) {
  return stream ? stream : (unipool_stream)0x2;
}
#define unipool_alloc(ptr, size, device, stream) \
  unipool_alloc(ptr, size, device, unipool_or_per_thread_(stream))
#define unipool_alloc_as(ptr, size, device, stream, owner) \
  unipool_alloc_as(ptr, size, device, unipool_or_per_thread_(stream), owner)
#define unipool_free(ptr, stream) unipool_free(ptr, unipool_or_per_thread_(stream))
#define unipool_host_free(ptr, stream) unipool_host_free(ptr, unipool_or_per_thread_(stream))
#define unipool_record_stream(ptr, stream) \
  unipool_record_stream(ptr, unipool_or_per_thread_(stream))
#endif

#ifdef __cplusplus
}
#endif

#endif /* UNIPOOL_UNIPOOL_H_ */
