#include "lib/core/sources/confinement.h"

#include "lib/core/cuda/marker.h"

static CUstream stream_of(const unipool_memory *memory, const unipool_confined *confined) {
  return memory->device->private_streams[confined - memory->confined];
}

unipool_confined *unipool_confined_find(unipool_memory *memory,
                                        const struct unipool_free_list *home, uint32_t epoch) {
  for (int index = 0; index < UNIPOOL_PRIVATE_STREAMS; index++) {
    unipool_confined *each = &memory->confined[index];
    if (each->home == home && each->epoch == epoch) return each;
  }
  return NULL;
}

bool unipool_confine(unipool_memory *memory, const unipool_segment *segment, uint64_t freed_at,
                     const struct unipool_free_list *home, uint32_t epoch) {
  unipool_confined *confined = unipool_confined_find(memory, home, epoch);
  if (!confined) confined = unipool_confined_find(memory, NULL, 0);
  if (!confined || (!memory->confining && unipool_memory_allow_reuse(memory, UNIPOOL_NO_REUSE)))
    return false;
  if (!confined->home) {
    *confined = (unipool_confined){home, epoch, .since = unipool_stamp()};
    memory->confining++;
  }
  if (unipool_memory_free(memory, segment, stream_of(memory, confined))) return false;
  confined->freed_at = unipool_max(confined->freed_at, freed_at);
  confined->bytes += segment->size;
  confined->unfinished += segment->size;
  return true;
}

CUresult unipool_confined_take(unipool_memory *memory, unipool_confined *confined,
                               unipool_segment *segment) {
  CUresult result = unipool_memory_allocate(memory, segment, stream_of(memory, confined));
  if (result) return result;
  confined->bytes = unipool_excess(confined->bytes, segment->size);
  confined->unfinished = unipool_excess(confined->unfinished, segment->size);
  confined->least = unipool_min(confined->least, confined->bytes);
  return CUDA_SUCCESS;
}

void unipool_confined_undo(unipool_memory *memory, unipool_confined *confined,
                           const unipool_segment *segment) {
  unipool_memory_free(memory, segment, stream_of(memory, confined));
}

void unipool_confined_release(unipool_memory *memory, unipool_confined *confined) {
  /* The stream runs no work, so this returns at once. */
  if (unipool_cuda.stream_sync(stream_of(memory, confined))) return;
  *confined = (unipool_confined){0};
  if (!--memory->confining) unipool_memory_allow_reuse(memory, UNIPOOL_ANY_REUSE);
}

uint64_t unipool_confined_bytes(const unipool_memory *memory, const unipool_confined *except) {
  uint64_t bytes = 0;
  for (int index = 0; index < UNIPOOL_PRIVATE_STREAMS; index++)
    bytes += &memory->confined[index] == except ? 0 : memory->confined[index].unfinished;
  return bytes;
}
