/* unipool: one stream-ordered CUDA memory pool per device, shared by a whole process.
 *
 * Every function is thread-safe. None aborts or throws: each returns a status, and leaves the
 * reason for a failure in unipool_last_error(). The first call that names a device loads the driver
 * and retains that device's primary context. No call changes the thread's current context. */
#ifndef UNIPOOL_UNIPOOL_H_
#define UNIPOOL_UNIPOOL_H_

#include <stddef.h>
#include <stdint.h>

#define UNIPOOL_VERSION "0.1.0"
#define UNIPOOL_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* A cudaStream_t or CUstream. NULL, cudaStreamLegacy and cudaStreamPerThread name the default
 * streams of the block's device, whichever device is current. */
typedef struct CUstream_st *unipool_stream;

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
  UNIPOOL_OUT_OF_HOST_MEMORY = 8
} unipool_status;

/* Allocates `size` bytes, aligned to at least 256, for work that `stream` runs from now on. Another
 * stream may use them once it is ordered after this point. Size 0 gives NULL, as does any failure.
 *
 * Blocks only in the cases listed under "Waiting" in docs/design.md, each of which is bounded.
 * While `stream` is being captured, the block is ordinary memory that is kept from reuse until its
 * graph is destroyed. */
UNIPOOL_API unipool_status unipool_alloc(void **ptr, size_t size, int device,
                                         unipool_stream stream);

/* As unipool_alloc, counted under `owner`. */
UNIPOOL_API unipool_status unipool_alloc_as(void **ptr, size_t size, int device,
                                            unipool_stream stream, unipool_owner owner);

/* Frees `ptr` after the work now queued on `stream`, on the stream that allocated it (which may
 * have been destroyed) and on every recorded stream. NULL is ignored. A failure changes nothing.
 *
 * Does not block, except in the cases listed under "Waiting" in docs/design.md. While
 * `stream` is being captured, the block is kept from reuse until that graph is destroyed. */
UNIPOOL_API unipool_status unipool_free(void *ptr, unipool_stream stream);

/* Declares that `stream` uses the block too, so that its free comes after all work queued there by
 * then. Call it before or after queueing the use. `stream` may be destroyed before the free. Does
 * not block. */
UNIPOOL_API unipool_status unipool_record_stream(void *ptr, unipool_stream stream);

/* Empties the cache, waits for the device for at most the `wait` option, and gives idle memory back
 * to it. With UNIPOOL_ALL_DEVICES, does so for each device in use, and starts none. */
UNIPOOL_API unipool_status unipool_trim(int device);
#define UNIPOOL_ALL_DEVICES (-1)

/* The driver's handle for the shared pool, which the caller must not destroy. UNIPOOL_UNSUPPORTED
 * on a device without pools. */
UNIPOOL_API unipool_status unipool_get_pool(unipool_pool *pool, int device);

/* In bytes, unless marked. Set `struct_size` before the call; later releases only append fields. */
typedef struct unipool_stats {
  size_t struct_size;
  uint64_t device_total;
  uint64_t device_free;
  uint64_t reserved; /* what the pool holds of the card */
  uint64_t reserved_peak;
  uint64_t used; /* the part of `reserved` that the driver has handed to anyone */
  uint64_t used_peak;
  uint64_t allocated; /* asked of unipool and not yet freed */
  uint64_t allocated_peak;
  uint64_t rounding; /* added to `allocated` by size classes */
  uint64_t cached;   /* freed, and ready for reuse on the same stream */
  uint64_t pending;  /* freed, and held for a graph or for work that may be running */
  uint64_t outside;  /* the part of `used` that was taken from the pool without unipool */
  uint64_t spilled;  /* now in host memory */
  uint64_t limit;    /* 0 for none */
  uint64_t release_threshold;
  uint64_t cache_limit;
  uint64_t hits;     /* count of allocations from the cache */
  uint64_t misses;   /* count of the other allocations */
  uint64_t retries;  /* count of requests that needed recovery */
  uint64_t failures; /* count of requests that ran out of memory */
  uint64_t spills;   /* count of requests served from host memory */
} unipool_stats;

/* Does not wait for the GPU. Figures are exact when no other call overlaps. */
UNIPOOL_API unipool_status unipool_get_stats(unipool_stats *stats, int device);

typedef struct unipool_owner_stats {
  size_t struct_size;
  const char *name; /* lives as long as the process */
  uint64_t allocated;
  uint64_t allocated_peak;
  uint64_t limit; /* 0 for none */
} unipool_owner_stats;

/* UNIPOOL_INVALID_ARGUMENT past the last owner, which ends a walk over them. */
UNIPOOL_API unipool_status unipool_get_owner_stats(unipool_owner_stats *stats, int device,
                                                   unipool_owner owner);

/* Sets each peak of the device to its current value. */
UNIPOOL_API unipool_status unipool_reset_peaks(int device);

/* The owner called `name`: a letter, then up to 30 letters, digits, '_', '-' or '.'. It is added if
 * new. A process has room for 16. */
UNIPOOL_API unipool_status unipool_get_owner(unipool_owner *owner, const char *name);

/* Overrides an option's UNIPOOL_* variable: ("limit", "20GiB"). An empty value restores the
 * default. Does not start CUDA. `pool` cannot change once a device is in use. */
UNIPOOL_API unipool_status unipool_set_option(const char *name, const char *value);

/* Copies an option's value as text. Fails if it does not fit, or if its variable is invalid. */
UNIPOOL_API unipool_status unipool_get_option(const char *name, char *value, size_t capacity);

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
#define unipool_record_stream(ptr, stream) \
  unipool_record_stream(ptr, unipool_or_per_thread_(stream))
#endif

#ifdef __cplusplus
}
#endif

#endif /* UNIPOOL_UNIPOOL_H_ */
