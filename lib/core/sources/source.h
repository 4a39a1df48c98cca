/* A source is one way to get memory from the driver, and a segment is one allocation from it. */
#ifndef UNIPOOL_CORE_SOURCES_SOURCE_H_
#define UNIPOOL_CORE_SOURCES_SOURCE_H_

#include "lib/core/cuda/device.h"

/* A segment's class. Small blocks have their own segments, as on native allocators. */
typedef enum unipool_segment_kind {
  UNIPOOL_SMALL,
  UNIPOOL_MEDIUM,
  UNIPOOL_GROUP,  /* shared by a few large blocks, each under a granule */
  UNIPOOL_SPLIT,  /* split on the host, where the driver cannot place blocks */
  UNIPOOL_WHOLE,  /* one large block at a time, of exactly its size */
  UNIPOOL_SINGLE, /* a segment that holds one block and is never reused */
  UNIPOOL_SEGMENT_KINDS
} unipool_segment_kind;

/* One allocation from the driver. No block spans two, since the driver refuses such copies. */
typedef struct unipool_segment {
  struct unipool_segment *previous;
  struct unipool_segment *next;
  struct unipool_block *first;
  uintptr_t address;
  size_t size;
  const struct unipool_source *source;
  _Atomic(unipool_segment_kind) kind;
  _Atomic size_t vacant; /* its bytes on any free list but a graph's */
  /* It was in use during a capture, so a graph may go on reading what is freed in it. */
  atomic_bool in_a_capture;
  /* The driver never trims memory that was exported, so we keep it for reuse. */
  atomic_bool exported;
  int region;
  void *handle; /* its source's own */
} unipool_segment;

struct unipool_memory;

/* Both functions need a scope, and get one of the device's own streams. Each keeps the pool's count
 * of the bytes that it has handed out. */
typedef struct unipool_source {
  /* Fills in the address. It may resize the segment, as long as the request fits. */
  CUresult (*allocate)(struct unipool_memory *memory, unipool_segment *segment, CUstream stream);
  /* On failure the caller still has the segment. */
  CUresult (*free)(struct unipool_memory *memory, const unipool_segment *segment, CUstream stream);
  /* If set, it allocates with no scope and no driver call, or returns false. */
  bool (*place)(struct unipool_memory *memory, unipool_segment *segment, CUstream stream);
  bool free_waits; /* for the device */
  bool spills;     /* host memory that serves in place of a device's */
} unipool_source;

extern const unipool_source unipool_pool_source;   /* the cudaMemPool_t */
extern const unipool_source unipool_mapped_source; /* cuMemCreate and cuMemMap */
extern const unipool_source unipool_region_source; /* the same, in the region's own pages */
extern const unipool_source unipool_plain_source;  /* cuMemAlloc or cuMemAllocManaged */
/* It has no functions: the user of such memory allocates and frees it, and we only count it. */
extern const unipool_source unipool_counted_source;

#endif /* UNIPOOL_CORE_SOURCES_SOURCE_H_ */
