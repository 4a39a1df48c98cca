/* Finds a live block by its address, usually with no lock. */
#ifndef UNIPOOL_CORE_HEAP_TABLE_H_
#define UNIPOOL_CORE_HEAP_TABLE_H_

#include "lib/core/heap/blocks.h"

/* Detaches the live block at `ptr`, or returns NULL. It waits for another thread's claim to end. */
unipool_block *unipool_table_claim(const void *ptr);
unipool_block *unipool_table_claim_on_host(const void *ptr);

/* For a forked child, whose parent locked the table across the fork. */
bool unipool_table_contains(const void *ptr);
void unipool_table_lock(void);
void unipool_table_unlock(void);

/* The status and message for a pointer that could not be claimed. */
unipool_status unipool_table_refuse(const void *ptr, const char *action);

/* A block is in the table from when it leaves a free list until it is freed to anywhere but a bin.
 * Its record must never be freed, since readers hold no lock. */
void unipool_table_add(unipool_block *block);
void unipool_table_remove(unipool_block *block);

#endif /* UNIPOOL_CORE_HEAP_TABLE_H_ */
