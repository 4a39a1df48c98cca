// Tensors that are shared with other processes. Python exports pool memory and mapped pages.
#pragma once

#include <atomic>

#include "lib/frameworks/torch/compat.h"
#include "lib/frameworks/torch/core.h"

namespace unipool {

class Ipc {
 public:
  // The ordinary CUDA IPC handle of a block of the core, which only plain memory has.
  static ShareableHandle handle_of(const void *ptr, const unipool_location &found);

  void note_shared() { any_shared_ = true; }

  // Frees the shared tensors whose receivers have finished, which PyTorch does only when asked.
  void collect() const;

 private:
  std::atomic<bool> any_shared_{false};
};

}  // namespace unipool
