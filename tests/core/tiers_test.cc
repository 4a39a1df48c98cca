// Freed blocks keep to their own sort of request, even after an out-of-memory request has mixed
// them.
#include "tests/core/support.h"
#include "tests/fake_driver/control.h"

namespace {

using namespace support;
using Tiers = OnDevice;

TEST_F(Tiers, ALargeBlockFromASmallChunkDoesNotReturnToSmallRequests) {
  alloc(kKiB, b);
  alloc(stats().device_total - 32 * kMiB, b);
  void *large = alloc(20 * kMiB, a);
  alloc(11 * kMiB, b);
  put(large, 1, a);
  order_after(b, a);
  MUST(fake_cuda_kernel(0, address(large), 20 * kMiB, b));
  drop(large, a);
  put(alloc(kKiB, a), 2, a);
}

}  // namespace
