/* The table of options. */
#ifndef UNIPOOL_CORE_SUPPORT_OPTIONS_H_
#define UNIPOOL_CORE_SUPPORT_OPTIONS_H_

#include <stdatomic.h>
#include <stdbool.h>
#include <unipool/unipool.h>

/* X(ID, name, kind, default, choices). */
#define UNIPOOL_OPTIONS(X)                                                                      \
  X(LIMIT, "limit", SIZE, "off", "")                                                            \
  X(RELEASE_THRESHOLD, "release_threshold", SIZE, "auto", "")                                   \
  X(RESERVE, "reserve", SIZE, "off", "")                                                        \
  X(CACHE, "cache", SIZE, "auto", "")                                                           \
  X(SPILL, "spill", SIZE, "off", "")                                                            \
  X(IDLE_RELEASE, "idle_release", DURATION, "off", "")                                          \
  X(WAIT, "wait", DURATION, "auto", "")                                                         \
  X(POOL, "pool", CHOICE, "auto", "default, private, exportable, managed, auto, mapped, plain") \
  X(HOST_LIMIT, "host_limit", SIZE, "off", "")                                                  \
  X(POISON, "poison", FLAG, "off", "")                                                          \
  X(SITES, "sites", FLAG, "off", "")                                                            \
  X(NEIGHBOURS, "neighbours", FLAG, "auto", "on, off, auto")                                    \
  X(TRACE, "trace", TEXT, "", "")

typedef enum unipool_option {
#define UNIPOOL_ID(id, name, kind, fallback, choices) UNIPOOL_OPTION_##id,
  UNIPOOL_OPTIONS(UNIPOOL_ID)
#undef UNIPOOL_ID
      UNIPOOL_CORE_OPTIONS,
  UNIPOOL_MOST_OPTIONS = 32
} unipool_option;

typedef struct unipool_option_row {
  const char *name;
  const char *variable;
  enum { UNIPOOL_SIZE, UNIPOOL_DURATION, UNIPOOL_FLAG, UNIPOOL_CHOICE, UNIPOOL_TEXT } kind;
  const char *fallback;
  const char *choices;
} unipool_option_row;

#define UNIPOOL_OPTION_ROW(id, name, kind, fallback, choices) \
  {name, "UNIPOOL_" #id, UNIPOOL_##kind, fallback, choices},

/* Adds an option that only an adapter reads. Call it while the library loads. */
void unipool_option_add(unipool_option_row row);

typedef enum unipool_pool_choice {
  UNIPOOL_POOL_DEFAULT,
  UNIPOOL_POOL_PRIVATE,
  UNIPOOL_POOL_EXPORTABLE,
  UNIPOOL_POOL_MANAGED,
  UNIPOOL_POOL_AUTO,
  UNIPOOL_POOL_MAPPED,
  UNIPOOL_POOL_PLAIN
} unipool_pool_choice;

#define UNIPOOL_AUTO UINT64_MAX
enum { UNIPOOL_OPTION_CAPACITY = 4096 };

extern _Atomic uint64_t unipool_option_values[UNIPOOL_MOST_OPTIONS];

/* Nanoseconds for a duration, the index of a choice, and for a flag or text whether it is set.
 * UNIPOOL_AUTO for a size, duration or flag that is `auto`. */
static inline uint64_t unipool_option_value(unipool_option option) {
  return atomic_load_explicit(&unipool_option_values[option], memory_order_relaxed);
}

/* A size on a device of `total` bytes, or UNIPOOL_AUTO. */
uint64_t unipool_option_bytes(unipool_option option, uint64_t total);

/* Reads the variables, once. Fails for as long as an invalid one has not been overridden. */
unipool_status unipool_options_load(void);

unipool_status unipool_option_store(const char *name, const char *value, unipool_option *option);

/* From now on `pool` keeps its value. */
void unipool_options_fix_pool(void);

#endif /* UNIPOOL_CORE_SUPPORT_OPTIONS_H_ */
