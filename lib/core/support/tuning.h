/* The tuned numbers, with their reasons. A _PART of 8 means one eighth. */
#ifndef UNIPOOL_CORE_SUPPORT_TUNING_H_
#define UNIPOOL_CORE_SUPPORT_TUNING_H_

#include <stdint.h>

#define UNIPOOL_KIB (UINT64_C(1) << 10)
#define UNIPOOL_MIB (UINT64_C(1) << 20)
#define UNIPOOL_MICROSECOND UINT64_C(1000)
#define UNIPOOL_MILLISECOND UINT64_C(1000000)
#define UNIPOOL_SECOND UINT64_C(1000000000)

/* Sizes */

/* A granule: the step in which the driver reserves, remaps and trims. */
#define UNIPOOL_GRANULE (32 * UNIPOOL_MIB)
/* Kernels count on the alignment that the frameworks' own allocators give. */
#define UNIPOOL_ALIGNMENT 512
/* The frameworks' own bounds. Programs can count on a small request not taking a larger block. */
#define UNIPOOL_LARGEST_SMALL UNIPOOL_MIB
#define UNIPOOL_LARGEST_MEDIUM (10 * UNIPOOL_MIB)
/* A slab is the part of a small segment that a stream cache takes at once. Slabs double in size, so
 * that a stream with one tiny block holds little. */
#define UNIPOOL_FIRST_SLAB (64 * UNIPOOL_KIB)
#define UNIPOOL_LARGEST_SLAB (2 * UNIPOOL_MIB)
/* Under a limit, a segment for small or medium blocks is at most this part of it. */
#define UNIPOOL_SHARED_SEGMENTS_PER_LIMIT 64
/* A stream cache's bins are merged before it takes a slab, once they hold this part of the small
 * segments. Sizes that vary at random need about a twelfth to keep hitting. */
#define UNIPOOL_BINNED_PART 8
/* A free looks at the cache's bound each time its stream cache's bins have grown by this much. */
#define UNIPOOL_BIN_STEP (8 * UNIPOOL_MIB)

/* Driver 580 crashes a process that imports an allocation of more than about 164 granules. */
#define UNIPOOL_LARGEST_EXPORT (160 * UNIPOOL_GRANULE)

/* The pool gets addresses for twice this many devices. With the driver's own choice, of one,
 * scattered blocks can use them up while the device is nearly empty. Mapped pages keep as many
 * old views: a loop that needs more never settles, and each one lengthens the search. */
#define UNIPOOL_DEVICES_OF_ADDRESSES 8

/* Mapped pages */

/* Mapping takes the same time at any size, but a lone block keeps a whole page. */
#define UNIPOOL_PAGE (16 * UNIPOOL_MIB)
/* A region maps all of its pages at each wake, so they are as large as the pool's own steps. */
#define UNIPOOL_REGION_PAGE UNIPOOL_GRANULE

/* Markers and events */

/* How long a poll waits for a marker, in case the device is idle. */
#define UNIPOOL_POLL (15 * UNIPOOL_MICROSECOND)
/* After finding the device busy, requests do not look again for this long. */
#define UNIPOOL_BETWEEN_POLLS (500 * UNIPOOL_MICROSECOND)
/* Markers are set less often once this many have not passed. */
#define UNIPOOL_MOST_MARKERS 50000
/* Events that are kept for each device. A step's worth of copies seldom needs more at once. */
#define UNIPOOL_SPARE_EVENTS 64

/* Release */

/* So many stream caches can have memory confined at once. A multiple of the driver's 8 hardware
 * queues, so that the program's own streams get the ones that they would have had. */
#define UNIPOOL_PRIVATE_STREAMS 16
/* The default bound on the cache, in percent. It holds all that a step frees if that is so little
 * that a call to the driver for each block would show. */
#define UNIPOOL_CACHE_PERCENT 3
/* A stream cache's own memory is released for it only when that and the request make up this part
 * of the pool. The driver would otherwise remap it at every request. With a half, the worst of the
 * recorded jobs holds 6% more. */
#define UNIPOOL_SLACK_PART 16
/* Memory that has lain idle this long is released, for libraries that cannot ask. */
#define UNIPOOL_IDLE_TIME (300 * UNIPOOL_MILLISECOND)
/* A stream cache that goes on allocating keeps up to this part of the pool idle, for its gaps. */
#define UNIPOOL_UNNEEDED_PART 4
/* An integrated GPU's memory is the system's, so the pool keeps only this part of it. */
#define UNIPOOL_INTEGRATED_PART 16

/* Out of memory */

/* Even with wait=0, an out-of-memory request gives the device a moment. */
#define UNIPOOL_SHORTEST_WAIT (50 * UNIPOOL_MILLISECOND)
/* A wait this long is reported. */
#define UNIPOOL_LONG_WAIT (30 * UNIPOOL_SECOND)
/* Memory in pieces may take the pool this part past its limit before a request is refused. */
#define UNIPOOL_LIMIT_SLACK_PART 25
/* Other threads may free more, or take what was recovered, between one round and its retry. */
#define UNIPOOL_RECOVERY_ROUNDS 4
/* What a process asks its neighbours for at its start. A context and first use of the math and
 * collective libraries take about that. */
#define UNIPOOL_ROOM_TO_START (1536 * UNIPOOL_MIB)

/* The monitor */

#define UNIPOOL_TICK (100 * UNIPOOL_MILLISECOND)
#define UNIPOOL_TRACING_TICK (5 * UNIPOOL_MILLISECOND)

/* Graphs */

/* Reading a node takes about a microsecond. A dropped block is simply held for a graph that has
 * more nodes than this, plus one for each 4 KiB of the block. */
#define UNIPOOL_NODES_ALWAYS_READ 1024
#define UNIPOOL_BYTES_PER_NODE_READ (4 * UNIPOOL_KIB)

#endif /* UNIPOOL_CORE_SUPPORT_TUNING_H_ */
