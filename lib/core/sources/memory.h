/* A pool's memory as the driver sees it: its source, its cudaMemPool_t, its mapped pages and
 * their totals. Every
 * function needs a scope in the device's context. */
#ifndef UNIPOOL_CORE_SOURCES_MEMORY_H_
#define UNIPOOL_CORE_SOURCES_MEMORY_H_

#include "lib/core/sources/mapped.h"

/* What one private stream holds: confinement.c. */
typedef struct unipool_confined {
  const struct unipool_free_list *home; /* NULL while the stream is not in use */
  uint32_t epoch;
  uint64_t freed_at;   /* the latest stamp of its memory */
  uint64_t bytes;      /* freed on it, less what has been allocated */
  uint64_t unfinished; /* the part that no synchronization of the program's can have released */
  uint64_t least;      /* the minimum of `bytes` since the stamp `since` */
  uint64_t since;
} unipool_confined;

typedef struct unipool_memory {
  const unipool_device *device;
  _Atomic(const unipool_source *) source; /* of new segments */
  _Atomic(const char *) why;              /* that one was chosen */
  bool managed;
  bool exportable;
  bool confines;    /* the test of confinement passed */
  bool on_the_host; /* then the RAM is what "device" means below */
  uint64_t total;
  CUmemoryPool pool;
  /* Set where libraries may use it although we do not. It is counted and trimmed with our memory,
   * and shrinks as that grows. */
  CUmemoryPool default_pool;
  unipool_pages pages;
  unipool_pages *regions; /* by number, up to `last_region` */
  atomic_int last_region;
  _Atomic uint64_t in_segments; /* bytes */
  _Atomic uint64_t in_segments_peak;
  _Atomic uint64_t spilled;
  _Atomic uint64_t plain; /* that its users took themselves; part of the totals */
  _Atomic uint64_t joint_reserved_peak;
  _Atomic uint64_t joint_used_peak;
  atomic_int confining; /* how many private streams are in use */
  bool reuse_is_off;    /* since some of them hold memory of `pool` */
  unipool_confined confined[UNIPOOL_PRIVATE_STREAMS];
} unipool_memory;

typedef struct unipool_totals {
  uint64_t reserved;
  uint64_t used;
} unipool_totals;

static inline bool unipool_memory_is_mapped(const unipool_memory *memory) {
  return UNIPOOL_PEEK(memory->source)->place;
}

/* The step in which the source takes memory from the device, and returns it. */
static inline uint64_t unipool_memory_step(const unipool_memory *memory) {
  return unipool_memory_is_mapped(memory) ? UNIPOOL_PAGE : UNIPOOL_GRANULE;
}

/* A process on the pool changes to pages at its first send, and may have to change back. */
static inline bool unipool_memory_has_used_pages(const unipool_memory *memory) {
  return memory->pages.slots_per_page;
}

/* Whether freed segments go to something that places others there: the driver's pool, or pages. */
static inline bool unipool_memory_is_pooled(const unipool_memory *memory) {
  return !UNIPOOL_PEEK(memory->source)->free_waits;
}

static inline const unipool_pages *unipool_memory_pages(const unipool_memory *memory, int region) {
  return region ? &memory->regions[region] : &memory->pages;
}

static inline bool unipool_memory_sleeps(const unipool_memory *memory, int region) {
  return region && memory->regions[region].asleep;
}

/* Frees pool memory that has no record, so that only a retry can avoid a leak. */
void unipool_pool_discard(CUdeviceptr address, CUstream stream);

/* `otherwise` where there is no pool, or the driver does not say. */
uint64_t unipool_pool_counter(CUmemoryPool pool, CUmemPool_attribute which, uint64_t otherwise);
unipool_totals unipool_pool_totals(CUmemoryPool pool, uint64_t otherwise);

/* The default pool gets it too, or its users would be slow. */
CUresult unipool_memory_set_threshold(const unipool_memory *memory, cuuint64_t threshold);

/* The driver's figures, or our own where it has none. */
unipool_totals unipool_memory_totals(const unipool_memory *memory);
/* A quicker `reserved`, of our own pool and pages alone. */
uint64_t unipool_memory_reserved(const unipool_memory *memory);
/* What the driver's pools hold and nobody uses, released or not. */
uint64_t unipool_memory_idle_in_pools(const unipool_memory *memory);
/* The part of the totals that is in regions. Needs no scope. */
unipool_totals unipool_memory_in_regions(const unipool_memory *memory);
/* The part of `used` that we know of. */
static inline uint64_t unipool_memory_ours(const unipool_memory *memory) {
  return memory->in_segments + memory->plain + unipool_memory_in_regions(memory).used;
}
/* The part of `used` that was taken from the driver's pool without us. */
static inline uint64_t unipool_memory_outside(const unipool_memory *memory, unipool_totals totals) {
  return unipool_excess(totals.used, unipool_memory_ours(memory));
}

/* The driver keeps the peaks of each pool alone, so call this after growth beside other memory. */
void unipool_memory_note_peaks(unipool_memory *memory);
unipool_totals unipool_memory_peaks(const unipool_memory *memory);
unipool_status unipool_memory_reset_peaks(unipool_memory *memory);

/* What the device has free, outside the pool. It takes some microseconds. */
uint64_t unipool_memory_room(const unipool_memory *memory);

/* How the driver may pass freed memory from one stream to another before a synchronization. Others
 * may share the pool, so it has all its policies except while we need them off. */
typedef enum unipool_reuse {
  UNIPOOL_NO_REUSE,
  UNIPOOL_FINISHED_REUSE, /* none that makes a stream wait */
  UNIPOOL_ANY_REUSE
} unipool_reuse;
CUresult unipool_memory_allow_reuse(const unipool_memory *memory, unipool_reuse reuse);

/* Allocates from the driver's pool, with no record. */
CUresult unipool_memory_take_from_pool(const unipool_memory *memory, CUdeviceptr *address,
                                       size_t size, CUstream stream);

static inline CUresult unipool_memory_allocate(unipool_memory *memory, unipool_segment *segment,
                                               CUstream stream) {
  return segment->source->allocate(memory, segment, stream);
}

static inline CUresult unipool_memory_free(unipool_memory *memory, const unipool_segment *segment,
                                           CUstream stream) {
  return segment->source->free(memory, segment, stream);
}

/* Releases what was freed on `own_stream`. Until then nobody else can have it. */
CUresult unipool_memory_sync_own_stream(const unipool_memory *memory);

/* These two need the slow path's lock. */
unipool_status unipool_memory_trim(unipool_memory *memory, uint64_t keep);
CUresult unipool_memory_open_to_peer(unipool_memory *memory, int peer);

/* The driver trims what another user of the default pool has freed only once that user has
 * synchronized, or once the memory has passed through our stream. Call it right after a wait. */
void unipool_memory_trim_default_pool(const unipool_memory *memory);

/* Has the driver's pool reserve `bytes` more than are in use, and leaves them idle there. */
CUresult unipool_memory_reserve_in_pool(const unipool_memory *memory, uint64_t bytes);

/* The same for the source of new segments. Needs the slow path's lock. */
CUresult unipool_memory_reserve(unipool_memory *memory, uint64_t bytes);

#endif /* UNIPOOL_CORE_SOURCES_MEMORY_H_ */
