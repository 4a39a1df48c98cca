#include "lib/features/regions/regions.h"

#include <string.h>

#include "lib/core/api/inspect.h"
#include "lib/core/sources/choice.h"
#include "lib/core/support/message.h"

/* Regions are only ever appended, so readers need no lock. */
static unipool_region regions[UNIPOOL_REGIONS];
static atomic_int last_number;
static pthread_mutex_t adding = PTHREAD_MUTEX_INITIALIZER;

unipool_region *unipool_region_numbered(int number) { return &regions[number]; }

static int find(const char *name) {
  int number = last_number;
  while (number && strcmp(regions[number].name, name) != 0) number--;
  return number;
}

static unipool_status add(int *number, const char *name) {
  if (last_number + 1 == UNIPOOL_REGIONS) {
    return unipool_fail(UNIPOOL_UNSUPPORTED,
                        "no room for another region: there are %d already, so use a name again",
                        UNIPOOL_REGIONS - 1);
  }
  unipool_region *added = &regions[last_number + 1];
  if (!(added->name = strdup(name))) return unipool_fail_host_memory();
  pthread_mutex_init(&added->lock, NULL);
  *number = added->number = last_number + 1;
  last_number++;
  unipool_features.regions.in_use = true;
  return UNIPOOL_OK;
}

unipool_status unipool_adapter_get_region(int *number, const char *name) {
  if (!*name) return unipool_fail(UNIPOOL_INVALID_ARGUMENT, "a region's name cannot be empty");
  if ((*number = find(name))) return UNIPOOL_OK;
  pthread_mutex_lock(&adding);
  unipool_status status = (*number = find(name)) ? UNIPOOL_OK : add(number, name);
  pthread_mutex_unlock(&adding);
  return status;
}

unipool_status unipool_regions_named(const char *name, int *first, int *last) {
  *first = name ? find(name) : 1;
  *last = name ? *first : last_number;
  if (*first) return UNIPOOL_OK;
  unipool_message_set("there is no region \"%.255s\"", name);
  for (int number = 1; number <= last_number; number++)
    unipool_message_append("%s \"%.255s\"", number > 1 ? "," : ", only", regions[number].name);
  return UNIPOOL_INVALID_ARGUMENT;
}

unipool_status unipool_push_region(const char *name) {
  int number = 0;
  if (name) UNIPOOL_TRY(unipool_adapter_get_region(&number, name));
  unipool_features.profiler.push_region(name, number);
  return UNIPOOL_OK;
}

unipool_status unipool_pop_region(void) { return unipool_pop_tag(); }

const volatile bool *unipool_adapter_regions_in_use(void) {
  return (const volatile bool *)&unipool_features.regions.in_use;
}

int unipool_adapter_current_region(unipool_owner owner) {
  if (!UNIPOOL_PEEK(unipool_features.regions.in_use)) return 0;
  return unipool_features.profiler.region_of(unipool_features.profiler.mark(owner));
}

static int of_mark(uint32_t mark) {
  int number = unipool_features.profiler.region_of(mark);
  return regions[number].asleep ? -1 : number;
}

static unipool_status refuse(int number) {
  return unipool_fail(UNIPOOL_ASLEEP, "region \"%.255s\" is asleep: wake it first",
                      regions[number].name);
}

unipool_status unipool_adapter_check_awake(const void *address) {
  int sleeper = last_number;
  while (sleeper && !regions[sleeper].asleep) sleeper--;
  unipool_block *block = sleeper ? unipool_claim_around(address) : NULL;
  if (!block) return UNIPOOL_OK;
  int number = block->segment->region;
  unipool_block_publish(block);
  return regions[number].asleep ? refuse(number) : UNIPOOL_OK;
}

static unipool_status prepare(unipool_pool_state *pool, unipool_owner owner, int *number) {
  *number = unipool_adapter_current_region(owner);
  if (regions[*number].asleep) return refuse(*number);
  if (*number <= pool->memory.last_region) return UNIPOOL_OK;
  unipool_slow_path_lock(pool);
  CUresult result = unipool_memory_add_regions(&pool->memory, *number);
  unipool_slow_path_unlock(pool);
  if (result != CUDA_ERROR_NOT_SUPPORTED) return unipool_driver_status(result, "adding a region");
  return unipool_fail(UNIPOOL_UNSUPPORTED, "device %d cannot map pages, which a region needs",
                      pool->device->ordinal);
}

__attribute__((constructor)) static void register_feature(void) {
  unipool_features.regions.of_mark = of_mark;
  unipool_features.regions.prepare = prepare;
  unipool_features.regions.refuse = refuse;
}
