#include "lib/core/policy/growth.h"

#include "lib/core/policy/features.h"
#include "lib/core/policy/release.h"
#include "lib/core/sources/confinement.h"
#include "lib/core/support/message.h"

static const unipool_source *source_for(const unipool_pool_state *pool,
                                        const unipool_lookup *lookup) {
  return lookup->source   ? lookup->source
         : lookup->region ? &unipool_region_source
                          : UNIPOOL_PEEK(pool->memory.source);
}

/* Whole blocks of this size fill it. Under a limit it is smaller. */
static size_t shared_segment_size(const unipool_pool_state *pool, const unipool_lookup *lookup) {
  size_t size = lookup->size;
  uint64_t share = pool->settings.limit / UNIPOOL_SHARED_SEGMENTS_PER_LIMIT;
  /* Half of a region's page, so that its small and medium blocks can share one. */
  uint64_t step = lookup->region ? UNIPOOL_PAGE : unipool_memory_step(&pool->memory);
  if (pool->settings.limit && share < step) return unipool_max(share / size, 1) * size;
  return size <= UNIPOOL_LARGEST_SMALL ? step : unipool_round_up(step, size);
}

/* A lone block under a granule could keep two granules reserved. So where the pool would grow, it
 * gets a segment with room for more of its size. */
static bool shares_a_segment(const unipool_pool_state *pool, const unipool_lookup *lookup) {
  size_t size = lookup->size;
  if (unipool_host_rounds(pool)) return size <= UNIPOOL_LARGEST_SMALL;
  if (size <= UNIPOOL_LARGEST_MEDIUM) return true;
  if (size >= UNIPOOL_GRANULE || source_for(pool, lookup) != &unipool_pool_source) return false;
  unipool_totals totals = unipool_memory_totals(&pool->memory);
  return totals.reserved - totals.used < 2 * UNIPOOL_GRANULE;
}

static bool can_confine(unipool_pool_state *pool, const unipool_lookup *lookup) {
  return unipool_pool_confines(pool) && (pool->memory.confining < UNIPOOL_PRIVATE_STREAMS ||
                                         unipool_confined_for(&pool->memory, lookup));
}

/* The driver can place large blocks only if each is freed to it before the next request. */
static bool driver_places(unipool_pool_state *pool, const unipool_lookup *lookup) {
  return unipool_memory_is_pooled(&pool->memory) && !lookup->region &&
         (!lookup->home || lookup->home->kind == UNIPOOL_FOR_ANYONE ||
          (unipool_lookup_is_on_a_stream(lookup) && can_confine(pool, lookup)));
}

static unipool_segment exact_segment(unipool_pool_state *pool, const unipool_lookup *lookup) {
  unipool_segment segment = {
      .size = lookup->size, .source = source_for(pool, lookup), .region = lookup->region};
  segment.kind = !unipool_pool_may_reuse(pool, lookup)   ? UNIPOOL_SINGLE
                 : lookup->size <= UNIPOOL_LARGEST_SMALL ? UNIPOOL_SMALL
                 : driver_places(pool, lookup)           ? UNIPOOL_WHOLE
                                                         : UNIPOOL_SPLIT;
  return segment;
}

static unipool_segment preferred_segment(unipool_pool_state *pool, const unipool_lookup *lookup) {
  unipool_segment segment = exact_segment(pool, lookup);
  if (segment.kind == UNIPOOL_SINGLE) return segment;
  if (shares_a_segment(pool, lookup)) {
    segment.size = shared_segment_size(pool, lookup);
    segment.kind = unipool_segment_kind_for(lookup->size);
  }
  return segment;
}

static bool limit_allows(const unipool_pool_state *pool, uint64_t used, size_t size,
                         unipool_effort effort) {
  uint64_t limit = pool->settings.limit;
  if (!limit || used + size <= limit) return true;
  /* Gaps in our segments are not the program's fault, so a last try discounts some. */
  uint64_t slack = unipool_min(unipool_pool_idle(pool), limit / UNIPOOL_LIMIT_SLACK_PART);
  return effort == UNIPOOL_LAST_TRY && used + size <= limit + slack;
}

/* The limit, with room for the driver's rounding to granules. */
static uint64_t most_reserved(const unipool_pool_state *pool) {
  uint64_t limit = pool->settings.limit;
  return limit ? unipool_round_up(limit, UNIPOOL_GRANULE) + UNIPOOL_GRANULE : UINT64_MAX;
}

/* Pages that are partly idle may exceed that by a little, at a last try. */
static bool limit_allows_pages(const unipool_pool_state *pool, uint64_t reserved) {
  return unipool_excess(reserved, most_reserved(pool)) <=
         pool->settings.limit / UNIPOOL_LIMIT_SLACK_PART;
}

/* We cannot see other pools' idle memory. A plain allocation uses it, or fails at once. */
static bool plain_memory_fits(uint64_t bytes) {
  CUdeviceptr address = 0;
  return !unipool_cuda.plain_alloc(&address, bytes) && !unipool_cuda.plain_free(address);
}

/* The driver would reserve the whole device before it refused. */
static bool has_room(const unipool_pool_state *pool, unipool_totals totals,
                     const unipool_segment *segment, const unipool_confined *own,
                     unipool_effort effort) {
  const unipool_memory *memory = &pool->memory;
  uint64_t growth = unipool_confined_growth(memory, totals, segment, own);
  if (!growth) return true;
  /* The driver may yet fill the holes of its pool. For pages the growth is exact. */
  uint64_t reserved = totals.reserved + growth;
  if (reserved > most_reserved(pool) && effort != UNIPOOL_LAST_TRY) return false;
  if (segment->source->place && !limit_allows_pages(pool, reserved)) return false;
  if (memory->managed || growth <= unipool_memory_room(memory)) return true;
  return effort == UNIPOOL_LAST_TRY &&
         (!unipool_memory_is_pooled(memory) || plain_memory_fits(growth));
}

static void undo(unipool_pool_state *pool, unipool_confined *own, const unipool_segment *segment) {
  CUstream stream = unipool_confined_stream(&pool->memory, own);
  if (!unipool_memory_free(&pool->memory, segment, stream) && !own && !segment->source->place)
    unipool_memory_sync_own_stream(&pool->memory);
}

static void note_taken(unipool_pool_state *pool, unipool_confined *own, size_t size) {
  if (own) unipool_confined_note_taken(own, size);
  unipool_peak_raise(&pool->slow_path.most_used, unipool_memory_ours(&pool->memory));
}

/* NULL, with the segment freed again, if the host is out of memory. */
static unipool_block *add_to_heap(unipool_pool_state *pool, const unipool_segment *segment,
                                  unipool_confined *own, const unipool_lookup *lookup) {
  /* What was added for rising sizes must still be there when the next one comes. */
  bool keeps_the_rest =
      own || (segment->kind == UNIPOOL_SPLIT && unipool_lookup_is_on_a_stream(lookup));
  unipool_block *block = unipool_heap_grow(&pool->heap, segment, lookup, keeps_the_rest);
  if (!block) undo(pool, own, segment);
  return block;
}

static CUresult take(unipool_pool_state *pool, unipool_segment *segment, unipool_confined *own,
                     unipool_effort effort) {
  unipool_memory *memory = &pool->memory;
  /* A loop usually asks for memory that it has just freed, which needs no check for room. */
  if (pool->settings.limit || !own || own->unfinished < segment->size || segment->source->place) {
    unipool_totals totals = unipool_memory_totals(memory);
    if (!limit_allows(pool, totals.used, segment->size, effort) ||
        !has_room(pool, totals, segment, own, effort))
      return CUDA_ERROR_OUT_OF_MEMORY;
  }
  CUresult result = unipool_memory_allocate(memory, segment, unipool_confined_stream(memory, own));
  if (result) return result;
  note_taken(pool, own, segment->size);
  if (!pool->settings.limit || segment->source != &unipool_pool_source) return CUDA_SUCCESS;

  /* The driver grows rather than join holes that work may still be using. */
  uint64_t reserved = unipool_memory_totals(memory).reserved;
  if (effort != UNIPOOL_LAST_TRY &&
      reserved > unipool_max(most_reserved(pool), pool->slow_path.reserved)) {
    undo(pool, own, segment);
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  pool->slow_path.reserved = reserved;
  return CUDA_SUCCESS;
}

/* Only the driver's pool can join exported segments into a larger one. So a process that has
 * changed to pages goes back to the pool if nothing else has room. */
static void draw_on_exported(unipool_pool_state *pool, const unipool_lookup *lookup) {
  unipool_memory *memory = &pool->memory;
  if (unipool_memory_is_mapped(memory)) {
    uint64_t room = unipool_memory_room(memory);
    uint64_t limit = pool->settings.limit;
    if (limit) room = unipool_min(room, unipool_excess(limit, unipool_memory_totals(memory).used));
    uint64_t exported = UNIPOOL_PEEK(pool->heap.released.whole_segments);
    if (!exported || lookup->size > room + exported ||
        unipool_mapped_growth(&memory->pages, lookup->size, UNIPOOL_ANY_STREAM) <= room)
      return;
    memory->why = "a request needed the pool memory that had been sent";
    memory->source = &unipool_pool_source;
  }
  unipool_free_segments(pool, UNIPOOL_EXPORTED_TOO);
}

static unipool_status grow(unipool_pool_state *pool, const unipool_lookup *lookup,
                           unipool_effort effort, unipool_block **block) {
  unipool_free_segments(pool, UNIPOOL_WITHOUT_WAITING);
  unipool_confined *own = unipool_confined_for(&pool->memory, lookup);
  unipool_segment segment = preferred_segment(pool, lookup);
  CUresult result = take(pool, &segment, own, UNIPOOL_IF_ROOM);
  bool smaller_will_do = lookup->size > UNIPOOL_LARGEST_MEDIUM && segment.size > lookup->size;
  if (result == CUDA_ERROR_OUT_OF_MEMORY && (smaller_will_do || effort == UNIPOOL_LAST_TRY)) {
    if (effort == UNIPOOL_LAST_TRY && pool->memory.exportable && !lookup->region)
      draw_on_exported(pool, lookup);
    segment = exact_segment(pool, lookup);
    result = take(pool, &segment, own, effort);
  }
  UNIPOOL_TRY(unipool_driver_status(result, "allocating"));
  *block = add_to_heap(pool, &segment, own, lookup);
  return *block ? UNIPOOL_OK : unipool_fail_host_memory();
}

/* It takes nothing from the device, so what unrouted libraries use of the limit can be left out. */
static unipool_block *place(unipool_pool_state *pool, const unipool_lookup *lookup) {
  unipool_memory *memory = &pool->memory;
  if (!source_for(pool, lookup)->place || lookup->source) return NULL;
  if (unipool_lookup_is_on_a_stream(lookup) && !lookup->region)
    unipool_confine_list(pool, lookup->home);
  unipool_confined *own = unipool_confined_for(memory, lookup);
  unipool_segment segment = preferred_segment(pool, lookup);
  if (!limit_allows(pool, unipool_memory_ours(memory), segment.size, UNIPOOL_IF_ROOM) ||
      !segment.source->place(memory, &segment, unipool_confined_stream(memory, own)))
    return NULL;
  note_taken(pool, own, segment.size);
  return add_to_heap(pool, &segment, own, lookup);
}

unipool_block *unipool_grow_without_driver(unipool_pool_state *pool, const unipool_lookup *lookup) {
  if (!source_for(pool, lookup)->place || !unipool_slow_path_try_lock(pool)) return NULL;
  unipool_block *block = place(pool, lookup);
  unipool_slow_path_unlock(pool);
  return block;
}

unipool_status unipool_grow(unipool_pool_state *pool, const unipool_lookup *lookup,
                            unipool_effort effort, unipool_block **block, bool *from_driver) {
  unipool_slow_path_lock(pool);
  /* A shortage callback may have put the request's own region to sleep. */
  if (unipool_memory_sleeps(&pool->memory, lookup->region)) {
    unipool_slow_path_unlock(pool);
    return unipool_features.regions.refuse(lookup->region);
  }
  *block = place(pool, lookup);
  if (!*block) unipool_release_for(pool, lookup);
  if (!*block && unipool_pool_may_reuse(pool, lookup))
    *block = unipool_heap_take(&pool->heap, lookup, UNIPOOL_RELEASED_TOO);
  *from_driver = !*block;
  unipool_status status = *block ? UNIPOOL_OK : grow(pool, lookup, effort, block);
  unipool_slow_path_unlock(pool);
  return status;
}

/* The driver's pool may hold more than it uses, and lends that only to a device that is full. */
bool unipool_growth_count_plain(unipool_pool_state *pool, size_t size, unipool_effort effort) {
  if (!pool->settings.limit) {
    pool->memory.plain += size;
    return true;
  }
  unipool_scope scope;
  if (unipool_pool_enter(pool, &scope)) return false;
  unipool_slow_path_lock(pool);
  unipool_totals totals = unipool_memory_totals(&pool->memory);
  bool allowed =
      limit_allows(pool, effort == UNIPOOL_LAST_TRY ? totals.used : totals.reserved, size, effort);
  if (allowed) pool->memory.plain += size;
  unipool_slow_path_unlock(pool);
  unipool_scope_leave(&scope);
  return allowed;
}

bool unipool_growth_count_pages(unipool_pool_state *pool, const unipool_pages *pages,
                                unipool_effort effort) {
  unipool_slow_path_lock(pool);
  unipool_totals totals = unipool_memory_totals(&pool->memory);
  uint64_t reserved = totals.reserved + pages->bytes;
  bool allowed = limit_allows(pool, totals.used, pages->in_segments, effort) &&
                 (effort == UNIPOOL_LAST_TRY ? limit_allows_pages(pool, reserved)
                                             : reserved <= most_reserved(pool));
  if (allowed) pool->memory.plain += pages->bytes;
  unipool_slow_path_unlock(pool);
  return allowed;
}
