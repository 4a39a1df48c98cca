// Mapped pages: the facts about the driver that they rest on, and what `pool=mapped` promises. Runs
// on the fake driver and on a real one.
#include "tests/core/support.h"

namespace {

using namespace support;

constexpr size_t kPage = 16 * kMiB;

size_t free_on_device() {
  size_t free_bytes = 0;
  size_t total = 0;
  MUST(cuMemGetInfo_v2(&free_bytes, &total));
  return free_bytes;
}

class DriverPages : public OnDevice {
 protected:
  // Loading a kernel comes first, since the driver may wait in that.
  DriverPages() {
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
    put(view_of({create()}), 0, a);
    MUST(cuCtxSynchronize());
  }

  CUmemGenericAllocationHandle create() {
    CUmemGenericAllocationHandle page = 0;
    MUST(cuMemCreate(&page, kPage, &properties, 0));
    return page;
  }

  char *view_of(const std::vector<CUmemGenericAllocationHandle> &pages) {
    CUdeviceptr start = 0;
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    MUST(cuMemAddressReserve(&start, pages.size() * kPage, 0, 0, 0));
    for (size_t slot = 0; slot < pages.size(); slot++)
      MUST(cuMemMap(start + slot * kPage, kPage, 0, pages[slot], 0));
    MUST(cuMemSetAccess(start, pages.size() * kPage, &access, 1));
    return reinterpret_cast<char *>(start);
  }

  static void remove(char *view) {
    MUST(cuMemUnmap(address(view), kPage));
    MUST(cuMemAddressFree(address(view), kPage));
  }

  CUmemAllocationProp properties = {};
};

TEST_F(DriverPages, HaveAGranularityThatDividesOurPage) {
  size_t granularity = 0;
  CUmemGenericAllocationHandle page = 0;
  MUST(cuMemGetAllocationGranularity(&granularity, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
  EXPECT_EQ(kPage % granularity, 0U);
  EXPECT_EQ(cuMemCreate(&page, granularity / 2, &properties, 0), CUDA_ERROR_INVALID_VALUE);
}

TEST_F(DriverPages, ShowTheSameBytesInEachOfManyViewsInStreamOrder) {
  CUmemGenericAllocationHandle page = create();
  char *first = view_of({page});
  Gate busy(a);
  put(first, 1, a);
  char *last = nullptr;
  for (unsigned index = 1; index < 200; index++) {
    last = view_of({page});
    copy(last + size_t{4} * index, first + size_t{4} * (index - 1), a);
  }
  EXPECT_TRUE(busy.holds());
  busy.open();
  EXPECT_EQ(get(last + size_t{4} * 199, a), 1U);
}

TEST_F(DriverPages, CanBeFilledAndCopiedAcrossTheirBoundary) {
  char *view = view_of({create(), create(), create()});
  MUST(cuMemsetD32Async(address(view + kPage - 4), 5, 2, a));
  MUST(cuMemcpyDtoDAsync_v2(address(view + 2 * kPage - 4), address(view + kPage - 4), 8, a));
  EXPECT_EQ(get(view + 2 * kPage, a), 5U);
}

TEST_F(DriverPages, ComeAndGoWithoutWaitingForWorkOnOtherPagesOrViews) {
  CUmemGenericAllocationHandle used = create();
  char *partly_used = view_of({used, create()});
  char *old = view_of({used});
  Gate busy(a, 5s);
  put(partly_used, 3, a);
  remove(old);
  MUST(cuMemUnmap(address(partly_used + kPage), kPage));
  CUmemGenericAllocationHandle other = create();
  remove(view_of({other}));
  MUST(cuMemRelease(other));
  EXPECT_TRUE(busy.holds());
  busy.open();
  EXPECT_EQ(get(partly_used, a), 3U);
}

TEST_F(DriverPages, BreakNoCaptureFromARelaxedThread) {
  begin_capture(a);
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  MUST(cuThreadExchangeStreamCaptureMode(&mode));
  CUmemGenericAllocationHandle page = create();
  remove(view_of({page}));
  MUST(cuMemRelease(page));
  MUST(cuThreadExchangeStreamCaptureMode(&mode));
  CUgraph graph = nullptr;
  EXPECT_EQ(cuStreamEndCapture(a, &graph), CUDA_SUCCESS);
}

TEST_F(DriverPages, OutliveADeviceReset) {
  CUmemGenericAllocationHandle page = create();
  char *view = view_of({page});
  MUST(cuDevicePrimaryCtxReset_v2(0));
  use_device(0);
  put(view, 6, nullptr);
  EXPECT_EQ(get(view_of({page}), nullptr), 6U);
}

class MappedPool : public OnDevice {
 protected:
  MappedPool() {
    MUST(wrap_set_option("pool", "mapped"));
    word = alloc(kKiB, a);
    put(word, 0, a);
    MUST(cuCtxSynchronize());
  }

  void *word = nullptr;
};

TEST_F(MappedPool, JoinsScatteredHolesOnAFullDeviceWithoutWaiting) {
  const size_t size = share(0.05) + 300 * kKiB;
  std::vector<void *> blocks;
  while (free_on_device() > size + 4 * kPage) blocks.push_back(alloc(size, a));
  const uint64_t reserved = stats().reserved;
  Gate busy(a);
  for (size_t index = 0; index < blocks.size(); index++) {
    put(blocks[index], 1, a);
    if (index % 2) release(blocks[index], a);
  }
  char *joined = static_cast<char *>(alloc(6 * size, a));
  for (size_t offset = 0; offset < 6 * size; offset += size / 4) put(joined + offset, 2, a);
  EXPECT_TRUE(busy.holds());
  EXPECT_EQ(stats().reserved, reserved);
  EXPECT_EQ(stats().retries, 0U);
  busy.open();
  for (size_t index = 0; index < blocks.size(); index += 2) EXPECT_EQ(get(blocks[index], a), 1U);
}

TEST_F(MappedPool, GivesPagesToAnotherStreamOnlyBehindAMarker) {
  const size_t size = 8 * kPage;
  void *read = alloc(size, a);
  put(read, 7, a);
  order_after(b, a);
  Gate reader(b);
  copy(word, read, b);  // undeclared
  release(read, a);
  alloc(kPage, a);  // a miss, which confines the freed pages
  CUstream third = new_stream();
  const uint64_t before = stats().reserved;
  put(alloc(size / 2, third), 9, third);
  EXPECT_EQ(stats().reserved, before + size / 2);
  reader.open();
  EXPECT_EQ(get(word, b), 7U);
  MUST(cuCtxSynchronize());
  put(alloc(size / 2, third), 9, third);
  EXPECT_EQ(stats().reserved, before + size / 2);
}

TEST_F(MappedPool, LendsNoIdlePageToAnUnroutedLibraryUntilATrim) {
  CUdeviceptr theirs = 0;
  release(alloc(share(0.6), a), a);
  MUST(cuCtxSynchronize());
  EXPECT_EQ(cuMemAlloc_v2(&theirs, share(0.6)), CUDA_ERROR_OUT_OF_MEMORY);
  MUST(wrap_trim(0));
  EXPECT_EQ(cuMemAlloc_v2(&theirs, share(0.6)), CUDA_SUCCESS);
}

TEST_F(MappedPool, ReturnsIdlePagesOverTheReleaseThresholdOnceTheirWorkHasFinished) {
  MUST(wrap_set_option("release_threshold", "64MiB"));
  void *ptr = alloc(16 * kPage, a);
  Gate busy(a);
  put(ptr, 1, a);
  release(ptr, a);
  std::this_thread::sleep_for(600ms);
  EXPECT_GT(stats().reserved, 16 * kPage);
  busy.open();
  EXPECT_TRUE(eventually([] { return stats().reserved == 64 * kMiB; }));
}

TEST_F(MappedPool, TakesWhatTheDefaultPoolHasIdle) {
  CUmemoryPool pool = nullptr;
  CUdeviceptr theirs = 0;
  uint64_t keep_all = UINT64_MAX;
  MUST(cuDeviceGetDefaultMemPool(&pool, 0));
  MUST(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keep_all));
  MUST(cuMemAllocAsync(&theirs, share(0.6), b));
  MUST(cuMemFreeAsync(theirs, b));
  MUST(cuStreamSynchronize(b));
  EXPECT_EQ(wrap_alloc(share(0.6), 0, a).status, UNIPOOL_OK);
}

TEST_F(MappedPool, IsCapableOfRdmaIfTheDeviceIs) {
  constexpr auto kIsCapable = static_cast<CUpointer_attribute>(15);
  int of_device = 0;
  int of_memory = 0;
  MUST(cuDeviceGetAttribute(&of_device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
                            0));
  MUST(cuPointerGetAttribute(&of_memory, kIsCapable, address(word)));
  EXPECT_EQ(of_memory != 0, of_device != 0);
}

TEST_F(MappedPool, SaysSoAndCountsThePoolWhoseHandleItGives) {
  unipool_pool pool = nullptr;
  CUdeviceptr theirs = 0;
  EXPECT_STREQ(stats().source, "mapped");
  MUST(unipool_get_pool(&pool, 0));
  MUST(cuMemAllocFromPoolAsync(&theirs, 64 * kMiB, pool, b));
  EXPECT_EQ(stats().outside, 64 * kMiB);
}

}  // namespace
