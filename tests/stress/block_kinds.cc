#include "tests/stress/block_kinds.h"

namespace model {
namespace {

unipool_status allocate_array(void **ptr, size_t size, Named stream, unipool_owner owner) {
  unipool_request request = {size, stream.device, stream.handle, stream.lifetime, owner};
  *ptr = unipool_adapter_try_alloc(&request);
  return *ptr ? UNIPOOL_OK : unipool_adapter_alloc(ptr, &request);
}

unipool_status record(void *ptr, Named stream) {
  return unipool_adapter_record(ptr, stream.handle, stream.device, stream.lifetime);
}

unipool_status drop_array(void *ptr, Named current) {
  if (unipool_adapter_try_drop(ptr, current.handle, current.lifetime)) return UNIPOOL_OK;
  return unipool_adapter_drop(ptr, current.handle, current.lifetime, nullptr);
}

// All threads are one owner here, so they meet in the legacy stream's cache.
unipool_status allocate_in_c(void **ptr, size_t size, Named stream, unipool_owner) {
  return unipool_alloc(ptr, size, stream.device, stream.handle);
}

unipool_status free_in_c(void *ptr, Named stream) { return unipool_free(ptr, stream.handle); }

unipool_status allocate_streamless(void **ptr, size_t size, Named stream, unipool_owner owner) {
  return allocate_array(ptr, size, {UNIPOOL_NO_STREAM, stream.device, stream.lifetime}, owner);
}

unipool_status free_streamless(void *ptr, Named) {
  return unipool_adapter_free(ptr, UNIPOOL_NO_STREAM, nullptr);
}

// A pinned block has no stream of its own, so the one that asked for it is recorded.
unipool_status allocate_pinned(void **ptr, size_t size, Named stream, unipool_owner owner) {
  unipool_status status =
      unipool_adapter_host_alloc(ptr, size, owner, UNIPOOL_REUSE_AFTER_STREAMS, stream.device);
  return status ? status : record(*ptr, stream);
}

unipool_status free_pinned(void *ptr, Named stream) {
  return unipool_host_free(ptr, stream.handle);
}

}  // namespace

const std::vector<BlockKind> &block_kinds() {
  static const auto *kinds = new std::vector<BlockKind>{
      {Rule::kOwnStream, false, true, 24, allocate_array, record, drop_array},
      {Rule::kNamedStreams, false, true, 7, allocate_in_c, record, free_in_c},
      {Rule::kWholeDevice, true, true, 1, allocate_streamless, record, free_streamless},
      {Rule::kNamedStreams, true, false, 3, allocate_pinned, record, free_pinned},
  };
  return *kinds;
}

}  // namespace model
