#include "lib/core/cuda/wait.h"

#include "lib/core/cuda/marker.h"
#include "lib/core/support/clock.h"
#include "lib/core/support/message.h"

typedef struct wait {
  uint64_t devices;
  uint64_t stamp;
  uint64_t start;
  uint64_t deadline;
  uint64_t waited;
  uint64_t passed;
  CUresult result;
} wait;

static _Atomic(unipool_waiter *) waiter;

void unipool_adapter_set_waiter(unipool_waiter *set) { waiter = set; }

static bool has_ended(wait *now) {
  now->result = unipool_marker_await(now->devices, now->waited, &now->passed);
  if (!now->result && now->passed <= now->stamp) now->result = CUDA_ERROR_NOT_READY;
  return now->result != CUDA_ERROR_NOT_READY;
}

static bool step(void *argument) {
  static atomic_bool told;
  wait *now = argument;
  bool in_time = unipool_pause(now->start, now->deadline);
  now->waited = unipool_now() - now->start + 1;
  if (now->waited > UNIPOOL_LONG_WAIT && !atomic_exchange(&told, true)) {
    unipool_warn(
        "a request or a trim has waited %d s for the GPU to finish with freed memory, and goes on "
        "waiting; UNIPOOL_WAIT sets a limit",
        (int)(UNIPOOL_LONG_WAIT / UNIPOOL_SECOND));
  }
  return has_ended(now) || !in_time;
}

unipool_wait_result unipool_wait(uint64_t devices, uint64_t deadline) {
  wait now = {devices, unipool_stamp(), unipool_now(), deadline};
  unipool_waiter *run = waiter;
  bool over = has_ended(&now);
  if (!over && run) return (unipool_wait_result){!run(step, &now), now.result, now.passed};
  while (!over) over = step(&now);
  return (unipool_wait_result){false, now.result, now.passed};
}
