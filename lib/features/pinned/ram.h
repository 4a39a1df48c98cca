/* How much memory the machine has for this process. */
#ifndef UNIPOOL_FEATURES_PINNED_RAM_H_
#define UNIPOOL_FEATURES_PINNED_RAM_H_

#include <stdint.h>

/* The machine's, or the lowest limit of the process's control groups. `root` is "" but in tests. */
uint64_t unipool_ram_total(const char *root);

#endif /* UNIPOOL_FEATURES_PINNED_RAM_H_ */
