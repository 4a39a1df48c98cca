// Tags, sites and holders.
#include <atomic>

#include "tests/core/support.h"

extern "C" {
uint32_t unipool_adapter_add_site(uint32_t caller, const char *file, int line,
                                  const char *function);
void unipool_adapter_set_mark_provider(uint32_t (*marker)(const char *owner, bool with_site));
void unipool_adapter_start_profile(void *provider);
unipool_status unipool_adapter_sample(int device);
unipool_status unipool_adapter_visit_profile(int device, bool at_peak, int depth,
                                             unipool_holder_visitor *visit, void *argument);
}

namespace {

using namespace support;
using Texts = std::vector<std::string>;

// Each as "owner tag file:line<file:line size/count".
Texts holders(int depth = 1, decltype(unipool_visit_holders) *visit = unipool_visit_holders) {
  Texts found;
  MUST(visit(
      0, depth,
      [](const unipool_holder *holder, void *argument) {
        std::string text = std::string(holder->owner) + " " + holder->tag + " ";
        for (const unipool_site *site = holder->site; site; site = site->caller)
          text += site->file + (":" + std::to_string(site->line)) + (site->caller ? "<" : " ");
        text += std::to_string(holder->size) + "/" + std::to_string(holder->count);
        static_cast<Texts *>(argument)->push_back(text);
      },
      &found));
  return found;
}

Texts at_peak() {
  return holders(1, [](int device, int depth, unipool_holder_visitor *visit, void *argument) {
    return unipool_adapter_visit_profile(device, true, depth, visit, argument);
  });
}

void *alloc_tagged(const std::string &tag, size_t size) {
  MUST(unipool_push_tag(tag.c_str()));
  void *ptr = alloc(size);
  MUST(unipool_pop_tag());
  return ptr;
}

thread_local uint32_t site_here;

void *alloc_at(uint32_t site, size_t size) {
  unipool_adapter_set_mark_provider(
      [](const char *, bool wanted) { return wanted ? site_here : 0; });
  site_here = site;
  return alloc(size);
}

class Holders : public OnDevice {};

TEST_F(Holders, TagsNestAndBelongToTheirThread) {
  alloc(1);
  MUST(unipool_push_tag("request"));
  alloc(100);
  alloc_tagged("kv cache", 300);
  alloc_tagged("kv cache", 400);
  on_other_thread([] { alloc(2); });
  alloc(100);
  MUST(unipool_pop_tag());
  EXPECT_EQ(holders(), (Texts{"c request/kv cache 700/2", "c request 200/2", "c  3/2"}));
}

TEST_F(Holders, AReusedBlockDoesNotKeepItsTag) {
  void *first = alloc_tagged("old", 100);
  release(first);
  EXPECT_EQ(holders(), Texts{});
  EXPECT_EQ(alloc(100), first);
  EXPECT_EQ(holders(), Texts{"c  100/1"});
}

TEST_F(Holders, MisuseIsRefused) {
  EXPECT_EQ(unipool_pop_tag(), UNIPOOL_INVALID_ARGUMENT);
  EXPECT_EQ(unipool_push_tag(nullptr), UNIPOOL_INVALID_ARGUMENT);
  EXPECT_EQ(unipool_push_tag(""), UNIPOOL_INVALID_ARGUMENT);
  EXPECT_EQ(unipool_visit_holders(0, 1, nullptr, nullptr), UNIPOOL_INVALID_ARGUMENT);
  EXPECT_EQ(unipool_on_shortage(nullptr, nullptr), UNIPOOL_INVALID_ARGUMENT);
  EXPECT_EQ(unipool_remove_on_shortage(nullptr, nullptr), UNIPOOL_INVALID_ARGUMENT);
}

TEST_F(Holders, ATagIsAlwaysWholeUtf8AndMayNestWithoutEnd) {
  release(alloc_tagged("x", 1));
  alloc_tagged(std::string(254, 'a') + "\xC3\xA9", 2);
  alloc_tagged("\xC3\xA9\xFF\xED\xA0\x80", 1);
  EXPECT_EQ(holders(), (Texts{"c " + std::string(254, 'a') + " 2/1", "c \xC3\xA9???? 1/1"}));
  for (int depth = 0; depth < 1000; depth++) MUST(unipool_push_tag("deep"));
  for (int depth = 1; depth < 1000; depth++) MUST(unipool_pop_tag());
  alloc(3);
  EXPECT_EQ(holders()[0], "c deep 3/1");
}

TEST_F(Holders, ATagPerRequestGoesOnForEverAndOldOnesKeepTheirNames) {
  alloc_tagged("weights", 300);
  MUST(unipool_push_tag("held"));
  on_other_thread([] {
    for (int request = 0; request < 70000; request++) {
      MUST(unipool_push_tag(std::to_string(request).c_str()));
      MUST(unipool_pop_tag());
    }
    alloc_tagged("last", 100);
  });
  alloc(200);
  EXPECT_EQ(holders(), (Texts{"c weights 300/1", "c held 200/1", "c last 100/1"}));
}

TEST_F(Holders, TooManyLiveTagsFailNothingAndTheTableRecovers) {
  std::vector<void *> blocks(33000);
  for (size_t at = 0; at < blocks.size(); at++) blocks[at] = alloc_tagged(std::to_string(at), 1);
  EXPECT_EQ(holders()[0], "c (too many tags) 489/489");
  for (void *ptr : blocks) release(ptr);
  for (int request = 0; request < 1024; request++) release(alloc_tagged("new", 1));
  alloc_tagged("new", 1);
  EXPECT_EQ(holders(), Texts{"c new 1/1"});
}

TEST_F(Holders, DepthSaysHowManyCallersTellThemApart) {
  MUST(wrap_set_option("sites", "on"));
  for (int line : {10, 20}) {
    uint32_t caller = unipool_adapter_add_site(0, "main.py", line, "main");
    alloc_at(unipool_adapter_add_site(caller, "make.py", 3, "make"), line);
  }
  MUST(wrap_set_option("sites", "off"));
  alloc(1);
  EXPECT_EQ(holders(0), Texts{"c  31/3"});
  EXPECT_EQ(holders(1), (Texts{"c  make.py:3 30/2", "c  1/1"}));
  EXPECT_EQ(holders(9),
            (Texts{"c  make.py:3<main.py:20 20/1", "c  make.py:3<main.py:10 10/1", "c  1/1"}));
}

TEST_F(Holders, EndlessCallersLeaveRoomForLinesAndEndlessLinesFailNothing) {
  MUST(wrap_set_option("sites", "on"));
  uint32_t site = 0;
  for (int depth = 0; depth < 140000; depth++) site = unipool_adapter_add_site(site, "f", 1, "f");
  alloc_at(unipool_adapter_add_site(site, "new.py", 5, "g"), 2);
  for (int line = 2; line < 40000; line++) site = unipool_adapter_add_site(0, "f", line, "f");
  alloc_at(site, 1);
  EXPECT_EQ(holders(2), (Texts{"c  new.py:5 2/1", "c  1/1"}));
}

TEST_F(Holders, AnOutOfMemoryErrorNamesTheLargestOrSaysHowToLearnThem) {
  EXPECT_EQ(wrap_alloc(share(2), 0, a).status, UNIPOOL_OUT_OF_MEMORY);
  EXPECT_MENTIONS(unipool_last_error(), "set UNIPOOL_SITES=on.");
  MUST(wrap_set_option("sites", "on"));
  alloc_tagged("kv cache", 2 * kMiB);
  alloc_at(unipool_adapter_add_site(0, "train.py", 7, "step"), 3 * kMiB);
  EXPECT_EQ(wrap_alloc(share(2), 0, a).status, UNIPOOL_OUT_OF_MEMORY);
  std::string message = unipool_last_error();
  EXPECT_EQ(message.substr(message.find("The largest")),
            "The largest holders: 3.00 MiB by c at train.py:7 in step; "
            "2.00 MiB by c for \"kv cache\".");
}

TEST_F(Holders, AreReadWhileOtherThreadsTagAndAllocate) {
  std::atomic<bool> done{false};
  std::thread worker([&] {
    for (int lap = 0; lap < 3000; lap++) release(alloc_tagged(std::to_string(lap), 100));
    done = true;
  });
  while (!done) EXPECT_LE(holders().size(), 1U);
  worker.join();
}

TEST_F(Holders, ThePeakKeepsItsTagsAfterItsBlocksHaveDied) {
  unipool_adapter_start_profile(nullptr);
  release(alloc_tagged("spike", kMiB));
  for (int request = 0; request < 34000; request++)
    release(alloc_tagged(std::to_string(request), 1));
  EXPECT_EQ(at_peak(), Texts{"c spike 1048576/1"});
}

TEST_F(Holders, ThePeakIsReadAndResetWhileOtherThreadsAllocate) {
  unipool_adapter_start_profile(nullptr);
  std::atomic<int> running{2};
  auto work = [&] {
    for (int lap = 0; lap < 3000; lap++) release(alloc(lap % 2 ? 100 : 2 * kMiB));
    running--;
  };
  std::thread first(work);
  std::thread second(work);
  while (running) {
    EXPECT_LE(at_peak().size(), 1U);
    MUST(unipool_adapter_sample(0));
    MUST(unipool_reset_peaks(0));
  }
  first.join();
  second.join();
  MUST(unipool_reset_peaks(0));
  EXPECT_EQ(at_peak(), Texts{});
}

}  // namespace
