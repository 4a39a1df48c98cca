// The program routes itself, so that each driver call below is a routed library's.
#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "lib/intercept/route.h"
#include "tests/core/support.h"
#include "tests/fake_driver/control.h"

namespace {

using namespace support;

using AllocAsync = CUresult (*)(CUdeviceptr *, size_t, CUstream);
using FreeAsync = CUresult (*)(CUdeviceptr, CUstream);
using LookUp = CUresult (*)(const char *, void **, int, uint64_t, int *);
using Launch = CUresult (*)(fake_kernel *, unsigned, unsigned, unsigned, unsigned, unsigned,
                            unsigned, unsigned, CUstream, std::vector<uintptr_t> *);
constexpr auto kUsed = static_cast<CUmemPool_attribute>(7);
constexpr auto kReserved = static_cast<CUmemPool_attribute>(5);
constexpr size_t kGuard = 512;

FreeAsync volatile stored_free = cuMemFreeAsync;

void *ptr_of(CUdeviceptr address) { return reinterpret_cast<void *>(address); }

CUdeviceptr alloc_async(size_t size, CUstream stream) {
  CUdeviceptr address = 0;
  MUST(cuMemAllocAsync(&address, size, stream));
  return address;
}

CUmemoryPool default_pool(int device = 0) {
  CUmemoryPool pool = nullptr;
  MUST(cuDeviceGetDefaultMemPool(&pool, device));
  return pool;
}

uint64_t attribute(CUmemoryPool pool, CUmemPool_attribute which) {
  uint64_t value = 0;
  MUST(cuMemPoolGetAttribute(pool, which, &value));
  return value;
}

template <typename Function>
Function from_driver(const char *name) {
  return reinterpret_cast<Function>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), name));
}

class Routed : public OnDevice {
 protected:
  void SetUp() override {
    unipool_adapter_expect_exports();
    MUST(unipool_set_option("cache", "100%"));
    MUST(unipool_route("self"));
  }
};

TEST_F(Routed, StreamOrderedCallsUseTheCache) {
  CUdeviceptr first = alloc_async(kMiB, a);
  EXPECT_EQ(stats().allocated, kMiB + kGuard);
  MUST(cuMemFreeAsync(first, a));
  uint64_t trips = fake_cuda_calls("cuMemAllocFromPoolAsync");
  EXPECT_EQ(alloc_async(kMiB, a), first);
  EXPECT_EQ(fake_cuda_calls("cuMemAllocFromPoolAsync"), trips);
  EXPECT_EQ(fake_cuda_calls("cuMemAllocAsync"), 0U);
}

TEST_F(Routed, NoAddressIsOneThatTheDriverWouldFree) {
  for (size_t size : {size_t{1}, kMiB, 100 * kMiB}) {
    unipool_location found;
    CUdeviceptr address = alloc_async(size, a);
    ASSERT_TRUE(unipool_adapter_locate(ptr_of(address + size - 1), &found));
    EXPECT_GT(ptr_of(address), found.segment);
    EXPECT_EQ(address % 512, 0U);
  }
}

TEST_F(Routed, EveryWayToAFreeKnowsOurBlocks) {
  void *looked_up = nullptr;
  void *per_thread = nullptr;
  auto look_up = from_driver<LookUp>("cuGetProcAddress_v2");
  MUST(look_up("cuGetProcAddress", reinterpret_cast<void **>(&look_up), 12000, 0, nullptr));
  MUST(look_up("cuMemFreeAsync", &looked_up, 11020, 0, nullptr));
  MUST(look_up("cuMemFreeAsync", &per_thread, 13020, 2, nullptr));
  FreeAsync plain = [](CUdeviceptr address, CUstream) { return cuMemFree_v2(address); };
  for (FreeAsync free_it :
       {&cuMemFreeAsync, plain, +stored_free, from_driver<FreeAsync>("cuMemFreeAsync"),
        from_driver<FreeAsync>("cuMemFreeAsync_ptsz"), reinterpret_cast<FreeAsync>(looked_up),
        reinterpret_cast<FreeAsync>(per_thread)}) {
    MUST(free_it(alloc_async(kKiB, a), a));
    MUST(free_it(address(alloc(kGuard, a)), a));
    EXPECT_EQ(stats().allocated, 0U);
  }
}

TEST_F(Routed, ASecondFreeDoesNotTakeTheSegment) {
  void *first = alloc(kKiB, a);
  void *neighbour = alloc(kKiB, a);
  MUST(cuMemFreeAsync(address(first), a));
  EXPECT_EQ(cuMemFreeAsync(address(first), a), CUDA_ERROR_INVALID_VALUE);
  put(neighbour, 7, a);
  EXPECT_EQ(get(neighbour, a), 7U);
}

TEST_F(Routed, AFreeOnAnotherStreamComesAfterThatStreamsWork) {
  CUdeviceptr first = alloc_async(kKiB, a);
  order_after(b, a);
  Gate busy(b);
  put(ptr_of(first), 1, b);
  MUST(cuMemFreeAsync(first, b));
  CUdeviceptr second = alloc_async(kKiB, a);
  EXPECT_NE(second, first);
  put(ptr_of(second), 2, a);
}

TEST_F(Routed, NullIsTheThreadsOwnStreamInThePerThreadForms) {
  CUdeviceptr address = 0;
  unipool_location found;
  MUST(from_driver<AllocAsync>("cuMemAllocAsync_ptsz")(&address, kKiB, nullptr));
  ASSERT_TRUE(unipool_adapter_locate(ptr_of(address), &found));
  EXPECT_EQ(found.block.stream, CU_STREAM_PER_THREAD);
}

TEST_F(Routed, AnAllocationInACaptureIsLeftToTheGraph) {
  MUST(cuMemFreeAsync(alloc_async(kKiB, a), a));
  begin_capture(a);
  uint64_t trips = fake_cuda_calls("cuMemAllocFromPoolAsync");
  CUdeviceptr address = 0;
  cuMemAllocAsync(&address, kKiB, a);  // the fake driver makes no such node
  EXPECT_EQ(fake_cuda_calls("cuMemAllocFromPoolAsync"), trips + 1);
  EXPECT_EQ(address, 0U);
}

TEST_F(Routed, AProgramsOwnPoolIsLeftAlone) {
  CUmemPoolProps props = {CU_MEM_ALLOCATION_TYPE_PINNED};
  CUmemoryPool own = nullptr;
  CUdeviceptr named = 0;
  MUST(cuMemPoolCreate(&own, &props));
  stats();
  MUST(cuMemAllocFromPoolAsync(&named, kMiB, own, a));
  MUST(cuDeviceSetMemPool(0, own));
  CUdeviceptr current = alloc_async(kMiB, a);
  EXPECT_EQ(attribute(own, kUsed), 2 * kMiB);
  EXPECT_EQ(stats().allocated, 0U);
  MUST(cuMemFreeAsync(named, a));
  MUST(cuMemFreeAsync(current, a));
  EXPECT_EQ(attribute(own, kUsed), 0U);
}

TEST_F(Routed, TheDefaultPoolStandsForTheSharedOne) {
  MUST(unipool_set_option("pool", "private"));
  CUdeviceptr address = 0;
  MUST(cuMemAllocFromPoolAsync(&address, 64 * kMiB, default_pool(), a));
  EXPECT_EQ(stats().allocated, 64 * kMiB + kGuard);
  EXPECT_EQ(attribute(default_pool(), kUsed), stats().allocated);
  MUST(cuMemFreeAsync(address, a));
  EXPECT_EQ(attribute(default_pool(), kUsed), 0U);
  EXPECT_GE(attribute(default_pool(), kReserved), 64 * kMiB);
  MUST(cuMemPoolTrimTo(default_pool(), 0));
  EXPECT_EQ(stats().reserved, 0U);
}

TEST_F(Routed, MemoryFromAPoolChosenForExportIsTheDriversOwn) {
  MUST(unipool_set_option("pool", "exportable"));
  stats();
  CUdeviceptr address = alloc_async(kMiB, a);
  EXPECT_EQ(stats().outside, kMiB);
  MUST(cuMemFreeAsync(address, a));
  EXPECT_EQ(stats().outside, 0U);
}

TEST_F(Routed, TheLimitBindsBothKindsOfMemory) {
  MUST(unipool_set_option("limit", "128MiB"));
  CUdeviceptr plain = 0;
  CUdeviceptr refused = 0;
  MUST(cuMemAlloc_v2(&plain, 80 * kMiB));
  EXPECT_EQ(stats().allocated, 80 * kMiB);
  EXPECT_EQ(cuMemAlloc_v2(&refused, 80 * kMiB), CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_EQ(cuMemAllocAsync(&refused, 80 * kMiB, a), CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_EQ(cuMemAllocAsync(&refused, SIZE_MAX, a), CUDA_ERROR_OUT_OF_MEMORY);
  MUST(cuMemFree_v2(plain));
  alloc_async(80 * kMiB, a);
}

TEST_F(Routed, PlainMemoryIsRetriedAfterRecoveryInTheCallersContext) {
  void *in_the_way = alloc(share(0.6), a);
  MUST(unipool_on_shortage([](int, size_t, void *ptr) { release(ptr, UNIPOOL_NO_STREAM); },
                           in_the_way));
  CUcontext own = nullptr;
  CUcontext found = nullptr;
  CUdeviceptr plain = 0;
  MUST(cuCtxCreate_v2(&own, 0, 0));
  MUST(cuMemAlloc_v2(&plain, share(0.6)));
  MUST(cuPointerGetAttribute(&found, CU_POINTER_ATTRIBUTE_CONTEXT, plain));
  EXPECT_EQ(found, own);
  MUST(cuCtxDestroy_v2(own));
  EXPECT_EQ(stats().allocated, 0U);
}

Launch look_up_launch(int version, uint64_t flags) {
  void *found = nullptr;
  auto look_up = from_driver<LookUp>("cuGetProcAddress_v2");
  MUST(look_up("cuLaunchCooperativeKernel", &found, version, flags, nullptr));
  return reinterpret_cast<Launch>(found);
}

TEST_F(Routed, ALaunchKeepsItsMeaningOfTheDefaultStream) {
  std::vector<std::pair<Launch, CUstream>> forms = {
      {from_driver<Launch>("cuLaunchCooperativeKernel_ptsz"), CU_STREAM_PER_THREAD},
      {look_up_launch(12000, 2), CU_STREAM_PER_THREAD},
      {look_up_launch(12000, 0), nullptr},
      {look_up_launch(4000, 2), nullptr}};
  for (auto [launch, stream] : forms) {
    std::vector<uintptr_t> seen;
    fake_kernel kernel = {kMiB};
    MUST(launch(&kernel, 0, 0, 0, 0, 0, 0, 0, nullptr, &seen));
    EXPECT_EQ(seen.back(), reinterpret_cast<uintptr_t>(stream));
  }
}

TEST_F(Routed, AKernelWhoseStackFindsNoRoomIsLaunchedAfterATrim) {
  void *kept = alloc(share(0.2), a);
  for (Launch launch : {from_driver<Launch>("cuLaunchCooperativeKernel"), look_up_launch(12000, 0),
                        look_up_launch(13020, 2)}) {
    cycle(1, share(0.4), a);
    std::vector<uintptr_t> seen;
    fake_kernel kernel = {kMiB};
    MUST(launch(&kernel, 0, 0, 0, 0, 0, 0, 0, a, &seen));
    EXPECT_GE(stats().reserved, share(0.2) + share(0.4));
    kernel.stack = share(0.6);
    MUST(launch(&kernel, 1, 2, 3, 4, 5, 6, 7, a, &seen));
    EXPECT_EQ(seen, (std::vector<uintptr_t>{1, 2, 3, 4, 5, 6, 7, reinterpret_cast<uintptr_t>(a)}));
    kernel.stack = share(0.9);
    EXPECT_EQ(launch(&kernel, 1, 2, 3, 4, 5, 6, 7, a, &seen), CUDA_ERROR_OUT_OF_MEMORY);
  }
  release(kept, a);
}

TEST_F(Routed, AKernelWhoseCodeFindsNoRoomFailsAsOutOfMemory) {
  void *kept = alloc(share(0.2), a);
  fake_kernel kernel = {0, share(0.9)};
  EXPECT_EQ(look_up_launch(12000, 0)(&kernel, 1, 1, 1, 1, 1, 1, 0, a, nullptr),
            CUDA_ERROR_OUT_OF_MEMORY);
  release(kept, a);
}

TEST_F(Routed, AResetEndsTheCountOfPlainMemory) {
  CUdeviceptr plain = 0;
  MUST(cuMemAlloc_v2(&plain, kMiB));
  MUST(cuDevicePrimaryCtxReset_v2(0));
  EXPECT_EQ(stats().allocated, 0U);
}

TEST_F(Routed, AThreadWithNoContextGetsTheDriversError) {
  on_other_thread([] {
    CUdeviceptr address = 0;
    EXPECT_EQ(cuMemAlloc_v2(&address, kMiB), 201);
    EXPECT_EQ(cuMemAllocAsync(&address, kMiB, nullptr), 201);
  });
}

TEST_F(Routed, ThreadsAllocateWhileTheLibraryIsRoutedAgain) {
  std::vector<std::future<void>> threads;
  threads.reserve(3);
  for (int index = 0; index < 3; index++) {
    threads.push_back(std::async(std::launch::async, [] {
      use_device();
      CUstream own = new_stream();
      for (int step = 0; step < 50; step++) {
        MUST(unipool_route("self"));
        CUdeviceptr address = alloc_async(kKiB, own);
        put(ptr_of(address), 1, own);
        MUST(cuMemFreeAsync(address, own));
      }
    }));
  }
  threads.clear();
  EXPECT_EQ(stats().allocated, 0U);
  pid_t child = fork();
  if (!child) _exit(unipool_route("self"));
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST_F(OnDevice, MemoryFromBeforeRoutingGoesBackToTheDriver) {
  CUdeviceptr pooled = alloc_async(kMiB, a);
  CUdeviceptr plain = 0;
  MUST(cuMemAlloc_v2(&plain, kMiB));
  MUST(unipool_route("self"));
  stats();
  MUST(cuMemFreeAsync(pooled, a));
  MUST(cuMemFree_v2(plain));
  EXPECT_EQ(fake_cuda_outstanding(), 0U);
}

TEST_F(OnDevice, AFrameworksThresholdsAreItsCapAndItsHitsAskTheDriverLittle) {
  MUST(unipool_adapter_route("self", "solver", UNIPOOL_ROUTE_CAPPED_FRAMEWORK));
  CUmemoryPool pool = default_pool();
  uint64_t threshold = 8 * kMiB;
  MUST(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold));
  EXPECT_EQ(attribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD), 0U);
  CUdeviceptr address = 0;
  EXPECT_EQ(cuMemAllocFromPoolAsync(&address, threshold + 1, pool, a), CUDA_ERROR_OUT_OF_MEMORY);
  uint64_t calls = 0;
  for (int round = 0; round < 2; round++) {
    calls = fake_cuda_calls(nullptr);
    MUST(cuMemAllocFromPoolAsync(&address, threshold, pool, a));
    MUST(cuMemFreeAsync(address, a));
  }
  EXPECT_EQ(fake_cuda_calls(nullptr) - calls, 3U);  // the stream's id, and twice its capture
}

TEST_F(OnDevice, AFrameworksPlainMemoryIsCountedOutsideItsCap) {
  MUST(unipool_adapter_route("self", "solver", UNIPOOL_ROUTE_CAPPED_FRAMEWORK));
  uint64_t cap = 8 * kMiB;
  MUST(cuMemPoolSetAttribute(default_pool(), CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &cap));
  CUdeviceptr constants = 0;
  MUST(cuMemAlloc_v2(&constants, 2 * cap));
  alloc_async(cap, a);
  EXPECT_EQ(stats().allocated, 3 * cap);
}

TEST(TwoDevices, AccessToADefaultPoolMayBeGivenBeforeItsDeviceIsUsed) {
  set_variable("FAKE_CUDA_DEVICES", 2);
  MUST(unipool_route("self"));
  use_device(0);
  CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, 0}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  MUST(cuMemPoolSetAccess(default_pool(1), &access, 1));
  use_device(1);
  CUdeviceptr on_second = alloc_async(kKiB, nullptr);
  MUST(cuCtxSynchronize());
  use_device(0);
  put(ptr_of(on_second), 7, nullptr);
  EXPECT_EQ(get(ptr_of(on_second), nullptr), 7U);
}

TEST(TwoDevices, ADefaultStreamIsTheCurrentDevices) {
  set_variable("FAKE_CUDA_DEVICES", 2);
  MUST(unipool_set_option("pool", "private"));
  MUST(unipool_route("self"));
  use_device(1);
  CUstream on_second = new_stream();
  CUdeviceptr first = alloc_async(kKiB, nullptr);
  MUST(cuCtxSynchronize());
  use_device(0);
  alloc_async(kKiB, on_second);
  CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, 0}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  MUST(cuMemPoolSetAccess(default_pool(1), &access, 1));
  Gate busy(nullptr);
  put(ptr_of(first), 1, nullptr);
  MUST(cuMemFreeAsync(first, nullptr));
  use_device(1);
  EXPECT_NE(alloc_async(kKiB, nullptr), first);
  EXPECT_EQ(stats(1).allocated, 2 * (kKiB + kGuard));
}

TEST(Routing, StartsNothingAndKeepsTheMeaningOfRtldNext) {
  void *before = dlsym(RTLD_NEXT, "unipool_version");
  MUST(unipool_route("self"));
  EXPECT_NE(before, nullptr);
  EXPECT_EQ(dlsym(RTLD_NEXT, "unipool_version"), before);
  EXPECT_EQ(fake_cuda_calls(nullptr), 0U);
}

TEST(Routing, RefusesWhatItCannotOrMustNotRoute) {
  EXPECT_EQ(unipool_route(""), UNIPOOL_INVALID_ARGUMENT);
  EXPECT_EQ(unipool_route("absent"), UNIPOOL_INVALID_ARGUMENT);
  EXPECT_MENTIONS(unipool_last_error(), "libabsent.so");
  for (const char *name : {"libunipool.so", "cuda", "m"})
    EXPECT_EQ(unipool_route(name), UNIPOOL_UNSUPPORTED) << name;
}

TEST_F(OnDevice, RoutingCanBeTurnedOff) {
  MUST(unipool_set_option("route", " Off "));
  MUST(unipool_route("self"));
  alloc_async(kMiB, a);
  EXPECT_EQ(stats().allocated, 0U);
}

}  // namespace
