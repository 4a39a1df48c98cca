/* Where the features take part in the core's work. The core includes none of them: each fills in
 * its part of this table when the library loads. Without a feature, its functions are NULL. */
#ifndef UNIPOOL_CORE_POLICY_FEATURES_H_
#define UNIPOOL_CORE_POLICY_FEATURES_H_

#include "lib/core/policy/growth.h"

/* The state of one request to the neighbours, which share one bounded wait. It starts as zeros. */
typedef struct unipool_neighbour_request {
  uint64_t reply_by;
  uint64_t deadline;
  bool helped;
  bool over;
  bool gave_up_on_turn;
} unipool_neighbour_request;

/* Retries the failed allocation. UNIPOOL_OUT_OF_MEMORY asks for more to be reclaimed. */
typedef unipool_status unipool_retry(unipool_pool_state *pool, unipool_effort effort,
                                     void *argument);

/* A function that gets a pool is called in its scope. Each `explain` adds to the thread's
 * out-of-memory message. */
typedef struct unipool_feature_table {
  struct {
    unipool_status (*start)(unipool_pool_state **host_pool);
    unipool_status (*apply_options)(unipool_pool_state *host_pool);
    void (*explain)(unipool_pool_state *host_pool, size_t size);
    /* Serves a request from host memory once recovery has failed, if the `spill` option allows. */
    unipool_status (*spill)(unipool_pool_state *pool, const unipool_request *request,
                            const unipool_lookup *lookup, unipool_block **block);
  } pinned;
  struct {
    /* For a pool that is starting, or with NULL for a context. True if it is worth trying again. */
    bool (*make_room)(const unipool_pool_state *pool, int ordinal,
                      unipool_neighbour_request *request);
    void (*apply_options)(unipool_pool_state *pool);
    /* Asks until the device has `size` free. True if it is worth trying again. */
    bool (*reclaim)(unipool_pool_state *pool, size_t size, unipool_neighbour_request *request);
    /* Makes a request's last try, while no neighbour makes one. */
    unipool_status (*last_try)(unipool_pool_state *pool, size_t size,
                               unipool_neighbour_request *request, unipool_retry *retry,
                               void *argument);
    void (*explain)(const unipool_pool_state *pool);
  } neighbours;
  struct {
    atomic_bool tracing;
    atomic_bool marking; /* set for good by the first tag or site */
    unipool_status (*apply_options)(void);
    /* These four are called only while `tracing`. */
    void (*event)(const char *action, unipool_block_info block, unipool_owner owner);
    void (*region_event)(unipool_pool_state *pool, int region, bool asleep);
    void (*sample)(unipool_pool_state *pool);
    void (*flush)(void);
    /* The site and tag of what this thread allocates now. It is 0 until `marking`. */
    uint32_t (*mark)(unipool_owner owner);
    /* A mark's tag says which region it is in. A NULL `name` keeps the text of the outer tag. */
    int (*region_of)(uint32_t mark);
    void (*push_region)(const char *name, int region);
    void (*explain)(unipool_pool_state *pool);
    atomic_bool recording; /* set for good by the `profile` option, along with `marking` */
    /* These four are called only while `recording`. A free's has its stream cache locked. */
    void (*note_allocation)(unipool_block *block);
    void (*note_free)(unipool_block *block);
    void (*reset_peak)(const unipool_pool_state *pool);
    void (*tick)(unipool_pool_state *pool);
  } profiler;
  struct {
    atomic_bool in_use; /* set for good by the first region; only then are these called */
    /* The mark's region, or 0. Negative if that is asleep. */
    int (*of_mark)(uint32_t mark);
    /* The same for this thread, as a status, and gives the region its place in the pool. */
    unipool_status (*prepare)(unipool_pool_state *pool, unipool_owner owner, int *region);
    unipool_status (*refuse)(int region); /* sets the message for one that is asleep */
  } regions;
} unipool_feature_table;

extern __attribute__((visibility("hidden"))) unipool_feature_table unipool_features;

static inline bool unipool_trace_is_on(void) {
  return UNIPOOL_PEEK(unipool_features.profiler.tracing);
}

static inline bool unipool_profile_is_on(void) {
  return __builtin_expect(UNIPOOL_PEEK(unipool_features.profiler.recording), 0);
}

#endif /* UNIPOOL_CORE_POLICY_FEATURES_H_ */
