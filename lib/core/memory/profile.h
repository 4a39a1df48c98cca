/* Decides when a request should not split a much larger, empty chunk. See "Growth" in
 * docs/design.md. The heap's lock guards all of it, and it knows only of blocks over 1 MiB. */
#ifndef UNIPOOL_CORE_MEMORY_PROFILE_H_
#define UNIPOOL_CORE_MEMORY_PROFILE_H_

#include "lib/core/memory/shelf.h"

enum { UNIPOOL_STAGES = 2048, UNIPOOL_REFUSALS_REMEMBERED = 32 };

typedef enum unipool_cutting {
  UNIPOOL_CUT_WHEN_NEEDED,
  UNIPOOL_CUT_ALWAYS, /* a freed block needs no fence, so little waste is worth keeping */
  UNIPOOL_CUT_NEVER   /* a new chunk must be pinned, which takes longer than filling it */
} unipool_cutting;

typedef struct unipool_profile {
  unipool_cutting cutting;
  bool shares_small_pinned_chunks;
  _Atomic uint64_t largest_replaceable; /* a larger chunk may have no room for a second one */
  _Atomic unsigned snug_misses;         /* for this many more, the card is too full for gaps */
  uint64_t blocks;                      /* that are off the shelves */
  uint64_t bytes;
  uint64_t occupied; /* the chunks that they lie in */
  uint64_t leniency; /* in steps of UNIPOOL_LENIENCY_PART */
  size_t refused;    /* the request that is being served elsewhere */
  uint64_t refused_before[UNIPOOL_REFUSALS_REMEMBERED];
  unsigned refusals;
  /* The count of blocks stands for how far a program is into its step. */
  uint64_t most_bytes[UNIPOOL_STAGES];
} unipool_profile;

/* `held` is the size of all chunks. `loosely` says that the device is too busy for a fence. */
bool unipool_profile_refuses(unipool_profile *profile, const unipool_block *idle, size_t size,
                             uint64_t held, bool loosely);

/* Whether a huge chunk is kept whole for the stream that has used it. On that stream's own
 * allocator, no other's block could keep it from having as much again. */
bool unipool_profile_keeps_out(const unipool_profile *profile, const unipool_chunk *chunk,
                               size_t size, const struct unipool_shelf *home);

/* What has come of a request that may have been refused, before its block is taken. */
void unipool_profile_note_cut(unipool_profile *profile, size_t size);
void unipool_profile_note_overruled(unipool_profile *profile, const unipool_block *idle,
                                    size_t size);

void unipool_profile_note_taken(unipool_profile *profile, const unipool_block *block);
void unipool_profile_note_returned(unipool_profile *profile, const unipool_block *block);

/* For when the pool has shrunk, and what comes next may be another job. */
void unipool_profile_forget(unipool_profile *profile);

#endif /* UNIPOOL_CORE_MEMORY_PROFILE_H_ */
