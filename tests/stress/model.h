// Plays random programs that order their work no more than the frameworks' own allocators demand.
// The fake driver checks every use of every byte, the claims show who is given what, and
// audits check that freed memory comes back and that nothing waits for a gated stream.
#ifndef UNIPOOL_TESTS_STRESS_MODEL_H_
#define UNIPOOL_TESTS_STRESS_MODEL_H_

#include <array>
#include <atomic>
#include <deque>
#include <list>
#include <optional>
#include <utility>

#include "tests/stress/block_kinds.h"
#include "tests/stress/claims.h"

namespace model {

// What a program may do besides allocating, recording and freeing.
enum Habit {
  kUndeclaredReaders,
  kOtherContexts,
  kCaptures,
  kFailedCaptures,
  kCallbacks,
  kDyingStreams,
  kSlowStreams,
  kGatedStreams,
  kOutOfMemory,
  kRegions,
  kHabits
};

constexpr const char *kHabitNames[kHabits] = {
    "readers", "contexts",     "captures", "failures",      "callbacks",
    "deaths",  "slow_streams", "gates",    "out_of_memory", "regions"};

using StreamSet = uint64_t;  // a bit for each of an actor's streams

struct Stream : Named {
  enum { kOwners = 2 };

  CUcontext context = nullptr;
  bool in_primary = true;
  bool blocking = false;
  StreamSet bit = 0;
  uint64_t life = 0;  // changes when a new stream takes this one's place
  CUevent event = nullptr;
  std::atomic<int> keepers = 0;  // blocks and graphs that it must outlive
  // Readers of freed blocks, to wait for before writing that owner's next small or large block.
  StreamSet owed[kOwners][2] = {};
};

struct Block {
  const BlockKind *kind = nullptr;
  void *ptr = nullptr;
  size_t size = 0;
  int device = 0;
  unsigned owner = 0;
  Stream *home = nullptr;  // NULL once it has passed to another thread
  uint64_t home_life = 0;
  CUstream home_handle = nullptr;
  StreamSet undeclared = 0;
  std::vector<Stream *> kept;
  int region = 0;  // its actor's first or second, or none
};

// What the actors of one run share.
struct World {
  int version = 13000;
  int devices = 1;
  bool peers = true;
  int threads = 1;
  unsigned habits = ~0U;
  bool maps = true;
  bool markers = true;  // without them, the library releases memory only where it may wait
  bool sends = false;
  Claims claims;
  std::atomic<int> callbacks_due = 0;
  std::atomic<int64_t> may_copy = 0;  // bytes, in sleeps that keep their contents
  std::mutex lock;
  std::list<std::deque<Stream>> streams;  // each actor's, which its blocks may outlive
  std::vector<Block> mailbox;

  bool has(Habit habit) const { return habits >> habit & 1; }
  void free(const Block &block, Named stream);
  void await_callbacks() const;
};

// One thread's streams, blocks and graphs.
class Actor {
 public:
  using Choice = std::function<unsigned(unsigned)>;  // a number below its argument

  Actor(World &world, int number, Choice choose);
  void step();
  void finish();

 private:
  struct Graph {
    Stream *stream = nullptr;
    CUgraphExec exec = nullptr;
    std::vector<Block> outputs;
    uint64_t may_hold = 0;  // bytes of freed blocks
  };

  template <typename Item>
  Item take_any(std::vector<Item> &items) {
    std::swap(items[choose_(items.size())], items.back());
    Item item = std::move(items.back());
    items.pop_back();
    return item;
  }
  bool one_in(unsigned count) { return choose_(count) == count - 1; }

  // model_streams.cc
  void add_streams(CUcontext context, int device, bool primary);
  void open(Stream &stream);
  CUcontext new_context(bool green, int device);
  void enter(const Stream &stream);
  Stream &pick_stream();
  Stream &pick_stream_on(int device);
  Stream &pick_stream_for(int device);
  void wait_for(const Stream &later, const Stream &earlier);
  void wait_for_all(const Stream &later, StreamSet &earlier, StreamSet among = ~StreamSet{0});
  CUresult try_to_synchronize(const Stream &stream);
  void synchronize(const Stream &stream) { MUST(try_to_synchronize(stream)); }
  void stop_reading(const Stream &stream);
  void retire(Stream &stream);
  void replace_stream();
  void destroy_context(bool green);
  void replace_context();

  // model.cc
  static Stream *home_of(const Block &block);
  const BlockKind &pick_kind();
  size_t pick_size();
  std::optional<Block> obtain(const BlockKind &kind, Stream &stream, size_t size);
  std::optional<Block> make(const BlockKind &kind, Stream &stream, size_t size);
  void touch(const Block &block, const Stream &stream, bool writes);
  void record(Block &block, Stream &stream);
  void read_elsewhere(Block &block);
  void disown(Block &block);
  void allocate_block();
  void free_block();
  void reallocate_under_a_reader();
  void free_in_callback(Block block);
  void post_or_collect();
  void change_policy();

  // model_graphs.cc
  Stream *pick_stream_to_capture();
  void capture();
  void add_temporary(Graph &graph, Stream *branch);
  void drop_during_capture(Graph &graph);
  void allocate_during_capture(const Graph &graph);
  void end_graph(std::list<Graph>::iterator graph);
  void replay();

  // model_gates.cc
  void run_beside_a_gate();
  void step_without_waiting();
  static bool has_room(size_t size, int device);

  // model_regions.cc
  std::string region_name(int region) const;
  unipool_status allocate_in_region(Block &block, Stream &stream);
  void change_region();
  void sleep_and_wake();
  void live_beside_a_sleeper(int region);
  void wake(int region);

  // model_audits.cc
  void send_block();
  void check_counters();
  void audit();
  void check_that_a_slow_stream_delays_only_its_own();

  World &world_;
  int number_;
  Choice choose_;
  std::array<unipool_owner, Stream::kOwners> owners_{};
  std::deque<Stream> *streams_;
  CUcontext current_ = nullptr;
  CUcontext other_contexts_[2] = {};  // a second one and a green one
  CUgreenCtx green_ = nullptr;
  CUstream dead_handle_ = nullptr;
  std::optional<support::Gate> gate_;
  std::vector<Block> held_;
  std::list<Graph> graphs_;
  Graph *capturing_ = nullptr;
  bool gated_ = false;  // the program must do nothing that may wait
  unsigned focus_ = 0;
  int region_ = 0;  // of its new blocks
};

// Once every actor has finished. With `unaided`, freed memory must first come back with no call.
void check_nothing_is_left(World &world, bool unaided);

}  // namespace model

#endif  // UNIPOOL_TESTS_STRESS_MODEL_H_
