#include "lib/core/policy/host.h"

#include <string.h>

#include "lib/core/base/message.h"
#include "lib/core/base/options.h"
#include "lib/core/base/ram.h"
#include "lib/core/base/trace.h"
#include "lib/core/memory/choice.h"
#include "lib/core/policy/holders.h"
#include "lib/core/policy/stats.h"

/* Older headers lack these. */
enum { NEAREST_NODE = 134, HAS_POOLS_ON_NODES = 142, ON_A_NODE = 3 };

/* As with the driver's own pinned memory. It takes no context. */
static CUresult admit_every_device(CUmemoryPool pool) {
  CUmemAccessDesc access[UNIPOOL_MAX_DEVICES];
  for (int ordinal = 0; ordinal < unipool_cuda.devices; ordinal++) {
    access[ordinal] = (CUmemAccessDesc){{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = ordinal},
                                        CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  }
  return unipool_cuda.pool_set_access(pool, access, (size_t)unipool_cuda.devices);
}

/* NULL where the driver has no pools on the host. */
static CUmemoryPool create_pool(int ordinal) {
  int supported = 0;
  CUmemPoolProps props;
  memset(&props, 0, sizeof props);
  props.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  props.location.type = (CUmemLocationType)ON_A_NODE;
  if (unipool_cuda.device_attribute(&supported, (CUdevice_attribute)HAS_POOLS_ON_NODES, ordinal) ||
      !supported ||
      unipool_cuda.device_attribute(&props.location.id, (CUdevice_attribute)NEAREST_NODE, ordinal))
    return NULL;
  if (props.location.id < 0) props.location.id = 0; /* the machine has no nodes */
  CUmemoryPool pool = NULL;
  if (unipool_cuda.pool_create(&pool, &props)) return NULL;
  if (!admit_every_device(pool)) return pool;
  unipool_cuda.pool_destroy(pool);
  return NULL;
}

unipool_status unipool_host_open(unipool_pool_state *pool) {
  unipool_backing *backing = &pool->backing;
  backing->device = pool->device;
  backing->on_the_host = true;
  backing->total = unipool_ram_total("");
  if (!backing->pool && unipool_has_addresses_for_pools(backing->total))
    backing->pool = create_pool(pool->device->ordinal);
  backing->kind = backing->pool ? UNIPOOL_FROM_POOL : UNIPOOL_FROM_HOST;
  return unipool_host_apply_options(pool);
}

unipool_status unipool_host_apply_options(unipool_pool_state *pool) {
  uint64_t total = pool->backing.total;
  uint64_t limit = unipool_option_bytes(UNIPOOL_OPTION_HOST_LIMIT, total);
  cuuint64_t threshold = unipool_min(total / UNIPOOL_HOST_MOST_IDLE_PART, limit ? limit : total);
  unipool_settings *settings = &pool->settings;
  settings->limit = limit;
  settings->threshold = threshold;
  settings->cache_limit = threshold;
  settings->watched = unipool_trace_is_on();
  CUresult result = unipool_backing_set_threshold(&pool->backing, threshold);
  return unipool_driver_status(result, "setting the host pool's release threshold");
}

void unipool_host_explain_shortage(unipool_pool_state *pool, size_t size) {
  unipool_stats stats = unipool_stats_gather(pool);
  unipool_message_set(
      "CUDA out of memory. Tried to allocate %s of pinned host memory. This process may use %s of "
      "RAM. The pinned pool holds",
      UNIPOOL_BYTES(size), UNIPOOL_BYTES(stats.device_total));
  unipool_stats_mention_parts(pool, &stats);
  if (stats.limit) unipool_message_append(" UNIPOOL_HOST_LIMIT is %s.", UNIPOOL_BYTES(stats.limit));
  unipool_holders_mention(pool);
}
