#include "lib/core/support/message.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* An out-of-memory message lists several files and tags. */
enum { CAPACITY = 8192 };

static _Thread_local char message[CAPACITY];

const char *unipool_last_error(void) { return message; }

const char *unipool_version(void) { return UNIPOOL_VERSION; }

void unipool_message_set(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, CAPACITY, format, arguments);
  va_end(arguments);
}

void unipool_message_append(const char *format, ...) {
  size_t length = strlen(message);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message + length, CAPACITY - length, format, arguments);
  va_end(arguments);
}

void unipool_warn(const char *format, ...) {
  char line[CAPACITY];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(line, sizeof line, format, arguments);
  va_end(arguments);
  fprintf(stderr, "unipool: %s\n", line);
}

/* Programs read sizes out of out-of-memory errors, and know only these units and bounds. */
unipool_bytes_text unipool_format_bytes(uint64_t bytes) {
  static const char *const units[] = {"bytes", "KiB", "MiB", "GiB"};
  int unit = 0;
  while (unit < 3 && bytes > 1024ULL << (10 * unit)) unit++;
  unipool_bytes_text result;
  snprintf(result.text, sizeof result.text, "%.*f %s", unit ? 2 : 0,
           (double)bytes / (double)(1ULL << (10 * unit)), units[unit]);
  return result;
}
