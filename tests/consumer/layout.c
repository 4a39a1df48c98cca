/* Released layouts and values, which must never change. Compiles as C99 and as C++. */
#include <unipool/hooks.h>

#define AT(type, field, offset) \
  typedef char type##_##field[offsetof(type, field) == (offset) ? 1 : -1]
#define IS(name, value) typedef char is_##name[(name) == (value) ? 1 : -1]

AT(unipool_stats, struct_size, 0);
AT(unipool_stats, device_total, 8);
AT(unipool_stats, device_free, 16);
AT(unipool_stats, reserved, 24);
AT(unipool_stats, reserved_peak, 32);
AT(unipool_stats, used, 40);
AT(unipool_stats, used_peak, 48);
AT(unipool_stats, allocated, 56);
AT(unipool_stats, allocated_peak, 64);
AT(unipool_stats, rounding, 72);
AT(unipool_stats, cached, 80);
AT(unipool_stats, pending, 88);
AT(unipool_stats, outside, 96);
AT(unipool_stats, spilled, 104);
AT(unipool_stats, limit, 112);
AT(unipool_stats, release_threshold, 120);
AT(unipool_stats, cache_limit, 128);
AT(unipool_stats, hits, 136);
AT(unipool_stats, misses, 144);
AT(unipool_stats, retries, 152);
AT(unipool_stats, failures, 160);
AT(unipool_stats, spills, 168);
AT(unipool_stats, available, 176);
AT(unipool_stats, idle, 184);
AT(unipool_stats, source, 192);
AT(unipool_stats, source_reason, 200);
AT(unipool_stats, asleep, 208);

AT(unipool_owner_stats, struct_size, 0);
AT(unipool_owner_stats, name, 8);
AT(unipool_owner_stats, allocated, 16);
AT(unipool_owner_stats, allocated_peak, 24);
AT(unipool_owner_stats, limit, 32);

AT(unipool_site, file, 0);
AT(unipool_site, function, 8);
AT(unipool_site, line, 16);
AT(unipool_site, caller, 24);

AT(unipool_holder, owner, 0);
AT(unipool_holder, tag, 8);
AT(unipool_holder, site, 16);
AT(unipool_holder, size, 24);
AT(unipool_holder, count, 32);
AT(unipool_holder, asleep, 40);

IS(UNIPOOL_OK, 0);
IS(UNIPOOL_OUT_OF_MEMORY, 1);
IS(UNIPOOL_INVALID_ARGUMENT, 2);
IS(UNIPOOL_INVALID_POINTER, 3);
IS(UNIPOOL_INVALID_DEVICE, 4);
IS(UNIPOOL_UNAVAILABLE, 5);
IS(UNIPOOL_UNSUPPORTED, 6);
IS(UNIPOOL_DRIVER_ERROR, 7);
IS(UNIPOOL_OUT_OF_HOST_MEMORY, 8);
IS(UNIPOOL_ASLEEP, 9);
IS(UNIPOOL_ALL_DEVICES, -1);

/* cudaStream_t and CUstream are both this pointer type. */
unipool_status takes_a_stream_without_a_cast(void **ptr, struct CUstream_st *stream) {
  return unipool_alloc(ptr, 1, 0, stream);
}
