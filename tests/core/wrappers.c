#include "tests/core/wrappers.h"

#include "lib/core/heap/cache.h"

wrapped_alloc wrap_alloc(size_t size, int device, unipool_stream stream) {
  wrapped_alloc result;
  result.status = unipool_alloc(&result.ptr, size, device, stream);
  return result;
}

wrapped_alloc wrap_adapter_alloc(unipool_request request) {
  wrapped_alloc result;
  result.status = unipool_adapter_alloc(&result.ptr, &request);
  return result;
}

unipool_status wrap_free(void *ptr, unipool_stream stream) { return unipool_free(ptr, stream); }

unipool_status wrap_record_stream(void *ptr, unipool_stream stream) {
  return unipool_record_stream(ptr, stream);
}

unipool_status wrap_trim(int device) { return unipool_trim(device); }

unipool_status wrap_set_option(const char *name, const char *value) {
  return unipool_set_option(name, value);
}

unipool_status wrap_stats(unipool_stats *stats, int device) {
  stats->struct_size = sizeof *stats;
  return unipool_get_stats(stats, device);
}

unipool_status wrap_owner_stats(unipool_owner_stats *stats, int device, const char *name) {
  unipool_owner owner;
  unipool_status status = unipool_get_owner(&owner, name);
  stats->struct_size = sizeof *stats;
  return status ? status : unipool_get_owner_stats(stats, device, owner);
}

int wrap_cache_bin(size_t size, size_t *rounded) { return unipool_bin_of(size, rounded); }
