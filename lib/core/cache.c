#include "lib/core/cache.h"

#include "lib/core/fence.h"
#include "lib/core/options.h"

enum { GRANTS_PER_BOUND = 64, REFUSALS_PER_SWEEP = 256, CLASSES_PER_EIGHTH = 4 };

uint64_t unipool_cache_bytes(const unipool_device *device) {
  uint64_t sum = 0;
  for (int index = 0, count = device->lanes_in_use; index < count; index++) {
    sum += UNIPOOL_PEEK(device->lanes[index].cached);
  }
  return sum;
}

bool unipool_cache_admits(const unipool_device *device, size_t size) {
  return size <= device->cache_limit / (size > UNIPOOL_LARGEST_CLASS ? 2 : 1);
}

unipool_block **unipool_cache_find_larger(unipool_lane *lane, int bin, size_t rounded) {
  for (int larger = bin + 1; larger <= bin + CLASSES_PER_EIGHTH && larger < UNIPOOL_LARGE_BIN;
       larger++) {
    const unipool_block *block = lane->bins[larger];
    if (block && block->size <= rounded + rounded / 8) return &lane->bins[larger];
  }
  return NULL;
}

static void return_spare_allowance(unipool_device *device, unipool_lane *lane) {
  device->granted -= lane->allowance - UNIPOOL_PEEK(lane->cached);
  lane->allowance = UNIPOOL_PEEK(lane->cached);
}

/* Allowance comes in large steps, so that the shared sum is seldom written. */
static void raise_allowance(unipool_device *device, unipool_lane *lane, size_t size) {
  uint64_t limit = device->cache_limit;
  uint64_t granted = device->granted;
  while (granted + size <= limit) {
    uint64_t step = size + limit / GRANTS_PER_BOUND;
    if (granted + step > limit) step = size;
    if (atomic_compare_exchange_weak(&device->granted, &granted, granted + step)) {
      lane->allowance += step;
      return;
    }
  }
}

static void evict_bin(unipool_lane *lane, int bin, unipool_eviction *evicted) {
  while (lane->bins[bin]) {
    unipool_block *block = lane->bins[bin];
    lane->bins[bin] = block->next;
    block->next = evicted->blocks;
    evicted->blocks = block;
    UNIPOOL_BUMP(lane->cached, -block->size);
  }
}

static unipool_eviction no_blocks_from(const unipool_lane *lane, const unipool_binding *own) {
  bool in_hand = own && own->lane == lane && own->epoch == lane->epoch;
  return (unipool_eviction){NULL, in_hand || lane->kept ? lane->stream : UNIPOOL_NO_STREAM};
}

unipool_eviction unipool_cache_evict(unipool_device *device, unipool_lane *lane,
                                     const unipool_binding *own) {
  unipool_eviction evicted = no_blocks_from(lane, own);
  for (int bin = 0; bin < UNIPOOL_BINS && UNIPOOL_PEEK(lane->cached); bin++) {
    evict_bin(lane, bin, &evicted);
  }
  return_spare_allowance(device, lane);
  return evicted;
}

void unipool_cache_give_back(unipool_device *device, unipool_eviction evicted) {
  unipool_capturing capturing = UNIPOOL_BARRED;
  if (evicted.blocks && evicted.stream != UNIPOOL_NO_STREAM) {
    unipool_stream_capturing(evicted.stream, &capturing);
  }
  for (unipool_block *block = evicted.blocks, *next; block; block = next) {
    next = block->next;
    unipool_fence_release(device, block, capturing ? UNIPOOL_NO_STREAM : evicted.stream);
  }
}

/* Frees the bound of what is no longer asked for: in the caller's lane by size, and in the others
 * as a whole. */
static void sweep(unipool_device *device, const unipool_binding *own) {
  for (int index = 0, count = device->lanes_in_use; index < count; index++) {
    unipool_lane *lane = &device->lanes[index];
    unipool_lane_lock(lane);
    unipool_eviction evicted = no_blocks_from(lane, own);
    for (int bin = 0; bin < UNIPOOL_BINS && lane->allowance; bin++) {
      if (lane == own->lane ? !lane->wanted[bin] : !lane->active) evict_bin(lane, bin, &evicted);
      lane->wanted[bin] &= lane != own->lane;
    }
    lane->active = false;
    return_spare_allowance(device, lane);
    unipool_lane_unlock(lane);
    unipool_cache_give_back(device, evicted);
  }
}

/* Under the lane's lock. The event lets idle release wait for this free without the stream. */
static void mark_last_free(unipool_lane *lane, unipool_stream stream) {
  if (!lane->last_free) unipool_cuda.event_create(&lane->last_free, CU_EVENT_DISABLE_TIMING);
  lane->covered = lane->last_free && !unipool_cuda.event_record(lane->last_free, stream);
}

void unipool_cache_offer(unipool_device *device, unipool_block *block, unipool_stream stream) {
  unipool_lane *lane = block->lane;
  unipool_binding own = {.lane = lane, .epoch = block->epoch, .stream = stream};
  bool marks = unipool_option_value(UNIPOOL_OPTION_IDLE_RELEASE) != 0;
  bool cached = false;
  bool sweeps = false;

  unipool_lane_lock(lane);
  if (own.epoch == lane->epoch && block->bin < UNIPOOL_BINS) {
    cached = unipool_cache_put(lane, block);
    if (!cached) {
      raise_allowance(device, lane, block->size);
      cached = unipool_cache_put(lane, block);
    }
    if (!cached) {
      lane->refused += block->size + device->cache_limit / REFUSALS_PER_SWEEP;
      sweeps = lane->refused > device->cache_limit;
      if (sweeps) lane->refused = 0;
    }
    if (cached && marks) mark_last_free(lane, stream);
  }
  unipool_lane_unlock(lane);
  if (cached) return;

  unipool_fence_release(device, block, stream);
  if (sweeps) sweep(device, &own);
  if (marks) {
    unipool_lane_lock(lane);
    if (own.epoch == lane->epoch) mark_last_free(lane, stream);
    unipool_lane_unlock(lane);
  }
}

void unipool_cache_empty(unipool_device *device, const unipool_binding *own, unipool_reach reach) {
  for (int index = 0, count = device->lanes_in_use; index < count; index++) {
    unipool_lane *lane = &device->lanes[index];
    unipool_lane_lock(lane);
    unipool_eviction evicted = no_blocks_from(lane, own);
    if (reach == UNIPOOL_EVERY_LANE || evicted.stream != UNIPOOL_NO_STREAM) {
      evicted = unipool_cache_evict(device, lane, own);
    }
    unipool_lane_unlock(lane);
    unipool_cache_give_back(device, evicted);
  }
}

void unipool_cache_drop_large(unipool_device *device, const unipool_binding *own) {
  unipool_lane_lock(own->lane);
  unipool_eviction evicted = no_blocks_from(own->lane, own);
  if (evicted.stream != UNIPOOL_NO_STREAM) evict_bin(own->lane, UNIPOOL_LARGE_BIN, &evicted);
  unipool_lane_unlock(own->lane);
  unipool_cache_give_back(device, evicted);
}

bool unipool_cache_empty_quietly(unipool_device *device) {
  bool finished = true;
  for (int index = 0, count = device->lanes_in_use; index < count; index++) {
    unipool_lane *lane = &device->lanes[index];
    unipool_eviction evicted = {0};
    unipool_lane_lock(lane);
    if (lane->covered) {
      if (unipool_cuda.event_query(lane->last_free) ||
          unipool_cuda.stream_wait(device->drain, lane->last_free, 0)) {
        finished = false;
      } else {
        evicted = unipool_cache_evict(device, lane, NULL);
      }
    }
    unipool_lane_unlock(lane);
    evicted.stream = device->drain;
    unipool_cache_give_back(device, evicted);
  }
  return finished;
}
