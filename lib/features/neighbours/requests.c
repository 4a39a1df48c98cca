/* Decides when to ask the neighbours for their idle memory. See docs/reference/neighbours.md. */
#include "lib/core/policy/features.h"
#include "lib/core/policy/release.h"
#include "lib/core/support/clock.h"
#include "lib/core/support/message.h"
#include "lib/core/support/options.h"
#include "lib/features/neighbours/call.h"
#include "lib/features/neighbours/listener.h"
#include "lib/features/neighbours/mention.h"

/* A neighbour that runs answers within this, even on a crowded host. */
#define SHORTEST_TIMEOUT (100 * UNIPOOL_MILLISECOND)

/* After the first, failed waits take at most this part of the time. So a program that often fails
 * or spills is not slowed by a stopped or busy neighbour. */
enum { WAITING_PART = 50 };

/* On a small device, a starting process asks for this part instead of UNIPOOL_ROOM_TO_START. */
enum { START_PART = 16 };

/* The budget for waiting grows from this time on. */
static _Atomic int64_t spent_until = INT64_MIN / 2;

static uint64_t wait_budget(void) {
  int64_t earned = ((int64_t)unipool_now() - spent_until) / WAITING_PART;
  return earned > 0 ? unipool_min((uint64_t)earned, UNIPOOL_NEIGHBOURS_TIMEOUT) : 0;
}

static uint64_t spare_of(const unipool_neighbour *neighbour) {
  bool may_give = neighbour->state == UNIPOOL_COUNTED || neighbour->state == UNIPOOL_TRIMMING;
  return may_give && !neighbour->report.refuses ? unipool_report_spare(&neighbour->report) : 0;
}

static uint64_t given_in(const unipool_call *call) {
  uint64_t given = 0;
  for (int index = 0; index < call->count; index++) given += call->neighbours[index].given;
  return given;
}

/* The granules at the ends of a segment may be in the pool already. */
static void trim_if_enough(unipool_call *call, uint64_t missing, uint64_t reply_by) {
  uint64_t spare = 2 * UNIPOOL_GRANULE;
  for (int index = 0; index < call->count; index++) spare += spare_of(&call->neighbours[index]);
  for (int index = 0; index < call->count && spare >= missing; index++) {
    const unipool_neighbour *neighbour = &call->neighbours[index];
    if (neighbour->state == UNIPOOL_COUNTED && spare_of(neighbour) >= UNIPOOL_GRANULE)
      unipool_call_trim(call, index, UNIPOOL_TRIM_IF_WILLING, reply_by);
  }
}

static uint64_t answer_deadline(void) {
  return unipool_deadline(unipool_max(wait_budget(), SHORTEST_TIMEOUT));
}

static void note_failed_wait(uint64_t start) {
  uint64_t now = unipool_now();
  spent_until = (int64_t)now - (int64_t)unipool_excess(wait_budget(), now - start) * WAITING_PART;
}

static void begin(unipool_neighbour_request *request) {
  request->reply_by = answer_deadline();
  request->deadline = unipool_deadline(UNIPOOL_LONGEST_CALL);
}

/* With no `memory` there is no context to read free memory in, so it counts what was trimmed. */
static bool ask(int ordinal, const unipool_memory *memory, uint64_t size,
                unipool_neighbour_request *request) {
  if (request->over) return false;
  /* The driver rounds up, and needs a little for its page tables. */
  uint64_t wanted = unipool_round_up(size, UNIPOOL_GRANULE) + UNIPOOL_GRANULE;
  uint64_t room = memory ? unipool_memory_room(memory) : 0;
  if (room >= wanted) return true; /* another process may just have trimmed */
  if (!request->deadline) begin(request);
  uint64_t start = unipool_now();
  unipool_call *call = unipool_call_open(ordinal);
  if (!call) return false;
  for (bool goes_on = true; goes_on && room < wanted;) {
    trim_if_enough(call, memory ? unipool_excess(size, room) : 0, request->reply_by);
    goes_on = unipool_call_receive(call, request->reply_by, request->deadline);
    room = memory ? unipool_memory_room(memory) : given_in(call);
  }
  bool helped = room >= wanted || given_in(call);
  unipool_call_close(call);
  request->helped |= helped;
  request->over = room < wanted;
  if (request->over) note_failed_wait(start);
  return helped;
}

/* Whether this process asks, and it is the device rather than the limit that `size` would pass. */
static bool could_help(const unipool_pool_state *pool, uint64_t size) {
  if (!unipool_option_value(UNIPOOL_OPTION_NEIGHBOURS) || pool->memory.managed) return false;
  uint64_t limit = pool->settings.limit;
  uint64_t used = unipool_memory_totals(&pool->memory).used;
  uint64_t most = limit ? unipool_min(limit, pool->device->total) : pool->device->total;
  return size <= unipool_excess(most, unipool_excess(used, unipool_pool_idle(pool)));
}

static void mention_all(int ordinal, bool asks, bool has_context) {
  unipool_call *call = asks ? unipool_call_open(ordinal) : NULL;
  for (uint64_t deadline = unipool_deadline(SHORTEST_TIMEOUT);
       call && unipool_call_receive(call, deadline, 0);) {
  }
  unipool_mention_processes(ordinal, call, has_context);
  if (call) unipool_call_close(call);
}

/* The libraries that a program starts next take plain memory, and cannot ask for it. */
static bool make_room(const unipool_pool_state *pool, int ordinal,
                      unipool_neighbour_request *request) {
  if (!pool) {
    bool asks = unipool_option_value(UNIPOOL_OPTION_NEIGHBOURS);
    if (asks && ask(ordinal, NULL, UNIPOOL_ROOM_TO_START, request)) return true;
    unipool_message_append("."); /* after the driver's error */
    mention_all(ordinal, asks, false);
    return false;
  }
  uint64_t total = pool->device->total;
  uint64_t reserve = unipool_option_bytes(UNIPOOL_OPTION_RESERVE, total);
  uint64_t size = unipool_max(reserve, unipool_min(UNIPOOL_ROOM_TO_START, total / START_PART));
  return could_help(pool, reserve) && ask(ordinal, &pool->memory, size, request);
}

/* Our own idle memory goes first, and with it what a failed try has left reserved. */
static bool reclaim(unipool_pool_state *pool, size_t size, unipool_neighbour_request *request) {
  if (request->over || !could_help(pool, size)) return false;
  unipool_trim_to(pool, 0);
  return ask(pool->device->ordinal, &pool->memory, size, request);
}

/* Waits a bounded time for the device's turn. Returns a socket whose close ends it, or -1. */
static int await_turn(const unipool_pool_state *pool, unipool_neighbour_request *request) {
  uint64_t start = unipool_now();
  uint64_t deadline = request->gave_up_on_turn ? 0 : answer_deadline();
  int turn;
  while (!unipool_turn_take(pool->device->ordinal, &turn)) {
    if (unipool_pause(start, deadline)) continue;
    request->gave_up_on_turn = true;
    note_failed_wait(start);
    break;
  }
  return turn;
}

/* A last try maps all that it can, and keeps it if it fails. Two at once could each get half of the
 * device and both fail, so processes take turns, and one that fails leaves the next the whole. */
static unipool_status last_try(unipool_pool_state *pool, size_t size,
                               unipool_neighbour_request *request, unipool_retry *retry,
                               void *argument) {
  if (pool->memory.on_the_host || !could_help(pool, size))
    return retry(pool, UNIPOOL_LAST_TRY, argument);
  int turn = await_turn(pool, request);
  unipool_status status = retry(pool, UNIPOOL_LAST_TRY, argument);
  if (status == UNIPOOL_OUT_OF_MEMORY) unipool_trim_to(pool, 0);
  unipool_socket_close(turn);
  return status;
}

static bool limit_comes_first(const unipool_pool_state *pool) {
  uint64_t limit = pool->settings.limit;
  return limit && limit <= unipool_memory_totals(&pool->memory).reserved +
                               unipool_memory_room(&pool->memory);
}

static void explain(const unipool_pool_state *pool) {
  mention_all(pool->device->ordinal, could_help(pool, 0) && !limit_comes_first(pool), true);
}

__attribute__((constructor)) static void register_feature(void) {
  unipool_features.neighbours.make_room = make_room;
  unipool_features.neighbours.apply_options = unipool_listener_start;
  unipool_features.neighbours.reclaim = reclaim;
  unipool_features.neighbours.last_try = last_try;
  unipool_features.neighbours.explain = explain;
}
