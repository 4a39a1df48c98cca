/* Hooks for CUDAPluggableAllocator. Their signatures carry neither errors nor the current stream,
 * so they look up three functions in the PyTorch that calls them. */
#include <dlfcn.h>
#include <pthread.h>
#include <string.h>
#include <unipool/hooks.h>

#include "lib/core/adapter.h"
#include "lib/core/support/message.h"

/* The layout of c10::cuda::CUDAStream. */
typedef struct torch_stream {
  int8_t type;
  int8_t device;
  int64_t id;
} torch_stream;

static struct {
  void (*check_fail)(const char *function, const char *file, uint32_t line, const char *message);
  torch_stream (*current_stream)(int8_t device);
  unipool_stream (*handle_of)(const torch_stream *);
  unipool_owner owner;
} torch;

static pthread_once_t once = PTHREAD_ONCE_INIT;

static void look_up(void *function, const char *library, const char *symbol) {
  void *loaded = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  void *address = loaded ? dlsym(loaded, symbol) : NULL;
  memcpy(function, &address, sizeof address);
}

static void find_torch(void) {
  look_up(&torch.check_fail, "libc10.so", "_ZN3c106detail14torchCheckFailEPKcS2_jS2_");
  look_up(&torch.handle_of, "libc10_cuda.so", "_ZNK3c104cuda10CUDAStream6streamEv");
  if (torch.handle_of) {
    look_up(&torch.current_stream, "libc10_cuda.so", "_ZN3c104cuda20getCurrentCUDAStreamEa");
  }
  if (unipool_get_owner(&torch.owner, "torch")) torch.owner = 0;
}

/* The exception passes through this frame, which holds no lock. */
static void raise_last_error(const char *function) {
  if (torch.check_fail) torch.check_fail(function, "unipool", 0, unipool_last_error());
  unipool_warn("%s", unipool_last_error());
}

/* PyTorch never destroys its own streams. One made elsewhere has its handle as its id. */
static unipool_lifetime lifetime_of(unipool_stream stream, int device) {
  if (!torch.current_stream) return UNIPOOL_STREAM_MAY_DIE;
  torch_stream current = torch.current_stream((int8_t)device);
  bool is_own = torch.handle_of(&current) == stream && current.id != (intptr_t)stream;
  return is_own ? UNIPOOL_STREAM_PERMANENT : UNIPOOL_STREAM_MAY_DIE;
}

void *unipool_torch_alloc(size_t size, int device, unipool_stream stream) {
  if (!size) return NULL;
  pthread_once(&once, find_torch);
  void *ptr = NULL;
  unipool_request request = {size, device, stream, lifetime_of(stream, device), torch.owner, false};
  if (unipool_adapter_alloc(&ptr, &request)) raise_last_error(__func__);
  return ptr;
}

/* The stream that PyTorch passes may be stale or destroyed. The current one shows
 * whether the block is being dropped during a capture. */
void unipool_torch_free(void *ptr, size_t size, int device, unipool_stream stream) {
  (void)size;
  (void)device;
  pthread_once(&once, find_torch);
  unipool_block_info block;
  unipool_lifetime lifetime = UNIPOOL_STREAM_MAY_DIE;
  stream = UNIPOOL_NO_STREAM;
  if (torch.current_stream && unipool_adapter_find(ptr, &block)) {
    torch_stream current = torch.current_stream((int8_t)block.device);
    stream = torch.handle_of(&current);
    lifetime = lifetime_of(stream, block.device);
  }
  if (unipool_adapter_drop(ptr, stream, lifetime, NULL)) unipool_warn("%s", unipool_last_error());
}

void unipool_torch_record_stream(void *ptr, unipool_stream stream) {
  pthread_once(&once, find_torch);
  unipool_status status =
      unipool_adapter_record(ptr, stream, UNIPOOL_ALL_DEVICES, UNIPOOL_STREAM_OUTLIVES_BLOCK);
  if (status && status != UNIPOOL_INVALID_POINTER) raise_last_error(__func__);
}
