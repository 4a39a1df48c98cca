#include "lib/core/memory/profile.h"

#include <string.h>

#include "lib/core/base/tuning.h"

static uint64_t *most_at(unipool_profile *profile, uint64_t blocks) {
  return &profile->most_bytes[unipool_min(blocks, UNIPOOL_STAGES - 1)];
}

/* A step that is smaller than an earlier one has room to waste. One that is not will need it. */
static bool step_needs_it(unipool_profile *profile, const unipool_chunk *chunk, size_t size,
                          uint64_t held) {
  uint64_t most = unipool_max(*most_at(profile, profile->blocks + 1), profile->bytes + size);
  uint64_t allowed =
      held / UNIPOOL_WASTED_PART + profile->leniency * (held / UNIPOOL_LENIENCY_PART);
  return chunk->size - size >= unipool_max(held / UNIPOOL_LENIENCY_PART, UNIPOOL_GRANULE) &&
         profile->occupied + chunk->size > most + allowed;
}

static bool is_dwarfed(const unipool_profile *profile, const unipool_chunk *chunk, size_t size) {
  return profile->cutting == UNIPOOL_CUT_WHEN_NEEDED &&
         chunk->size > UNIPOOL_PEEK(profile->largest_replaceable) * UNIPOOL_IRREPLACEABLE_PART /
                           UNIPOOL_CROWDING_PART &&
         size < chunk->size / UNIPOOL_DWARFED_PART >> unipool_min(profile->leniency, 63);
}

static bool is_in_small_pinned_chunk(const unipool_block *idle) {
  return idle->device == UNIPOOL_HOST && idle->chunk->size <= UNIPOOL_GRANULE;
}

/* A new chunk for a medium block would pin a whole granule. A larger block gets its own size. */
static bool is_cheapest_to_share(const unipool_profile *profile, const unipool_block *idle,
                                 size_t size) {
  return is_in_small_pinned_chunk(idle) &&
         (size <= UNIPOOL_LARGEST_MEDIUM || profile->shares_small_pinned_chunks);
}

/* The size that the chunk was made for would have to be pinned a second time. */
static bool strands_pinned_chunk(const unipool_block *idle, size_t size) {
  return idle->device == UNIPOOL_HOST && idle->shelf->kind == UNIPOOL_FOR_ANYONE &&
         size < idle->chunk->size / UNIPOOL_HOST_LOOSEST_PART;
}

static size_t waste(const unipool_chunk *chunk, size_t size) {
  return unipool_excess(chunk->size - size, size / UNIPOOL_SNUG_PART);
}

bool unipool_profile_refuses(unipool_profile *profile, const unipool_block *idle, size_t size,
                             uint64_t held, bool loosely) {
  const unipool_chunk *chunk = idle->chunk;
  if (chunk->tier != UNIPOOL_LARGE || chunk->users || chunk->exported) return false;
  unipool_cutting cutting = chunk->kind == UNIPOOL_FROM_HOST ? UNIPOOL_CUT_NEVER : profile->cutting;
  /* What a graph has used goes to no one else, so it cannot be cut anew. */
  if (cutting == UNIPOOL_CUT_NEVER || idle->shelf->kind == UNIPOOL_FOR_A_GRAPH) return false;
  if (is_cheapest_to_share(profile, idle, size)) return false;
  /* This earns a loop no leniency, since the card would have no more room for that. */
  if (!loosely && UNIPOOL_PEEK(profile->snug_misses) &&
      chunk->size - size > UNIPOOL_GAP_ON_A_FULL_CARD)
    return true;
  bool refuses = is_dwarfed(profile, chunk, size) || (loosely && strands_pinned_chunk(idle, size));
  if (!refuses && !loosely) {
    refuses = cutting == UNIPOOL_CUT_ALWAYS && idle->shelf->kind == UNIPOOL_FOR_ANYONE
                  ? waste(chunk, size) > profile->leniency * (held / UNIPOOL_LENIENCY_PART)
                  : step_needs_it(profile, chunk, size, held);
  }
  if (refuses) profile->refused = size;
  return refuses;
}

/* An empty chunk can be cut anew instead. From one in use, only medium blocks are kept, since large
 * ones would make the pool grow beside its idle memory. */
bool unipool_profile_keeps_out(const unipool_profile *profile, const unipool_chunk *chunk,
                               size_t size, const struct unipool_shelf *home) {
  return chunk->size > UNIPOOL_PEEK(profile->largest_replaceable) && chunk->tier == UNIPOOL_LARGE &&
         chunk->tenant != home && !chunk->exported && profile->cutting == UNIPOOL_CUT_WHEN_NEEDED &&
         (chunk->users ? size <= UNIPOOL_LARGEST_MEDIUM : waste(chunk, size) > 0);
}

static void count_miss(unipool_profile *profile) {
  if (profile->snug_misses) profile->snug_misses--;
}

/* A request that keeps being refused belongs to a steady loop, which gets the room to run in peace.
 */
void unipool_profile_note_cut(unipool_profile *profile, size_t size) {
  count_miss(profile);
  if (profile->refused != size) return;
  uint64_t request = size * UNIPOOL_STAGES + profile->blocks;
  for (int index = 0; index < UNIPOOL_REFUSALS_REMEMBERED; index++) {
    if (profile->refused_before[index] != request) continue;
    profile->leniency++;
    return;
  }
  profile->leniency -= profile->leniency > 0;
  profile->refused_before[profile->refusals++ % UNIPOOL_REFUSALS_REMEMBERED] = request;
}

/* The device has stayed busy, and is likely to do so again. A small pinned chunk is taken on an
 * idle device too, since the driver cuts nothing from less than a granule. That is no reason to
 * split large ones. */
void unipool_profile_note_overruled(unipool_profile *profile, const unipool_block *idle,
                                    size_t size) {
  count_miss(profile);
  if (profile->refused != size) return;
  if (is_in_small_pinned_chunk(idle)) {
    profile->shares_small_pinned_chunks = true;
  } else {
    profile->leniency += UNIPOOL_LENIENCY_PART / 4;
  }
}

static bool is_followed(const unipool_chunk *chunk) {
  return chunk->tier == UNIPOOL_MEDIUM || chunk->tier == UNIPOOL_LARGE;
}

void unipool_profile_note_taken(unipool_profile *profile, const unipool_block *block) {
  if (!is_followed(block->chunk)) return;
  if (!block->chunk->users++) {
    profile->occupied += block->chunk->size;
    block->chunk->tenant = block->home;
  }
  profile->bytes += block->size;
  uint64_t *most = most_at(profile, ++profile->blocks);
  *most = unipool_max(*most, profile->bytes);
  if (profile->refused == block->size) profile->refused = 0;
}

void unipool_profile_note_returned(unipool_profile *profile, const unipool_block *block) {
  if (!is_followed(block->chunk)) return;
  if (!--block->chunk->users) profile->occupied -= block->chunk->size;
  profile->bytes -= block->size;
  profile->blocks--;
}

void unipool_profile_forget(unipool_profile *profile) {
  memset(profile->most_bytes, 0, sizeof profile->most_bytes);
  memset(profile->refused_before, 0, sizeof profile->refused_before);
  profile->leniency = 0;
  if (!profile->blocks) profile->snug_misses = 0;
  profile->shares_small_pinned_chunks = false;
}
