/* Each kind of segment has a treap: a tree by size and address, balanced by hashed priorities. */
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

static void count(unipool_free_list *list, const unipool_block *block, uint64_t change) {
  if (block->size == block->segment->size) UNIPOOL_BUMP(list->whole_segments, change);
}

void unipool_list_add(unipool_free_list *list, unipool_block *block) {
  unipool_block_attach(block, UNIPOOL_IDLE);
  unipool_block **at = &list->roots[block->segment->kind];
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
  block->list = list;
  count(list, block, block->size);
}

void unipool_list_remove(unipool_block *block) {
  unipool_block_detach(block, UNIPOOL_IDLE);
  unipool_block **at = &block->list->roots[block->segment->kind];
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
  count(block->list, block, -block->size);
  block->list = NULL;
  block->smaller = block->larger = NULL;
}

unipool_block *unipool_list_after(const unipool_free_list *list, unipool_segment_kind kind,
                                  size_t size, uintptr_t address) {
  unipool_block *best = NULL;
  for (unipool_block *node = list->roots[kind]; node;) {
    bool fits = comes_after(node, size, address);
    if (fits) best = node;
    node = fits ? node->smaller : node->larger;
  }
  return best;
}
