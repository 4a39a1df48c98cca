/* The lines that have allocated, each with its callers. They are numbered from 1, and never die. */
#ifndef UNIPOOL_FEATURES_PROFILER_SITES_H_
#define UNIPOOL_FEATURES_PROFILER_SITES_H_

#include "lib/core/adapter.h"

enum {
  UNIPOOL_SITE_BITS = 17,
  UNIPOOL_MOST_SITES = 1 << UNIPOOL_SITE_BITS,
  UNIPOOL_DEEPEST_SITE = 16,
  UNIPOOL_FILE_CAPACITY = 512,
  UNIPOOL_FUNCTION_CAPACITY = 128
};

/* The number of that line when called from the site `caller`. When the table is nearly full a new
 * line is kept without its callers, and when it is full the answer is 0. */
UNIPOOL_API uint32_t unipool_adapter_add_site(uint32_t caller, const char *file, int line,
                                              const char *function);

/* NULL for 0. Takes no lock. */
UNIPOOL_API const unipool_site *unipool_adapter_site(uint32_t number);

/* Appends the whole characters of a user's text that fit, with '?' for each byte that is not UTF-8.
 * Python would raise a decoding error in place of an out-of-memory error that held such a byte. */
void unipool_text_append(char *to, size_t capacity, const char *text);

#endif /* UNIPOOL_FEATURES_PROFILER_SITES_H_ */
