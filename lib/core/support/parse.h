/* Reads values as people type them. Each parser returns NULL, or the reason for refusing. */
#ifndef UNIPOOL_CORE_SUPPORT_PARSE_H_
#define UNIPOOL_CORE_SUPPORT_PARSE_H_

#include <stddef.h>
#include <stdint.h>

/* Marks a size as a share of the device, in millionths. */
#define UNIPOOL_SHARE (UINT64_C(1) << 63)

const char *unipool_parse_size(const char *text, uint64_t *size);
const char *unipool_parse_duration(const char *text, uint64_t *nanoseconds);
const char *unipool_parse_flag(const char *text, uint64_t *flag);

/* `choices` is a list such as "one, two, three". */
const char *unipool_parse_choice(const char *text, const char *choices, uint64_t *index);

/* Returns the length of `*text` without blanks and quotes around it, and moves its start. */
size_t unipool_parse_strip(const char **text);

/* The number of edits between two names, ignoring case. */
size_t unipool_parse_distance(const char *typed, size_t length, const char *known);

#endif /* UNIPOOL_CORE_SUPPORT_PARSE_H_ */
