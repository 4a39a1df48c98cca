#include "lib/core/sources/confinement.h"

#include "lib/core/cuda/marker.h"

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
  if (!confined) return false;
  if (segment->source == &unipool_pool_source && !memory->reuse_is_off) {
    if (unipool_memory_allow_reuse(memory, UNIPOOL_NO_REUSE)) return false;
    memory->reuse_is_off = true;
  }
  if (!confined->home) {
    *confined = (unipool_confined){home, epoch, .since = unipool_stamp()};
    memory->confining++;
  }
  confined->freed_at = unipool_max(confined->freed_at, freed_at);
  if (unipool_memory_free(memory, segment, unipool_confined_stream(memory, confined))) return false;
  confined->bytes += segment->size;
  confined->unfinished += segment->size;
  return true;
}

CUstream unipool_confined_stream(const unipool_memory *memory, const unipool_confined *confined) {
  return confined ? memory->device->private_streams[confined - memory->confined]
                  : memory->device->own_stream;
}

void unipool_confined_note_taken(unipool_confined *confined, size_t size) {
  confined->bytes = unipool_excess(confined->bytes, size);
  confined->unfinished = unipool_excess(confined->unfinished, size);
  confined->least = unipool_min(confined->least, confined->bytes);
}

void unipool_confined_release(unipool_memory *memory, unipool_confined *confined, uint64_t before) {
  unipool_mapped_release(&memory->pages, (int)(confined - memory->confined), before);
  /* The stream runs no work, so synchronizing it returns at once. */
  if (confined->freed_at >= before ||
      (memory->reuse_is_off && unipool_cuda.stream_sync(unipool_confined_stream(memory, confined))))
    return;
  *confined = (unipool_confined){0};
  if (--memory->confining || !memory->reuse_is_off) return;
  memory->reuse_is_off = false;
  unipool_memory_allow_reuse(memory, UNIPOOL_ANY_REUSE);
}

uint64_t unipool_confined_growth(const unipool_memory *memory, unipool_totals totals,
                                 const unipool_segment *segment, const unipool_confined *own) {
  uint64_t withheld = 0;
  for (int index = 0; index < UNIPOOL_PRIVATE_STREAMS; index++)
    withheld += &memory->confined[index] == own ? 0 : memory->confined[index].unfinished;
  unipool_totals regions = unipool_memory_in_regions(memory);
  withheld += regions.reserved - regions.used;
  if (!segment->region && !unipool_memory_is_mapped(memory))
    return unipool_excess(segment->size, unipool_excess(totals.reserved - totals.used, withheld));
  const unipool_pages *pages = unipool_memory_pages(memory, segment->region);
  int stream = own ? (int)(own - memory->confined) : UNIPOOL_ANY_STREAM;
  return unipool_excess(unipool_mapped_growth(pages, segment->size, stream),
                        unipool_memory_idle_in_pools(memory));
}
