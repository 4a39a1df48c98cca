#include "lib/core/policy/outgrown.h"

#include "lib/core/base/clock.h"
#include "lib/core/policy/reclaim.h"

bool unipool_outgrown_chunks_are_stuck(unipool_pool_state *pool) {
  return pool->backing.on_the_host &&
         !unipool_reclaim_await_giving(pool, unipool_deadline(UNIPOOL_GLANCE));
}

static size_t rounded_if_outgrown(unipool_pool_state *pool, const unipool_need *need) {
  size_t rounded = (size_t)1 << unipool_doublings(need->size);
  uint64_t limit = pool->settings.limit;
  if (limit && rounded > limit / UNIPOOL_ROUNDED_BLOCKS_PER_LIMIT) return need->size;
  return unipool_heap_idle_at_home(&pool->heap, need) >= need->size / 2 ? rounded : need->size;
}

static bool has_a_lane(const unipool_pool_state *pool, const unipool_need *need) {
  return need->home != &pool->heap.fenced;
}

/* Lanes' medium blocks lie between each other's, where they cannot merge. */
size_t unipool_outgrown_size_to_reuse(unipool_pool_state *pool, const unipool_need *need) {
  bool may_pile_up = pool->backing.on_the_host && unipool_tier_of(need->size) == UNIPOOL_MEDIUM &&
                     has_a_lane(pool, need);
  return may_pile_up ? rounded_if_outgrown(pool, need) : need->size;
}

size_t unipool_outgrown_size_to_pin(unipool_pool_state *pool, const unipool_need *need) {
  bool may_pile_up = pool->backing.on_the_host && unipool_tier_of(need->size) == UNIPOOL_LARGE &&
                     pool->supply.given_back < need->size &&
                     (has_a_lane(pool, need) || unipool_outgrown_chunks_are_stuck(pool));
  return may_pile_up ? rounded_if_outgrown(pool, need) : need->size;
}
