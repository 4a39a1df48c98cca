#include <inttypes.h>
#include <stdio.h>
#include <unipool/unipool.h>

int main(void) {
  unipool_stream stream = NULL; /* or any cudaStream_t */
  unipool_stats stats = {.struct_size = sizeof stats};
  void *buffer = NULL;

  if (unipool_alloc(&buffer, 1 << 20, 0, stream) || unipool_get_stats(&stats, 0)) {
    fprintf(stderr, "%s\n", unipool_last_error());
    return 1;
  }
  /* Launch kernels that use `buffer` on `stream` here. The free needs no wait for them. */
  printf("%" PRIu64 " bytes allocated, %" PRIu64 " reserved\n", stats.allocated, stats.reserved);
  return (int)unipool_free(buffer, stream);
}
