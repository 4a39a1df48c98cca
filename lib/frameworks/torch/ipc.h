// Tensors that are shared with other processes. Python exports the pool's memory where it lies.
// Where that cannot be done, a storage moves to plain memory when it is first shared.
#pragma once

#include <c10/core/StorageImpl.h>

#include <unordered_map>

#include "lib/frameworks/torch/native_blocks.h"

namespace unipool {

class Ipc {
 public:
  Ipc(NativeBlocks &native_blocks, Statistics &statistics)
      : native_blocks_(native_blocks), statistics_(statistics) {}

  // Copies the storage to plain memory, and waits for the device. `deleter` is our allocator's.
  // False if the storage is not one of torch's blocks in the pool.
  bool move_out(c10::StorageImpl &storage, c10::DeleterFnPtr deleter, unipool_owner owner);

  // Frees the block that `ptr` moved from, if there is one.
  void freeing(void *ptr);

  void note_shared() { any_shared_ = true; }

  // Frees the shared tensors whose receivers have finished, which PyTorch does only when asked.
  void collect() const;

 private:
  NativeBlocks &native_blocks_;
  Statistics &statistics_;
  std::atomic<bool> any_shared_{false};
  std::mutex moving_;  // two threads may share one storage
  std::mutex lock_;
  std::unordered_map<void *, void *> moved_from_;
};

}  // namespace unipool
