// Runs each test in a process of its own, because the library and the driver start only once.
// --gtest_filter takes one extended shell pattern.
#include <fnmatch.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>

namespace {

bool passes_alone(const std::string &name) {
  fflush(nullptr);
  pid_t child = fork();
  if (!child) {
    testing::GTEST_FLAG(filter) = name;
    exit(RUN_ALL_TESTS());
  }
  int status = 0;
  waitpid(child, &status, 0);
  printf("%s %s\n", status ? "FAILED" : "ok", name.c_str());
  return status == 0;
}

}  // namespace

int main(int argc, char **argv) {
  testing::GTEST_FLAG(brief) = true;
  testing::InitGoogleTest(&argc, argv);
  const testing::UnitTest &all = *testing::UnitTest::GetInstance();
  int passed = 0;
  int failed = 0;
  for (int s = 0; s < all.total_test_suite_count(); s++) {
    const testing::TestSuite &suite = *all.GetTestSuite(s);
    for (int t = 0; t < suite.total_test_count(); t++) {
      std::string name = std::string(suite.name()) + "." + suite.GetTestInfo(t)->name();
      if (fnmatch(testing::GTEST_FLAG(filter).c_str(), name.c_str(), FNM_EXTMATCH)) continue;
      (passes_alone(name) ? passed : failed)++;
    }
  }
  printf("%d passed, %d failed\n", passed, failed);
  return failed || !passed;
}
