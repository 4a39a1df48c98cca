// Any text is either refused with the variable's name, or stored in a form that reads back the
// same.
#include <cstring>

#include "tests/core/support.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  static const char *const names[] = {"limit", "release_threshold", "idle_release", "pool",
                                      "poison"};
  if (!size) return 0;
  const char *name = names[data[0] % std::size(names)];
  std::string typed(data + 1, data + size);
  char stored[4096];
  unipool_get_option(typed.c_str(), stored, sizeof stored);
  if (wrap_set_option(name, typed.c_str())) {
    MUST(!strstr(unipool_last_error(), "UNIPOOL_"));
  } else {
    MUST(unipool_get_option(name, stored, sizeof stored));
    MUST(wrap_set_option(name, stored));
  }
  return 0;
}
