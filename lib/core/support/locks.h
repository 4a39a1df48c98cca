/* The order of the core's locks, which a build with UNIPOOL_DEBUG asserts. */
#ifndef UNIPOOL_CORE_SUPPORT_LOCKS_H_
#define UNIPOOL_CORE_SUPPORT_LOCKS_H_

#include <pthread.h>
#include <sched.h>

#include "lib/core/support/numbers.h"

/* A thread takes locks only in this order. The options, the owners' names, the trace file and the
 * profile each have one more, under which nothing else is called. The locks of the regions, the
 * tags and the borrowers come before all of these. */
typedef enum unipool_rank {
  UNIPOOL_RANK_POOL_START,
  UNIPOOL_RANK_SLOW_PATH, /* one thread calls the driver's pool; a free only tries it */
  UNIPOOL_RANK_DEVICE_START,
  UNIPOOL_RANK_MARKERS,
  /* A free or a hit can need those below, so nothing calls the driver or waits under them. */
  UNIPOOL_RANK_BINDING,
  UNIPOOL_RANK_CAPTURES,
  UNIPOOL_RANK_HEAP,
  UNIPOOL_RANK_TABLE,
  UNIPOOL_RANK_CACHE
} unipool_rank;

#ifdef UNIPOOL_DEBUG
#undef NDEBUG
#include <assert.h>
#define UNIPOOL_ASSERT(condition) assert(condition)
extern _Thread_local unsigned unipool_ranks_held;
static inline void unipool_rank_enter(unipool_rank rank) {
  assert(unipool_ranks_held >> rank == 0);
  unipool_ranks_held |= 1U << rank;
}
static inline void unipool_rank_leave(unipool_rank rank) { unipool_ranks_held &= ~(1U << rank); }
#else
#define UNIPOOL_ASSERT(condition) ((void)0)
#define unipool_rank_enter(rank) ((void)(rank))
#define unipool_rank_leave(rank) ((void)(rank))
#endif

#define UNIPOOL_ASSERT_MAY_WAIT() UNIPOOL_ASSERT(unipool_ranks_held >> UNIPOOL_RANK_BINDING == 0)

static inline void unipool_lock(pthread_mutex_t *mutex, unipool_rank rank) {
  unipool_rank_enter(rank);
  pthread_mutex_lock(mutex);
}

static inline bool unipool_try_lock(pthread_mutex_t *mutex, unipool_rank rank) {
  if (pthread_mutex_trylock(mutex)) return false;
  unipool_rank_enter(rank);
  return true;
}

static inline void unipool_unlock(pthread_mutex_t *mutex, unipool_rank rank) {
  pthread_mutex_unlock(mutex);
  unipool_rank_leave(rank);
}

#endif /* UNIPOOL_CORE_SUPPORT_LOCKS_H_ */
