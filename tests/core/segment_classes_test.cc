// Freed blocks keep to their segment class, even after running out of memory has mixed classes.
#include "tests/core/support.h"
#include "tests/fake_driver/control.h"

namespace {

using namespace support;
using SegmentClasses = OnDevice;

TEST_F(SegmentClasses, ALargeBlockFromASmallSegmentDoesNotReturnToSmallRequests) {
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
