// The trace's writer, here so that it runs under the sanitizers. Python tests its readers.
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "tests/core/support.h"

namespace {

using namespace support;

class Trace : public OnDevice {
 protected:
  Trace() {
    std::filesystem::create_directories(folder);
    std::filesystem::current_path(folder);
  }
  ~Trace() override { std::filesystem::remove_all(folder); }

  std::ptrdiff_t files() const {
    return std::distance(std::filesystem::directory_iterator(folder), {});
  }

  static int rows_with(const char *part) {
    std::ifstream file("trace.csv");
    int count = 0;
    for (std::string row; std::getline(file, row);) {
      EXPECT_EQ(std::count(row.begin(), row.end(), ','), 16) << row;
      count += row.find(part) != std::string::npos;
    }
    return count;
  }

  std::string folder = testing::TempDir() + "/trace_" + std::to_string(getpid());
};

TEST_F(Trace, HasAWholeRowForEachCallOfEachThread) {
  MUST(wrap_set_option("trace", "trace.csv"));
  std::vector<std::thread> threads;
  for (CUstream stream : {a, b}) {
    threads.emplace_back([stream] {
      for (int lap = 0; lap < 10; lap++) cycle(100, 12345, stream);
    });
  }
  for (std::thread &thread : threads) thread.join();
  EXPECT_EQ(wrap_alloc(share(2), 0, a).status, UNIPOOL_OUT_OF_MEMORY);
  MUST(wrap_set_option("trace", ""));
  EXPECT_EQ(rows_with(",12345,"), 4000);
  EXPECT_EQ(rows_with("allocate failure"), 1);
}

TEST_F(Trace, OffIsNotAFileName) {
  for (const char *typed : {"off", "None", "0", " false "}) MUST(wrap_set_option("trace", typed));
  EXPECT_EQ(files(), 0);
}

TEST_F(Trace, GoesOnUnderAnotherSpellingOfItsPath) {
  for (const std::string &path :
       {std::string("trace.csv"), std::string("./trace.csv"), folder + "/trace.csv"}) {
    MUST(wrap_set_option("trace", path.c_str()));
    cycle(1, 12345, a);
  }
  MUST(wrap_set_option("trace", "off"));
  EXPECT_EQ(files(), 1);
  EXPECT_EQ(rows_with(",12345,"), 6);
}

}  // namespace
