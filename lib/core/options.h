/* The one table of options. */
#ifndef UNIPOOL_CORE_OPTIONS_H_
#define UNIPOOL_CORE_OPTIONS_H_

#include <stdatomic.h>
#include <stdbool.h>
#include <unipool/unipool.h>

/* X(ID, name, kind, default, choices). The last three are read by the Python package. */
#define UNIPOOL_OPTIONS(X)                                                    \
  X(LIMIT, "limit", SIZE, "off", "")                                          \
  X(RELEASE_THRESHOLD, "release_threshold", SIZE, "auto", "")                 \
  X(RESERVE, "reserve", SIZE, "off", "")                                      \
  X(CACHE, "cache", SIZE, "3%", "")                                           \
  X(SPILL, "spill", SIZE, "off", "")                                          \
  X(IDLE_RELEASE, "idle_release", DURATION, "off", "")                        \
  X(WAIT, "wait", DURATION, "30s", "")                                        \
  X(POOL, "pool", CHOICE, "default", "default, private, exportable, managed") \
  X(POISON, "poison", FLAG, "off", "")                                        \
  X(TRACE, "trace", TEXT, "", "")                                             \
  X(EXCLUDE, "exclude", TEXT, "", "")                                         \
  X(TORCH, "torch", CHOICE, "auto", "auto, hooks")                            \
  X(BUILD_DIR, "build_dir", TEXT, "", "")

typedef enum unipool_option {
#define UNIPOOL_ID(id, name, kind, fallback, choices) UNIPOOL_OPTION_##id,
  UNIPOOL_OPTIONS(UNIPOOL_ID)
#undef UNIPOOL_ID
      UNIPOOL_OPTION_COUNT
} unipool_option;

typedef enum unipool_pool_choice {
  UNIPOOL_POOL_DEFAULT,
  UNIPOOL_POOL_PRIVATE,
  UNIPOOL_POOL_EXPORTABLE,
  UNIPOOL_POOL_MANAGED
} unipool_pool_choice;

#define UNIPOOL_AUTO UINT64_MAX
enum { UNIPOOL_OPTION_CAPACITY = 4096 };

extern _Atomic uint64_t unipool_option_values[UNIPOOL_OPTION_COUNT];

/* Nanoseconds for a duration, the index of a choice, and for a flag or text whether it is set. */
static inline uint64_t unipool_option_value(unipool_option option) {
  return atomic_load_explicit(&unipool_option_values[option], memory_order_relaxed);
}

/* A size on a card of `total` bytes, or UNIPOOL_AUTO. */
uint64_t unipool_option_bytes(unipool_option option, uint64_t total);

/* Reads the variables, once. Fails for as long as an invalid one has not been overridden. */
unipool_status unipool_options_load(void);

unipool_status unipool_option_store(const char *name, const char *value, unipool_option *option);

/* From now on `pool` keeps its value. */
void unipool_options_fix_pool(void);

#endif /* UNIPOOL_CORE_OPTIONS_H_ */
