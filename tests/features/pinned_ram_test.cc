#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>

extern "C" {
#include "lib/features/pinned/ram.h"
}

namespace {

uint64_t total_with(const std::map<std::string, std::string> &files) {
  std::filesystem::path root = testing::TempDir() + "root";
  std::filesystem::remove_all(root);
  for (const auto &[name, text] : files) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  }
  return unipool_ram_total(root.c_str());
}

TEST(Ram, IsTheLowestLimitAboveTheProcess) {
  EXPECT_EQ(total_with({{"proc/self/cgroup", "0::/job/step\n"},
                        {"sys/fs/cgroup/job/step/memory.max", "max\n"},
                        {"sys/fs/cgroup/job/memory.max", "5000000\n"},
                        {"sys/fs/cgroup/memory.max", "7000000\n"}}),
            5000000U);
}

TEST(Ram, IsAContainersLimitInEitherVersion) {
  EXPECT_EQ(total_with({{"proc/self/cgroup", "0::/\n"}, {"sys/fs/cgroup/memory.max", "6000000\n"}}),
            6000000U);
  EXPECT_EQ(total_with({{"proc/self/cgroup", "5:cpu:/\n4:memory:/docker/1f\n"},
                        {"sys/fs/cgroup/memory/memory.limit_in_bytes", "4000000\n"}}),
            4000000U);
}

TEST(Ram, IsTheMachinesWithoutALimit) {
  uint64_t machine = total_with({});
  EXPECT_GT(machine, 100000000U);
  EXPECT_EQ(total_with({{"proc/self/cgroup", "4:memory:/\n"},
                        {"sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n"}}),
            machine);
}

}  // namespace
