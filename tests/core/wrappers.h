/* C wrappers, through which the C++ suites reach the library and its C11 internals. */
#ifndef UNIPOOL_TESTS_CORE_WRAPPERS_H_
#define UNIPOOL_TESTS_CORE_WRAPPERS_H_

#include "lib/core/adapter.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct wrapped_alloc {
  unipool_status status;
  void *ptr;
} wrapped_alloc;

wrapped_alloc wrap_alloc(size_t size, int device, unipool_stream stream);
wrapped_alloc wrap_adapter_alloc(unipool_request request);
unipool_status wrap_free(void *ptr, unipool_stream stream);
unipool_status wrap_record_stream(void *ptr, unipool_stream stream);
unipool_status wrap_trim(int device);
unipool_status wrap_set_option(const char *name, const char *value);
unipool_status wrap_stats(unipool_stats *stats, int device);
unipool_status wrap_owner_stats(unipool_owner_stats *stats, int device, const char *name);

int wrap_cache_bin(size_t size, size_t *rounded);

#ifdef __cplusplus
}
#endif

#endif /* UNIPOOL_TESTS_CORE_WRAPPERS_H_ */
