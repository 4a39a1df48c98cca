/* Small helpers for counters and sizes. */
#ifndef UNIPOOL_CORE_SUPPORT_NUMBERS_H_
#define UNIPOOL_CORE_SUPPORT_NUMBERS_H_

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define UNIPOOL_PEEK(field) atomic_load_explicit(&(field), memory_order_relaxed)
#define UNIPOOL_POKE(field, value) atomic_store_explicit(&(field), value, memory_order_relaxed)
/* For a field with one writer at a time, where an atomic addition would only cost time. */
#define UNIPOOL_BUMP(field, amount) UNIPOOL_POKE(field, UNIPOOL_PEEK(field) + (amount))

static inline uint64_t unipool_min(uint64_t a, uint64_t b) { return a < b ? a : b; }
static inline uint64_t unipool_max(uint64_t a, uint64_t b) { return a > b ? a : b; }
static inline uint64_t unipool_excess(uint64_t amount, uint64_t over) {
  return amount > over ? amount - over : 0;
}
static inline uint64_t unipool_round_up(uint64_t value, uint64_t step) {
  return (value + step - 1) / step * step;
}

/* The exponent of the least power of two that holds `value`, which is at least 2. */
static inline int unipool_ceil_log2(uint64_t value) { return 64 - __builtin_clzll(value - 1); }

/* The top `bits` bits of a multiplicative hash. */
static inline uint64_t unipool_hash(uint64_t value, int bits) {
  return value * UINT64_C(0x9E3779B97F4A7C15) >> (64 - bits);
}

/* Raises `peak` to `value`, and returns the result. */
static inline uint64_t unipool_peak_raise(_Atomic uint64_t *peak, uint64_t value) {
  uint64_t seen = UNIPOOL_PEEK(*peak);
  while (seen < value && !atomic_compare_exchange_weak(peak, &seen, value)) {
  }
  return unipool_max(seen, value);
}

#endif /* UNIPOOL_CORE_SUPPORT_NUMBERS_H_ */
