#include "lib/core/sources/confinement.h"

#include "lib/core/cuda/marker.h"

static CUstream stream_of(const unipool_backing *backing, const unipool_confined *confined) {
  return backing->device->private_streams[confined - backing->confined];
}

unipool_confined *unipool_confined_find(unipool_backing *backing, const struct unipool_shelf *home,
                                        uint32_t epoch) {
  for (int index = 0; index < UNIPOOL_PRIVATE_STREAMS; index++) {
    unipool_confined *each = &backing->confined[index];
    if (each->home == home && each->epoch == epoch) return each;
  }
  return NULL;
}

bool unipool_confine(unipool_backing *backing, const unipool_chunk *chunk, uint64_t freed_at,
                     const struct unipool_shelf *home, uint32_t epoch) {
  unipool_confined *confined = unipool_confined_find(backing, home, epoch);
  if (!confined) confined = unipool_confined_find(backing, NULL, 0);
  if (!confined || (!backing->confining && unipool_backing_allow_reuse(backing, UNIPOOL_NO_REUSE)))
    return false;
  if (!confined->home) {
    *confined = (unipool_confined){home, epoch, .since = unipool_stamp()};
    backing->confining++;
  }
  if (unipool_backing_give(backing, chunk, stream_of(backing, confined))) return false;
  confined->freed_at = unipool_max(confined->freed_at, freed_at);
  confined->bytes += chunk->size;
  confined->unfinished += chunk->size;
  return true;
}

CUresult unipool_confined_take(unipool_backing *backing, unipool_confined *confined,
                               unipool_chunk *chunk) {
  CUresult result = unipool_backing_take(backing, chunk, stream_of(backing, confined));
  if (result) return result;
  confined->bytes = unipool_excess(confined->bytes, chunk->size);
  confined->unfinished = unipool_excess(confined->unfinished, chunk->size);
  confined->least = unipool_min(confined->least, confined->bytes);
  return CUDA_SUCCESS;
}

void unipool_confined_undo(unipool_backing *backing, unipool_confined *confined,
                           const unipool_chunk *chunk) {
  unipool_backing_give(backing, chunk, stream_of(backing, confined));
}

void unipool_confined_release(unipool_backing *backing, unipool_confined *confined) {
  /* The stream runs no work, so this returns at once. */
  if (unipool_cuda.stream_sync(stream_of(backing, confined))) return;
  *confined = (unipool_confined){0};
  if (!--backing->confining) unipool_backing_allow_reuse(backing, UNIPOOL_ANY_REUSE);
}

uint64_t unipool_confined_bytes(const unipool_backing *backing, const unipool_confined *except) {
  uint64_t bytes = 0;
  for (int index = 0; index < UNIPOOL_PRIVATE_STREAMS; index++)
    bytes += &backing->confined[index] == except ? 0 : backing->confined[index].unfinished;
  return bytes;
}
