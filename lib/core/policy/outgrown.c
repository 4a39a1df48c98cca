#include "lib/core/policy/outgrown.h"

#include "lib/core/base/clock.h"
#include "lib/core/policy/reclaim.h"

bool unipool_outgrown_chunks_are_stuck(unipool_pool_state *pool) {
  return pool->backing.on_the_host &&
         !unipool_reclaim_await_giving(pool, unipool_deadline(UNIPOOL_GLANCE));
}

static bool has_a_lane(const unipool_pool_state *pool, const unipool_need *need) {
  return need->home != &pool->heap.fenced;
}

/* Each idle block earns one rounding, or one leftover would pad every block after it. Under a limit
 * none does, since no fence gets padding back for a request that would have fitted. */
static size_t rounded_if_outgrown(unipool_pool_state *pool, const unipool_need *need) {
  if (pool->settings.limit || need->needs_fence) return need->size;
  int doublings = unipool_doublings(need->size);
  _Atomic uint64_t *spent = &pool->outgrown[has_a_lane(pool, need) ? doublings : 0];
  uint64_t idle = unipool_heap_idle_at_home(&pool->heap, need);
  uint64_t before = unipool_min(*spent, idle);
  bool rounds = idle - before >= need->size / 2;
  *spent = rounds ? before + need->size : before;
  return rounds ? (size_t)1 << doublings : need->size;
}

/* Lanes' medium blocks lie between each other's, where they cannot merge. */
size_t unipool_outgrown_size_to_reuse(unipool_pool_state *pool, const unipool_need *need) {
  bool may_pile_up = pool->backing.on_the_host && unipool_tier_of(need->size) == UNIPOOL_MEDIUM &&
                     has_a_lane(pool, need);
  return may_pile_up ? rounded_if_outgrown(pool, need) : need->size;
}

size_t unipool_outgrown_size_to_pin(unipool_pool_state *pool, const unipool_need *need) {
  bool may_pile_up = pool->backing.on_the_host && unipool_tier_of(need->size) == UNIPOOL_LARGE &&
                     (has_a_lane(pool, need) || unipool_outgrown_chunks_are_stuck(pool));
  return may_pile_up ? rounded_if_outgrown(pool, need) : need->size;
}
