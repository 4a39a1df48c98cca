/* Changing options while devices are in use. */
#include "lib/core/support/options.h"
#include "lib/core/api/start.h"
#include "lib/core/policy/pool.h"
#include "lib/core/policy/release.h"
#include "lib/core/support/message.h"

static unipool_status reapply(int ordinal, unipool_option changed) {
  unipool_pool_state *pool;
  unipool_scope scope;
  UNIPOOL_TRY(unipool_start_and_enter(&pool, ordinal, &scope));
  uint64_t old_cache_limit = pool->settings.cache_limit;
  uint64_t old_limit = pool->settings.limit - 1; /* none is the largest */
  unipool_status status = unipool_apply_options(pool);
  if (!status && changed == UNIPOOL_OPTION_RESERVE && ordinal != UNIPOOL_HOST)
    status = unipool_settings_reserve(pool);
  /* What is cached already would escape a lower bound or limit. */
  if (pool->settings.cache_limit < old_cache_limit || pool->settings.limit - 1 < old_limit) {
    unipool_release_finished(pool);
    unipool_release_over_bound(pool, true);
  }
  unipool_scope_leave(&scope);
  return status;
}

unipool_status unipool_adapter_restore_policy(int ordinal) {
  return reapply(ordinal, UNIPOOL_OPTION_RELEASE_THRESHOLD);
}

unipool_status unipool_set_option(const char *name, const char *value) {
  unipool_option option;
  char before[UNIPOOL_OPTION_CAPACITY];
  if (unipool_get_option(name, before, sizeof before)) before[0] = '\0';
  UNIPOOL_TRY(unipool_option_store(name, value, &option));
  unipool_status status = option == UNIPOOL_OPTION_TRACE ? unipool_start_trace() : UNIPOOL_OK;
  for (int ordinal = UNIPOOL_HOST; ordinal < UNIPOOL_MAX_DEVICES && !status && !unipool_forked;
       ordinal = unipool_next_number(ordinal)) {
    if (unipool_pool_numbered(ordinal)) status = reapply(ordinal, option);
  }
  if (!status) return UNIPOOL_OK;
  unipool_option_store(name, before, &option);
  for (int ordinal = UNIPOOL_HOST; ordinal < UNIPOOL_MAX_DEVICES;
       ordinal = unipool_next_number(ordinal)) {
    if (unipool_pool_numbered(ordinal)) unipool_adapter_restore_policy(ordinal);
  }
  return status;
}

unipool_status unipool_adapter_limit_owner(int ordinal, unipool_owner owner, uint64_t limit) {
  unipool_pool_state *pool;
  UNIPOOL_TRY(unipool_start(&pool, ordinal));
  pool->counters.limits[owner] = limit;
  return UNIPOOL_OK;
}
