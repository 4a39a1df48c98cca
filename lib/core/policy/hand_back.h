/* Gives the cache to the driver's pool, for those who cannot ask us for it. See "Giving back" in
 * docs/design.md. */
#ifndef UNIPOOL_CORE_POLICY_HAND_BACK_H_
#define UNIPOOL_CORE_POLICY_HAND_BACK_H_

#include "lib/core/policy/headroom.h"
#include "lib/core/policy/settings.h"

typedef enum unipool_hand_back_reason {
  UNIPOOL_NOT_DUE,
  UNIPOOL_OVER_BOUND, /* the cache has passed its bound, or a chunk is never to be reused */
  UNIPOOL_IF_SHORT,   /* it has passed the bound that holds if the headroom turns out to be short */
  UNIPOOL_FINISHED    /* the program has freed nearly all of a pool that crowds the card */
} unipool_hand_back_reason;

/* Calls nothing and needs no scope, so that every free of a large block can ask. Gaps do not count
 * against a bound, since they cannot go back. The amounts are what is not on the shelves yet. */
static inline unipool_hand_back_reason unipool_hand_back_due_with(unipool_pool_state *pool,
                                                                  uint64_t more_idle,
                                                                  uint64_t more_releasable) {
  uint64_t releasable = UNIPOOL_PEEK(pool->heap.releasable) + more_releasable;
  if (releasable > unipool_settings_cache_limit(&pool->settings)) return UNIPOOL_OVER_BOUND;
  if (releasable > UNIPOOL_PEEK(pool->settings.small_cache_limit) &&
      unipool_headroom_in_doubt(pool))
    return UNIPOOL_IF_SHORT;
  uint64_t idle = unipool_pool_shelved(pool) + more_idle;
  uint64_t card_free = UNIPOOL_PEEK(pool->supply.card_free);
  uint64_t held = UNIPOOL_PEEK(pool->backing.on_card);
  uint64_t little = held / UNIPOOL_FINISHED_PART;
  bool worthwhile = releasable > unipool_max(unipool_min(card_free, little), UNIPOOL_GRANULE);
  return idle > card_free && idle >= held - little && worthwhile ? UNIPOOL_FINISHED
                                                                 : UNIPOOL_NOT_DUE;
}

/* `more` lies in bins or behind events, where nobody knows which chunks it would empty. */
static inline unipool_hand_back_reason unipool_hand_back_due(unipool_pool_state *pool,
                                                             uint64_t more) {
  return unipool_hand_back_due_with(pool, more, more);
}

/* A few binned blocks can hide many chunks that are otherwise empty. */
static inline bool unipool_hand_back_may_be_hidden(const unipool_pool_state *pool) {
  uint64_t bound = unipool_headroom_in_doubt(pool) ? UNIPOOL_PEEK(pool->settings.small_cache_limit)
                                                   : unipool_settings_cache_limit(&pool->settings);
  return UNIPOOL_PEEK(pool->heap.in_small_chunks) > bound;
}

/* Whether the cache, with every lane's bins, would have to go back if the headroom were short. */
bool unipool_hand_back_hangs_on_headroom(unipool_pool_state *pool);

/* Settles UNIPOOL_IF_SHORT, for which it enters its own scope and asks the driver. Where it
 * cannot, the matter is left to the monitor. */
unipool_hand_back_reason unipool_hand_back_decide(unipool_pool_state *pool, uint64_t more);

/* Enters its own scope. If it cannot, or the device stays busy, it returns false and the hand-back
 * is owed. */
bool unipool_hand_back(unipool_pool_state *pool, unipool_hand_back_reason reason);

/* Waits for at most `longest`. */
bool unipool_hand_back_within(unipool_pool_state *pool, uint64_t longest);

#endif /* UNIPOOL_CORE_POLICY_HAND_BACK_H_ */
