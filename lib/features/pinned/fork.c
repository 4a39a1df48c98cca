/* Gives a forked child its own copy of the host pool's live blocks. The driver maps pinned memory
 * shared, so that each process would otherwise see the other's writes. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "lib/core/heap/table.h"
#include "lib/core/policy/pool.h"
#include "lib/core/support/message.h"

typedef struct copy {
  struct copy *next;
  const unipool_segment *segment;
  uintptr_t start;
  uintptr_t end;
  void *pages;
} copy;

static _Thread_local copy *copies;

static void fill(copy *last) {
  if (!last || last->pages) return;
  size_t size = last->end - last->start;
  last->pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (last->pages != MAP_FAILED) memcpy(last->pages, (void *)last->start, size);
}

/* One copy runs from a segment's first live block to its last. */
static void include(const unipool_block *block, void *complete) {
  uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
  uintptr_t address = unipool_block_address(block);
  if (unipool_block_is_live(block)) {
    if (!copies || copies->segment != block->segment) {
      copy *added = malloc(sizeof *added);
      *(bool *)complete &= added != NULL;
      if (!added) return;
      *added = (copy){copies, block->segment, address / page * page};
      copies = added;
    }
    copies->end = unipool_round_up(address + block->size, page);
  }
  if (!block->after) fill(copies);
}

static void before_fork(void) {
  bool complete = true;
  if (unipool_host_pool && !unipool_forked)
    unipool_heap_visit(&unipool_host_pool->heap, include, &complete);
  for (const copy *each = copies; each; each = each->next) complete &= each->pages != MAP_FAILED;
  if (!complete) unipool_warn("no room to copy pinned memory, so a forked child shares some of it");
  unipool_table_lock();
}

static void finish(bool in_child) {
  unipool_table_unlock();
  for (copy *each; (each = copies); free(each)) {
    size_t size = each->end - each->start;
    copies = each->next;
    if (each->pages == MAP_FAILED) continue;
    if (in_child) {
      mremap(each->pages, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, (void *)each->start);
    } else {
      munmap(each->pages, size);
    }
  }
}

static void in_parent(void) { finish(false); }
static void in_child(void) { finish(true); }

unipool_status unipool_adapter_host_copy_for_children(void) {
  static atomic_bool asked;
  if (atomic_exchange(&asked, true) || !pthread_atfork(before_fork, in_parent, in_child))
    return UNIPOOL_OK;
  return unipool_fail_host_memory();
}

bool unipool_adapter_inherited(const void *ptr) {
  return UNIPOOL_PEEK(unipool_forked) && unipool_table_contains(ptr);
}
