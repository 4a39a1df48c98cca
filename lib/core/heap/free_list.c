/* Each tier is a treap: a search tree by size and address, kept shallow by hashed priorities. */
#include "lib/core/heap/free_list.h"

static bool comes_after(const unipool_block *block, size_t size, uintptr_t address) {
  return block->size != size ? block->size > size : unipool_block_address(block) > address;
}

static unipool_block **side_for(unipool_block *node, const unipool_block *block) {
  return comes_after(node, block->size, unipool_block_address(block)) ? &node->smaller
                                                                      : &node->larger;
}

static uint64_t priority(const unipool_block *block) {
  uint64_t mixed = unipool_hash((uintptr_t)block, 64);
  return unipool_hash(mixed ^ mixed >> 32, 32);
}

static void count(unipool_shelf *shelf, const unipool_block *block, uint64_t change) {
  if (block->size == block->chunk->size) UNIPOOL_BUMP(shelf->whole_chunks, change);
}

void unipool_shelf_add(unipool_shelf *shelf, unipool_block *block) {
  unipool_block_put(block, UNIPOOL_IDLE);
  unipool_block **at = &shelf->roots[block->chunk->tier];
  while (*at && priority(*at) > priority(block)) at = side_for(*at, block);
  unipool_block **smaller = &block->smaller;
  unipool_block **larger = &block->larger;
  for (unipool_block *rest = *at; rest;) {
    unipool_block **onward = side_for(rest, block);
    if (onward == &rest->larger) {
      *smaller = rest;
      smaller = onward;
    } else {
      *larger = rest;
      larger = onward;
    }
    rest = *onward;
  }
  *smaller = *larger = NULL;
  *at = block;
  block->shelf = shelf;
  count(shelf, block, block->size);
}

void unipool_shelf_remove(unipool_block *block) {
  unipool_block_pick_up(block, UNIPOOL_IDLE);
  unipool_block **at = &block->shelf->roots[block->chunk->tier];
  while (*at != block) at = side_for(*at, block);
  unipool_block *smaller = block->smaller;
  unipool_block *larger = block->larger;
  while (smaller && larger) {
    if (priority(smaller) > priority(larger)) {
      *at = smaller;
      at = &smaller->larger;
      smaller = *at;
    } else {
      *at = larger;
      at = &larger->smaller;
      larger = *at;
    }
  }
  *at = smaller ? smaller : larger;
  count(block->shelf, block, -block->size);
  block->shelf = NULL;
  block->smaller = block->larger = NULL;
}

unipool_block *unipool_shelf_after(const unipool_shelf *shelf, unipool_tier tier, size_t size,
                                   uintptr_t address) {
  unipool_block *best = NULL;
  for (unipool_block *node = shelf->roots[tier]; node;) {
    bool fits = comes_after(node, size, address);
    if (fits) best = node;
    node = fits ? node->smaller : node->larger;
  }
  return best;
}
