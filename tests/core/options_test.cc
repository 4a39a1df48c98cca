#include "tests/core/support.h"
#include "tests/fake_driver/control.h"

namespace {

using namespace support;

constexpr uint64_t kGiB = 1024 * kMiB;

std::string option(const char *name) {
  char value[64];
  MUST(unipool_get_option(name, value, sizeof value));
  return value;
}

TEST(Options, SizesAreReadAsTyped) {
  const std::pair<const char *, uint64_t> cases[] = {{"4G", 4 * kGiB},
                                                     {"4GiB", 4 * kGiB},
                                                     {"4 gb", 4 * kGiB},
                                                     {"4Gi", 4 * kGiB},
                                                     {" 4G\r\n", 4 * kGiB},
                                                     {"\"4G\"", 4 * kGiB},
                                                     {"4\xc2\xa0GB", 4 * kGiB},
                                                     {"1.5GiB", 1536 * kMiB},
                                                     {".5g", 512 * kMiB},
                                                     {"512m", 512 * kMiB},
                                                     {"80%", 2 * kGiB * 8 / 10},
                                                     {"12.5 %", 256 * kMiB},
                                                     {"100%", 2 * kGiB},
                                                     {"4096", 4096},
                                                     {"4096 bytes", 4096},
                                                     {"4096.0", 4096},
                                                     {"off", 0},
                                                     {"", 0}};
  for (auto [typed, bytes] : cases) {
    ASSERT_EQ(wrap_set_option("limit", typed), UNIPOOL_OK) << unipool_last_error();
    EXPECT_EQ(stats().limit, bytes) << typed;
  }
}

TEST(Options, BadSizesAreRefusedByNameAndChangeNothing) {
  MUST(wrap_set_option("limit", "1G"));
  for (const char *typed : {"4X", "-1", "120%", "1,5G", "1,024", "99999999999999999999", "9000000T",
                            "G", "0.8", "1.0", "1.5", "1e9", "4G4", "1..5G", "auto"}) {
    EXPECT_EQ(wrap_set_option("limit", typed), UNIPOOL_INVALID_ARGUMENT) << typed;
    EXPECT_MENTIONS(unipool_last_error(), "UNIPOOL_LIMIT");
    EXPECT_MENTIONS(unipool_last_error(), typed);
  }
  EXPECT_EQ(option("limit"), "1G");
}

TEST(Options, OtherKindsAreCheckedToo) {
  for (const char *typed : {"30", "1.5 s", "500ms", "2min", "1h", "off"}) {
    EXPECT_EQ(wrap_set_option("idle_release", typed), UNIPOOL_OK) << typed;
  }
  EXPECT_EQ(wrap_set_option("idle_release", "soon"), UNIPOOL_INVALID_ARGUMENT);
  EXPECT_EQ(wrap_set_option("poison", "maybe"), UNIPOOL_INVALID_ARGUMENT);
  EXPECT_EQ(wrap_set_option("pool", "big"), UNIPOOL_INVALID_ARGUMENT);
  EXPECT_MENTIONS(unipool_last_error(), "default, private, exportable, managed");
  MUST(wrap_set_option("UNIPOOL_POOL", " Private"));
  EXPECT_EQ(option("pool"), "private");
  EXPECT_EQ(wrap_set_option("limt", "1G"), UNIPOOL_INVALID_ARGUMENT);
  EXPECT_MENTIONS(unipool_last_error(), "did you mean limit?");
  EXPECT_EQ(fake_cuda_calls(nullptr), 0U);
}

TEST(Options, NeighboursIsAFlagThatMayBeAuto) {
  EXPECT_EQ(option("neighbours"), "auto");
  for (const char *typed : {"0", "off", "none", "No", "false"}) {
    MUST(wrap_set_option("neighbours", typed));
    EXPECT_FALSE(unipool_adapter_option_is_on("neighbours")) << typed;
  }
  for (const char *typed : {"1", "on", "yes", "True", "Auto"}) {
    MUST(wrap_set_option("neighbours", typed));
    EXPECT_TRUE(unipool_adapter_option_is_on("neighbours")) << typed;
  }
  EXPECT_EQ(wrap_set_option("neighbours", "maybe"), UNIPOOL_INVALID_ARGUMENT);
  EXPECT_MENTIONS(unipool_last_error(), "not one of: on, off, auto");
  EXPECT_EQ(wrap_set_option("poison", "auto"), UNIPOOL_INVALID_ARGUMENT);
}

TEST(Options, ABadVariableStopsTheStartUntilItIsOverridden) {
  setenv("UNIPOOL_CACHE", "lots", 1);
  EXPECT_EQ(wrap_alloc(1, 0, nullptr).status, UNIPOOL_INVALID_ARGUMENT);
  EXPECT_MENTIONS(unipool_last_error(), "UNIPOOL_CACHE");
  MUST(wrap_set_option("cache", "1M"));
  EXPECT_EQ(stats().cache_limit, kMiB);
}

TEST(Options, AMisspeltVariableGetsTheNearestName) {
  for (const char *name : {"UNIPOOL_LIMT", "UNIPOOL_THRESHOLD", "unipool_spill", "UNIPOOL_WAIT"}) {
    setenv(name, "1", 1);
  }
  testing::internal::CaptureStderr();
  EXPECT_EQ(stats().limit, 0U);
  std::string warnings = testing::internal::GetCapturedStderr();
  EXPECT_MENTIONS(warnings, "UNIPOOL_LIMT; did you mean UNIPOOL_LIMIT?");
  EXPECT_MENTIONS(warnings, "UNIPOOL_THRESHOLD; did you mean UNIPOOL_RELEASE_THRESHOLD?");
  EXPECT_MENTIONS(warnings, "unipool_spill; did you mean UNIPOOL_SPILL?");
  EXPECT_EQ(warnings.find("UNIPOOL_WAIT"), std::string::npos);
}

TEST(Options, TheThresholdReachesThePoolAndIsRestored) {
  unipool_pool pool = nullptr;
  uint64_t threshold = 0;
  MUST(unipool_get_pool(&pool, 0));
  MUST(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold));
  MUST(unipool_adapter_restore_policy(0));
  MUST(cuMemPoolGetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold));
  EXPECT_EQ(threshold, 2 * kGiB);
  MUST(wrap_set_option("release_threshold", "50%"));
  MUST(cuMemPoolGetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold));
  EXPECT_EQ(threshold, kGiB);
}

}  // namespace
