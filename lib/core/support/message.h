/* The thread-local error message, and warnings. */
#ifndef UNIPOOL_CORE_SUPPORT_MESSAGE_H_
#define UNIPOOL_CORE_SUPPORT_MESSAGE_H_

#include <unipool/unipool.h>

#define UNIPOOL_PRINTF(index) __attribute__((format(printf, index, (index) + 1)))

#define UNIPOOL_TRY(call)          \
  do {                             \
    unipool_status tried = (call); \
    if (tried) return tried;       \
  } while (0)

void unipool_message_set(const char *format, ...) UNIPOOL_PRINTF(1);
void unipool_message_append(const char *format, ...) UNIPOOL_PRINTF(1);

/* Sets the message, and evaluates to `status`. */
#define unipool_fail(status, ...) (unipool_message_set(__VA_ARGS__), (status))
#define unipool_fail_host_memory() unipool_fail(UNIPOOL_OUT_OF_HOST_MEMORY, "out of host memory")

/* Writes one line to standard error. */
void unipool_warn(const char *format, ...) UNIPOOL_PRINTF(1);

typedef struct unipool_bytes_text {
  char text[24];
} unipool_bytes_text;

unipool_bytes_text unipool_format_bytes(uint64_t bytes);
#define UNIPOOL_BYTES(bytes) (unipool_format_bytes(bytes).text)

#endif /* UNIPOOL_CORE_SUPPORT_MESSAGE_H_ */
