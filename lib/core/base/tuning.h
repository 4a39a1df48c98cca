/* Every number that was chosen rather than given, with its reason. */
#ifndef UNIPOOL_CORE_BASE_TUNING_H_
#define UNIPOOL_CORE_BASE_TUNING_H_

#include <stdint.h>

#define UNIPOOL_KIB (UINT64_C(1) << 10)
#define UNIPOOL_MIB (UINT64_C(1) << 20)
#define UNIPOOL_MICROSECOND UINT64_C(1000)
#define UNIPOOL_MILLISECOND UINT64_C(1000000)
#define UNIPOOL_SECOND UINT64_C(1000000000)

/* Sizes */

/* The driver reserves, remaps and releases in these steps. */
#define UNIPOOL_GRANULE (32 * UNIPOOL_MIB)
/* Kernels count on the alignment that the frameworks' own allocators give. */
#define UNIPOOL_ALIGNMENT 512
/* The frameworks' own bounds. Programs can count on a small request not taking a larger block. */
#define UNIPOOL_LARGEST_SMALL UNIPOOL_MIB
#define UNIPOOL_LARGEST_MEDIUM (10 * UNIPOOL_MIB)
/* A lane's slabs double in size, so that a stream with one tiny block holds little. */
#define UNIPOOL_FIRST_SLAB (64 * UNIPOOL_KIB)
#define UNIPOOL_LARGEST_SLAB (2 * UNIPOOL_MIB)
/* Under a limit, a chunk for small or medium blocks is at most this part of it. */
#define UNIPOOL_SHARED_CHUNKS_PER_LIMIT 64
/* A chunk that replaces others gets this part extra, so that a cache that grows by one token at a
 * time finds room in it. It is at most a granule, since no other chunk's block can use it. */
#define UNIPOOL_SPARE_PART 128
/* A step as large as any before may lose this part of the pool to gaps before its chunks are cut
 * anew. Less costs more fences, and saves nothing on the recorded jobs. */
#define UNIPOOL_WASTED_PART 10
/* A gap under this part of the pool is let be. A steady loop's allowance grows in these steps. */
#define UNIPOOL_LENIENCY_PART 32
/* After a hand-back on a nearly full card, no empty chunk is split with more than this left over.
 * Such steps are cut anew anyway, and a survivor in a large chunk could end the job. The rule ends
 * this many misses after the last such hand-back, which is several steps' worth. */
#define UNIPOOL_GAP_ON_A_FULL_CARD (2 * UNIPOOL_GRANULE)
#define UNIPOOL_SNUG_MISSES 256
/* A request under this part of an empty chunk that is a third of the card gets its own, or one
 * small result would keep all of that from the neighbours. */
#define UNIPOOL_CROWDING_PART 3
#define UNIPOOL_DWARFED_PART 64
/* A chunk over this part of the card or the limit is kept whole for its stream. So few are this
 * large that cutting them anew for each new user costs little. */
#define UNIPOOL_IRREPLACEABLE_PART 16
/* Small requests that have had to take a chunk back this often are a loop's. With fewer, some of
 * the recorded ragged jobs hold more. */
#define UNIPOOL_REPAYMENTS_OF_A_LOOP 4
/* Where cutting anew needs no fence, a chunk may exceed its block by this part. */
#define UNIPOOL_SNUG_PART 16
/* A lane's bins are merged before it takes a slab, once they hold this part of the small chunks.
 * Sizes that vary at random need about a twelfth to keep hitting. */
#define UNIPOOL_BINNED_PART 8
/* A free looks at the pool as a whole each time its lane's bins have grown by this much. */
#define UNIPOOL_BIN_STEP (8 * UNIPOOL_MIB)

/* Driver 580 crashes a process that imports an allocation of more than about 164 granules. */
#define UNIPOOL_LARGEST_EXPORT (160 * UNIPOOL_GRANULE)

/* Fences */

/* If the device's work ended this soon after we looked, little can have been queued since. It
 * allows for another process's turn on the card. */
#define UNIPOOL_QUIET (5 * UNIPOOL_MILLISECOND)
/* How often a fence lets other threads' new work run out before it gives up, or holds them up. */
#define UNIPOOL_QUIET_ROUNDS 3
/* An idle device answers in about 15 microseconds. */
#define UNIPOOL_GLANCE (200 * UNIPOOL_MICROSECOND)
/* A context has a million texture numbers, and a stuck one must not lose them all to our polling.
 */
#define UNIPOOL_MOST_MARKERS 50000
/* Even with wait=0, a shortage gives the device a moment. */
#define UNIPOOL_SHORTEST_WAIT (50 * UNIPOOL_MILLISECOND)

/* Events that are kept for each device. A step's worth of copies seldom needs more at once. */
#define UNIPOOL_SPARE_EVENTS 64

/* Waiting rather than growing */

/* Less idle memory than this part of the pool, or than a granule, is not worth a fence. */
#define UNIPOOL_WORTHWHILE_PART 64
/* Another lane's memory is waited for about as long as mapping as much anew would take. */
#define UNIPOOL_WAIT_PER_GIB (2 * UNIPOOL_MILLISECOND)
#define UNIPOOL_WAIT_PER_PINNED_GIB (250 * UNIPOOL_MILLISECOND)
#define UNIPOOL_LONGEST_WAIT_FOR_OTHERS (25 * UNIPOOL_MILLISECOND)
/* Lanes that keep taking each other's memory need their own. They get it once such waits have
 * taken this part of the time, after a first allowance. */
#define UNIPOOL_WAITING_PART 50
#define UNIPOOL_FIRST_ALLOWANCE (200 * UNIPOOL_MILLISECOND)
#define UNIPOOL_SAME_STREAM_ALLOWANCE UNIPOOL_SECOND
/* A lane waits for its own pieces only as long as the work that it has queued is likely to take,
 * going by its count of allocations. The GPU stays busy meanwhile. */
#define UNIPOOL_WAIT_PER_ALLOCATION (500 * UNIPOOL_MICROSECOND)
#define UNIPOOL_LONGEST_WAIT_FOR_OWN (250 * UNIPOOL_MILLISECOND)
/* This part of the card in orphans, or with other owners on the stream, is worth a long wait. */
#define UNIPOOL_HOARDED_PART 16
/* A fence stops streams from overlapping. For this long after a block was behind another stream's
 * event, the pool may instead grow to this many percent of the most that has been live, if that
 * leaves half of its room. */
#define UNIPOOL_OVERLAP_REMEMBERED UNIPOOL_SECOND
#define UNIPOOL_ROOM_FOR_OVERLAP 150

/* Giving back */

/* The cache's bound, in percent, when some library can see only the driver's pool. It also holds
 * while the driver could not get as much for itself, so that one hand-back is mostly enough. */
#define UNIPOOL_SMALL_CACHE 3
/* A program has finished with a pool once no more than this part of it is live. */
#define UNIPOOL_FINISHED_PART 8
#define UNIPOOL_LONGEST_WAIT_IN_FREE UNIPOOL_SECOND
/* Left to plain allocations: 4% of the card, or this if more, but no more than a quarter. First use
 * of the math and collective libraries takes half of it. */
#define UNIPOOL_HEADROOM (1536 * UNIPOOL_MIB)
/* An integrated GPU's memory is the system's, so the pool keeps only this part of it. */
#define UNIPOOL_INTEGRATED_PART 16
/* Memory in pieces may take the pool this part past its limit before a request is refused. */
#define UNIPOOL_LIMIT_SLACK_PART 25
/* Other threads may free more, or take what was recovered, between one round and its retry. */
#define UNIPOOL_RECOVERY_ROUNDS 4

/* The host pool */

/* Idle pinned memory past this part of the RAM goes back at once. */
#define UNIPOOL_HOST_MOST_IDLE_PART 2
/* Past this part, it goes back once it has not been needed for a while. Pinning it again takes half
 * a second for each GiB, so a step that reuses it must not lose it. */
#define UNIPOOL_HOST_IDLE_PART 16
#define UNIPOOL_HOST_IDLE_PERIOD (10 * UNIPOOL_SECOND)
/* An empty chunk that cannot go back yet serves requests down to this part of it. */
#define UNIPOOL_HOST_LOOSEST_PART 4

/* The monitor */

#define UNIPOOL_TICK (100 * UNIPOOL_MILLISECOND)
#define UNIPOOL_TRACING_TICK (5 * UNIPOOL_MILLISECOND)
/* While the device stays busy, its tries at a fence thin out to this. */
#define UNIPOOL_LONGEST_RETRY (3 * UNIPOOL_SECOND)

/* Graphs */

/* Reading a node takes about a microsecond. A dropped block is simply held for a graph that has
 * more nodes than this, plus one for each 4 KiB of the block. */
#define UNIPOOL_NODES_ALWAYS_READ 1024
#define UNIPOOL_BYTES_PER_NODE_READ (4 * UNIPOOL_KIB)

#endif /* UNIPOOL_CORE_BASE_TUNING_H_ */
