// Processes that share one of the fake driver's devices. Each is forked before the driver starts.
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <list>
#include <optional>
#include <random>
#include <utility>

#include "tests/core/support.h"
#include "tests/fake_driver/control.h"

namespace {

using namespace support;

constexpr size_t kMost = 1400 * kMiB;  // of 2048

// One end of a line to another process, along which the two take turns.
struct Line {
  void say(char word = 1) const { MUST(write(end, &word, 1) != 1); }
  char hear() const {
    char word = 0;
    MUST(read(end, &word, 1) != 1);
    return word;
  }
  char pass() const { return say(), hear(); }
  int end = -1;
};

class Process : public Line {
 public:
  explicit Process(const std::function<void(Line)> &body) {
    int ends[2];
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    fflush(nullptr);
    if (!(pid_ = fork())) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      use_device();
      body({ends[1]});
      exit(testing::Test::HasFailure());
    }
    close(ends[1]);
    end = ends[0];
  }
  Process(const Process &) = delete;
  ~Process() {
    EXPECT_EQ(pid_ ? wait(0) : 0, 0);
    close(end);
  }

  pid_t pid() const { return pid_; }
  void resume() const { ::kill(pid_, SIGCONT); }
  void stop() {
    ::kill(pid_, SIGSTOP);
    EXPECT_TRUE(WIFSTOPPED(wait(WUNTRACED)));
  }
  void kill() {
    ::kill(pid_, SIGKILL);
    EXPECT_EQ(wait(0), SIGKILL);
    pid_ = 0;
  }

 private:
  int wait(int options) const {
    int status = -1;
    waitpid(pid_, &status, options);
    return status;
  }

  pid_t pid_;
};

class Neighbours : public testing::Test {
 protected:
  Neighbours() {
    setenv("FAKE_CUDA_GPU", ("/proc/self/fd/" + std::to_string(memfd_create("device", 0))).c_str(),
           1);
    setenv("UNIPOOL_NEIGHBOURS", "on", 1);
  }
};

bool fits(size_t size) {
  wrapped_alloc result = wrap_alloc(size, 0, nullptr);
  if (result.status != UNIPOOL_OUT_OF_MEMORY) MUST(result.status);
  release(result.ptr);
  return result.ptr;
}

// After a failed wait the next is short, and a neighbour on a crowded host may miss it.
bool soon_fits(size_t size) {
  return eventually([size] { return fits(size); });
}

// Enough stays live that the free leaves the rest in the stream's cache, where it needs a marker.
void *cache_most(CUstream stream) {
  void *kept = alloc(300 * kMiB, stream);
  put(kept, 7, stream);
  void *freed = alloc(1000 * kMiB, stream);
  put(freed, 8, stream);
  release(freed, stream);
  return kept;
}

void hold_idle(Line parent) {
  EXPECT_TRUE(fits(kMost));
  parent.pass();
}

TEST_F(Neighbours, TakeTurnsAtMostOfTheDevice) {
  auto laps = [](Line other) {
    void *kept = alloc(kKiB);
    for (unsigned lap = 0; lap < 20; lap++) {
      put(kept, lap, nullptr);
      EXPECT_TRUE(fits(kMost));
      other.pass();
      EXPECT_EQ(get(kept, nullptr), lap);
    }
  };
  Process other([&](Line parent) {
    parent.hear();
    laps(parent);
  });
  use_device();
  laps(other);
  other.say();
}

TEST_F(Neighbours, ByDefaultGiveOnlyWhileWordOfAPromptIsFresh) {
  unsetenv("UNIPOOL_NEIGHBOURS");
  Process other([](Line parent) {
    hold_idle(parent);
    unipool_adapter_note_prompt(true);
    std::this_thread::sleep_for(1s);
    parent.pass();
    EXPECT_TRUE(eventually([] {
      unipool_adapter_note_prompt(true);
      return stats().reserved < kMost;
    }));
    parent.hear();
  });
  other.hear();
  EXPECT_FALSE(fits(kMost));
  other.pass();
  EXPECT_FALSE(fits(kMost));
  other.say();
  EXPECT_TRUE(soon_fits(kMost));
  other.say();
}

TEST_F(Neighbours, GiveDuringACaptureWithoutBreakingIt) {
  Process other([](Line parent) {
    CUstream stream = new_stream(0);
    void *kept = cache_most(stream);
    begin_capture(stream);
    void *scratch = alloc(kKiB, stream);
    copy(scratch, kept, stream);
    parent.pass();
    CUgraphExec graph = end_capture(stream);
    MUST(cuGraphLaunch(graph, stream));
    EXPECT_EQ(get(scratch, stream), 7U);
    MUST(cuGraphExecDestroy(graph));
  });
  other.hear();
  EXPECT_TRUE(fits(kMost));
  other.say();
}

TEST_F(Neighbours, ABusyOneKeepsWhatItsWorkMayTouchAndIsNotHeldUp) {
  Process other([](Line parent) {
    CUstream stream = new_stream();
    stats();
    Gate busy(stream);
    cache_most(stream);
    uint64_t synchronizations = fake_cuda_calls("cuMemAlloc_v2");
    parent.pass();
    EXPECT_EQ(fake_cuda_calls("cuMemAlloc_v2"), synchronizations);
    EXPECT_GE(stats().reserved, 1300 * kMiB);
    busy.open();
    parent.pass();
  });
  MUST(wrap_set_option("wait", "300ms"));
  other.hear();
  EXPECT_FALSE(fits(kMost));
  EXPECT_MENTIONS(unipool_last_error(), "Process " + std::to_string(other.pid()) + " ");
  MUST(wrap_set_option("wait", "30s"));
  other.pass();
  EXPECT_TRUE(soon_fits(kMost));
  other.say();
}

TEST_F(Neighbours, ABusyOneGivesWhatHasFinishedAtOnceAndTheRestAtAQuietMoment) {
  Process other([](Line parent) {
    CUstream stream = new_stream();
    EXPECT_TRUE(fits(1900 * kMiB));
    Gate busy(stream);
    cache_most(stream);
    parent.say();
    EXPECT_TRUE(eventually([] { return stats().reserved < kMost; }));
    EXPECT_GE(stats().reserved, 1300 * kMiB);
    busy.open();
    parent.hear();
  });
  other.hear();
  EXPECT_TRUE(fits(kMost));
  other.say();
}

TEST_F(Neighbours, AStoppedOneIsNamedAndDoesNotTrimForAnAskerThatHasGone) {
  Process other([](Line parent) {
    hold_idle(parent);
    std::this_thread::sleep_for(100ms);
    EXPECT_GE(stats().reserved, kMost);
    parent.pass();
  });
  other.hear();
  other.stop();
  EXPECT_FALSE(fits(kMost));
  EXPECT_MENTIONS(unipool_last_error(),
                  std::to_string(other.pid()) + " is on this GPU, and does not");
  other.resume();
  other.pass();
  EXPECT_TRUE(soon_fits(kMost));
  other.say();
}

TEST_F(Neighbours, AStoppedOneDoesNotKeepAnotherFromGiving) {
  Process stopped([](Line parent) {
    stats();
    parent.pass();
  });
  stopped.hear();
  stopped.stop();
  Process other(hold_idle);
  other.hear();
  EXPECT_TRUE(fits(kMost));
  other.say();
  stopped.kill();
}

TEST_F(Neighbours, AreLeftAloneByARequestThatTheyCannotHelp) {
  Process other([](Line parent) {
    cache_most(nullptr);
    parent.pass();
    EXPECT_GE(stats().reserved, 1300 * kMiB);
  });
  other.hear();
  EXPECT_FALSE(fits(4096 * kMiB));
  EXPECT_FALSE(fits(1900 * kMiB));
  MUST(wrap_set_option("limit", "1000MiB"));
  alloc(500 * kMiB);
  EXPECT_FALSE(fits(600 * kMiB));
  other.say();
}

TEST_F(Neighbours, OfTwoThatRunOutTogetherOneWins) {
  static const uint64_t laps = variable_or("NEIGHBOURS_LAPS", 100);
  auto race = [](Line parent) {
    for (uint64_t lap = 0; lap < laps; lap++) {
      EXPECT_TRUE(fits(900 * kMiB));
      parent.pass();
      wrapped_alloc result = wrap_alloc(kMost, 0, nullptr);
      parent.say(result.ptr != nullptr ? 1 : 0);
      parent.hear();
      release(result.ptr);
      parent.pass();
    }
  };
  Process pair[] = {Process(race), Process(race)};
  auto step = [&] {
    int sum = pair[0].hear() + pair[1].hear();
    for (Process &each : pair) each.say();
    return sum;
  };
  for (uint64_t lap = 0; lap < laps; lap++) {
    step();
    EXPECT_EQ(step(), 1);
    step();
  }
}

struct Tally {
  std::atomic<bool> over;
  std::atomic<uint64_t> served;
  std::atomic<uint64_t> refused;
  std::atomic<uint64_t> gifts;
};

// Marks every granule of each block, since the fake driver zeroes one that is trimmed.
void churn(Tally &tally, unsigned seed) {
  struct Block {
    char *ptr;
    size_t size;
    unsigned mark;
    CUstream stream;
  };
  std::mt19937 random(seed);
  CUstream streams[] = {nullptr, new_stream()};
  if (seed % 2) MUST(wrap_set_option("idle_release", "150ms"));
  for (std::list<Block> live; !tally.over || !live.empty();) {
    size_t size = 4 * (1 + random() % (random() % 2 ? 150 * kMiB : kMiB));
    CUstream stream = streams[random() % 2];
    char *ptr = static_cast<char *>(wrap_alloc(size, 0, stream).ptr);
    ++(ptr ? tally.served : tally.refused);
    if (ptr) live.push_back({ptr, size, static_cast<unsigned>(random()) | 1, stream});
    for (size_t at = 0; ptr && at < size; at += 32 * kMiB) put(ptr + at, live.back().mark, stream);
    uint64_t reserved = stats().reserved;
    std::this_thread::sleep_for(random() % 20 * 1ms);
    tally.gifts += seed % 2 == 0 && stats().reserved < reserved;
    for (size_t kept = tally.over ? 0 : random() % 3; live.size() > kept; live.pop_front()) {
      const Block &block = live.front();
      for (size_t at = 0; at < block.size; at += 32 * kMiB)
        MUST(get(block.ptr + at, block.stream) != block.mark);
      std::optional<Gate> busy;
      if (random() % 8 == 0) busy.emplace(block.stream, 3ms);
      release(block.ptr, block.stream);
    }
  }
}

TEST_F(Neighbours, EightThatAreKilledAndStoppedAtRandomNeverHangOrLoseALiveByte) {
  auto &tally = *static_cast<Tally *>(
      mmap(nullptr, sizeof(Tally), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  std::mt19937 random(variable_or("NEIGHBOURS_SEED", 1));
  std::unique_ptr<Process> all[8];
  bool stopped[8] = {};
  auto start = [&](size_t index) {
    all[index] = std::make_unique<Process>([&tally, seed = random()](Line) { churn(tally, seed); });
  };
  for (size_t index = 0; index < 8; index++) start(index);
  uint64_t kills = 0;
  uint64_t stops = 0;
  for (uint64_t step = variable_or("NEIGHBOURS_SECONDS", 2) * 20; step--;) {
    std::this_thread::sleep_for(50ms);
    size_t index = random() % 8;
    unsigned fate = random() % 8;
    if (fate < 2) {
      all[index]->kill();
      start(index);
      kills++;
    } else if (fate == 2 && !stopped[index]) {
      all[index]->stop();
      stops++;
    } else if (fate > 2) {
      all[index]->resume();
    }
    stopped[index] = fate == 2;
  }
  // Those that run must finish while the others are still stopped.
  tally.over = true;
  for (size_t index = 0; index < 8; index++) {
    if (!stopped[index]) all[index].reset();
  }
  for (auto &each : all) {
    if (each) each->resume();
    each.reset();
  }
  printf("%lu kills, %lu stops, %lu served, %lu refused, %lu gifts\n", kills, stops,
         tally.served.load(), tally.refused.load(), tally.gifts.load());
  EXPECT_GT(tally.gifts, 0U);
  EXPECT_TRUE(fits(2000 * kMiB));
}

TEST_F(Neighbours, AreAskedAgainOnceACallbackHasFreedTheRest) {
  Process holder([](Line parent) {
    alloc(400 * kMiB);
    for (int lap = 0; lap < 2; lap++) {
      EXPECT_TRUE(fits(400 * kMiB));
      parent.pass();
    }
  });
  use_device();
  // With the first size, the neighbour is not worth asking before the callback has run.
  for (size_t cached : {900 * kMiB, 600 * kMiB}) {
    holder.hear();
    static void *cache;
    cache = alloc(cached);
    unipool_shortage_callback *drop_cache = [](int, size_t, void *) {
      release(std::exchange(cache, nullptr));
    };
    MUST(unipool_on_shortage(drop_cache, nullptr));
    EXPECT_TRUE(fits(1400 * kMiB));
    MUST(wrap_trim(0));
    holder.say();
  }
}

}  // namespace
