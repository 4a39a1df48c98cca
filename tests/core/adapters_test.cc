// The adapters' entry points that no other suite reaches, here so that they run under the
// sanitizers.
#include <unipool/hooks.h>

#include <map>

#include "tests/core/support.h"

namespace {

using namespace support;
using Adapters = OnDevice;

TEST_F(Adapters, TheTryFormsTouchOnlyTheCache) {
  unipool_request request = {kKiB, 0, a, UNIPOOL_STREAM_PERMANENT, 0};
  EXPECT_EQ(unipool_adapter_try_alloc(&request), nullptr);
  void *ptr = alloc_as(UNIPOOL_STREAM_PERMANENT, kKiB, a);
  drop(ptr);
  ASSERT_EQ(unipool_adapter_try_alloc(&request), ptr);
  EXPECT_TRUE(unipool_adapter_try_drop(ptr, b, UNIPOOL_STREAM_PERMANENT));
  ASSERT_EQ(unipool_adapter_try_alloc(&request), ptr);
  MUST(unipool_adapter_record(ptr, b, 0, UNIPOOL_STREAM_PERMANENT));
  EXPECT_FALSE(unipool_adapter_try_drop(ptr, nullptr, UNIPOOL_STREAM_PERMANENT));
  EXPECT_EQ(stats().allocated, kKiB);
}

TEST_F(Adapters, ADropLeavesACurrentStreamThatMayBeDeadAlone) {
  void *ptr = alloc(kKiB, a);
  MUST(cuStreamDestroy_v2(a));
  MUST(unipool_adapter_drop(ptr, a, UNIPOOL_STREAM_MAY_DIE, nullptr));
  expect_nothing_held();
}

TEST_F(Adapters, AVisitShowsEveryByteOfEverySegment) {
  void *small = alloc(1000, a);
  cycle(1, 50 * kMiB, a);
  void *large = alloc(20 * kMiB, a);
  struct Seen {
    std::map<void *, size_t> live;
    size_t bytes = 0;
  } seen;
  unipool_adapter_visit(
      [](const unipool_extent *extent, void *argument) {
        auto *all = static_cast<Seen *>(argument);
        all->bytes += extent->size;
        if (extent->live) all->live[extent->block.ptr] = extent->block.size;
      },
      &seen);
  EXPECT_EQ(seen.live, (std::map<void *, size_t>{{small, 1000}, {large, 20 * kMiB}}));
  EXPECT_EQ(seen.bytes, stats().used);
  EXPECT_EQ(unipool_adapter_idle_bytes(0), stats().reserved - 20 * kMiB - 1024);
  unipool_block_info found;
  ASSERT_TRUE(unipool_adapter_find(small, &found));
  EXPECT_EQ(found.stream, a);
  EXPECT_FALSE(unipool_adapter_find(&found, &found));
}

TEST_F(Adapters, TheDriverIsDescribed) {
  int version = 0;
  int devices = 0;
  int has_pools = 0;
  uint64_t total = 0;
  char name[8];
  EXPECT_TRUE(unipool_adapter_driver_present() && unipool_adapter_context_exists());
  MUST(unipool_adapter_describe_driver(&version, &devices));
  MUST(unipool_adapter_describe_device(0, name, sizeof name, &total, &has_pools));
  EXPECT_EQ(std::make_tuple(version, devices, has_pools, total),
            std::make_tuple(13000, 1, 1, 2048 * kMiB));
  EXPECT_STREQ(name, "Fake GP");
  EXPECT_STREQ(unipool_adapter_option_name(0), "limit");
  EXPECT_EQ(unipool_adapter_option_name(1000), nullptr);
}

TEST_F(Adapters, TheHooksServeTheirOwners) {
  void *pluggable = unipool_torch_alloc(kKiB, 0, a);
  void *session = unipool_onnxruntime_allocator(0)(2 * kKiB);
  unipool_owner_stats owner;
  MUST(wrap_owner_stats(&owner, 0, "torch"));
  EXPECT_EQ(owner.allocated, kKiB);
  MUST(wrap_owner_stats(&owner, 0, "onnxruntime"));
  EXPECT_EQ(owner.allocated, 2 * kKiB);
  unipool_torch_record_stream(pluggable, b);
  unipool_torch_free(pluggable, kKiB, 0, a);
  unipool_onnxruntime_free(session);
  expect_nothing_held();
}

unipool_status take_from_driver(void **ptr, size_t size, void *) {
  return cuMemAlloc_v2(reinterpret_cast<CUdeviceptr *>(ptr), size) ? UNIPOOL_OUT_OF_MEMORY
                                                                   : UNIPOOL_OK;
}

unipool_status take_plain(void **ptr, size_t size) {
  unipool_request request = {size};
  return unipool_adapter_take_plain(ptr, &request, take_from_driver, nullptr);
}

TEST_F(Adapters, PlainMemoryIsCountedAndGetsWhatTheCacheHeld) {
  void *kept = alloc(share(0.2), a);
  release(alloc(share(0.5), a), a);
  void *plain = nullptr;
  MUST(take_plain(&plain, share(0.5)));
  EXPECT_EQ(stats().retries, 1U);
  EXPECT_EQ(stats().allocated, share(0.2) + share(0.5));
  EXPECT_EQ(stats().used, stats().allocated);
  EXPECT_EQ(stats().outside, 0U);
  EXPECT_EQ(wrap_free(plain, a), UNIPOOL_INVALID_POINTER);
  EXPECT_TRUE(unipool_adapter_forget_plain(plain));
  EXPECT_FALSE(unipool_adapter_forget_plain(plain));
  release(kept, a);
  expect_nothing_held();
}

TEST_F(Adapters, PlainMemorySharesTheLimit) {
  MUST(wrap_set_option("limit", "50%"));
  void *plain = nullptr;
  MUST(take_plain(&plain, share(0.3)));
  EXPECT_EQ(wrap_alloc(share(0.3), 0, a).status, UNIPOOL_OUT_OF_MEMORY);
  EXPECT_EQ(take_plain(&plain, share(0.3)), UNIPOOL_OUT_OF_MEMORY);
  EXPECT_EQ(stats().reserved, share(0.3));
}

TEST_F(Adapters, PlainMemoryThatWasFreedUnseenIsForgottenWhenItsAddressReturns) {
  void *first = nullptr;
  void *second = nullptr;
  MUST(take_plain(&first, kMiB));
  MUST(cuMemFree_v2(address(first)));
  MUST(take_plain(&second, kMiB));
  ASSERT_EQ(first, second);
  EXPECT_EQ(stats().allocated, kMiB);
}

TEST_F(Adapters, AnAddressInsideABlockLeadsToIt) {
  alloc(kKiB, a);
  char *ptr = static_cast<char *>(alloc(4 * kKiB, a));
  unipool_location found;
  ASSERT_TRUE(unipool_adapter_locate(ptr + 4 * kKiB - 1, &found));
  EXPECT_EQ(found.block.ptr, ptr);
  EXPECT_EQ(found.segment, ptr - kKiB);
  release(ptr, a);
  EXPECT_FALSE(unipool_adapter_locate(ptr + 1, &found));
}

}  // namespace
