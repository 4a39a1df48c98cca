/* The options that only the Python package reads. They are parsed and stored with the core's. */
#include "lib/core/support/options.h"

#define OPTIONS(X)                                                     \
  X(PROFILE, "profile", FLAG, "off", "")                               \
  X(EXCLUDE, "exclude", TEXT, "", "")                                  \
  X(ROUTE, "route", TEXT, "auto", "")                                  \
  X(TORCH, "torch", CHOICE, "auto", "auto, hooks")                     \
  X(PINNED, "pinned", FLAG, "on", "")                                  \
  X(CPU_TENSORS, "cpu_tensors", CHOICE, "off", "off, pinned, managed") \
  X(BUILD_DIR, "build_dir", TEXT, "", "")                              \
  X(REPORT, "report", TEXT, "", "")

__attribute__((constructor(101))) static void add_options(void) {
  static const unipool_option_row rows[] = {OPTIONS(UNIPOOL_OPTION_ROW)};
  for (size_t index = 0; index < sizeof rows / sizeof *rows; index++)
    unipool_option_add(rows[index]);
}
