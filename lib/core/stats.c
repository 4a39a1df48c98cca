#include "lib/core/stats.h"

#include <string.h>

#include "lib/core/cache.h"
#include "lib/core/gauge.h"
#include "lib/core/message.h"
#include "lib/core/owners.h"
#include "lib/core/source.h"

static uint64_t excess(uint64_t amount, uint64_t over) { return amount > over ? amount - over : 0; }
static uint64_t larger(uint64_t a, uint64_t b) { return a > b ? a : b; }

unipool_stats unipool_stats_gather(const unipool_device *device) {
  unipool_totals totals = unipool_source_totals(device);
  unipool_totals peaks = unipool_source_peaks(device);
  unipool_stats stats = {
      .device_total = device->total,
      .reserved = totals.reserved,
      .reserved_peak = larger(peaks.reserved, totals.reserved),
      .used = totals.used,
      .used_peak = larger(peaks.used, totals.used),
      .allocated = unipool_gauge_read(device, UNIPOOL_ALL_OWNERS),
      .allocated_peak = device->peaks[UNIPOOL_ALL_OWNERS],
      .cached = unipool_cache_bytes(device),
      .pending = device->pinned + device->orphaned,
      .spilled = device->spilled,
      .limit = device->limit,
      .release_threshold = device->threshold,
      .cache_limit = device->cache_limit,
      .retries = device->retries,
      .failures = device->failures,
      .spills = device->spills,
  };
  uint64_t held = device->held;
  stats.rounding = excess(held, stats.allocated + stats.cached + stats.pending);
  stats.outside = excess(stats.used + stats.spilled, held);
  for (int index = 0, count = device->lanes_in_use; index < count; index++) {
    stats.hits += UNIPOOL_PEEK(device->lanes[index].hits);
    stats.misses += UNIPOOL_PEEK(device->lanes[index].misses);
  }
  return stats;
}

/* A caller built against another release gets the fields that both know, and zeros after them. */
static unipool_status copy_out(void *to, const void *from, size_t known) {
  const size_t header = sizeof(size_t);
  size_t size = to ? *(const size_t *)to : 0;
  if (size <= header || size > 4096) {
    return unipool_fail(UNIPOOL_INVALID_ARGUMENT, "set struct_size to the size of the struct");
  }
  memset((char *)to + header, 0, size - header);
  memcpy((char *)to + header, (const char *)from + header, (size < known ? size : known) - header);
  return UNIPOOL_OK;
}

unipool_status unipool_get_stats(unipool_stats *out, int ordinal) {
  unipool_device *device;
  unipool_scope scope;
  UNIPOOL_TRY(unipool_device_enter(&device, ordinal, &scope));
  size_t free_bytes = 0;
  size_t total = 0;
  CUresult result = unipool_cuda.memory_info(&free_bytes, &total);
  unipool_stats stats = unipool_stats_gather(device);
  unipool_scope_leave(&scope);
  UNIPOOL_TRY(unipool_driver_status(result, "reading the device's free memory"));
  stats.device_free = free_bytes;
  return copy_out(out, &stats, sizeof stats);
}

unipool_status unipool_get_owner_stats(unipool_owner_stats *out, int ordinal, unipool_owner owner) {
  unipool_device *device;
  UNIPOOL_TRY(unipool_owner_check(owner));
  UNIPOOL_TRY(unipool_device_start(&device, ordinal));
  unipool_owner_stats stats = {.name = unipool_owner_name(owner),
                               .allocated = unipool_gauge_read(device, owner),
                               .allocated_peak = device->peaks[owner],
                               .limit = device->owner_limits[owner]};
  return copy_out(out, &stats, sizeof stats);
}

unipool_status unipool_reset_peaks(int ordinal) {
  unipool_device *device;
  unipool_scope scope;
  UNIPOOL_TRY(unipool_device_enter(&device, ordinal, &scope));
  unipool_gauge_reset_peaks(device);
  unipool_status status = unipool_source_reset_peaks(device);
  unipool_scope_leave(&scope);
  return status;
}

uint64_t unipool_adapter_idle_bytes(int ordinal) {
  const unipool_device *device = unipool_device_started(ordinal);
  unipool_scope scope;
  if (!device || unipool_forked || unipool_scope_enter(&scope, device->context)) return 0;
  unipool_totals totals = unipool_source_totals(device);
  unipool_scope_leave(&scope);
  return totals.reserved - totals.used + unipool_cache_bytes(device) + device->orphaned;
}

static void mention(const char *name, uint64_t bytes, int *mentioned) {
  if (bytes)
    unipool_message_append("%s %s %s", (*mentioned)++ ? "," : "", name, UNIPOOL_BYTES(bytes));
}

void unipool_stats_explain_shortage(const unipool_device *device, const unipool_request *request) {
  unipool_stats stats = unipool_stats_gather(device);
  size_t free_bytes = 0;
  size_t total = 0;
  unipool_cuda.memory_info(&free_bytes, &total);
  /* Libraries recognise the first two sentences from PyTorch's message. */
  unipool_message_set(
      "CUDA out of memory. Tried to allocate %s. GPU %d has a total capacity of %s of which %s is "
      "free.",
      UNIPOOL_BYTES(request->size), device->ordinal, UNIPOOL_BYTES(device->total),
      UNIPOOL_BYTES(free_bytes));
  unipool_message_append(" The shared pool holds %s:", UNIPOOL_BYTES(stats.reserved));
  int mentioned = 0;
  for (int owner = 0; owner < unipool_owner_count(); owner++) {
    mention(unipool_owner_name(owner), unipool_gauge_read(device, owner), &mentioned);
  }
  mention(unipool_outsiders().text, stats.outside, &mentioned);
  mention("cached", stats.cached, &mentioned);
  mention("held for graphs or running work", stats.pending, &mentioned);
  mention("idle in pieces too small or still busy", stats.reserved - stats.used, &mentioned);
  unipool_message_append("%s. Contexts, other allocators and other processes hold %s.",
                         mentioned ? "" : " nothing",
                         UNIPOOL_BYTES(excess(device->total, stats.reserved + free_bytes)));
  if (stats.limit) unipool_message_append(" UNIPOOL_LIMIT is %s.", UNIPOOL_BYTES(stats.limit));
  if (stats.spilled)
    unipool_message_append(" %s is spilled to the host.", UNIPOOL_BYTES(stats.spilled));
  uint64_t own_limit = device->owner_limits[request->owner];
  if (own_limit) {
    unipool_message_append(" %s is limited to %s.", unipool_owner_name(request->owner),
                           UNIPOOL_BYTES(own_limit));
  }
}
