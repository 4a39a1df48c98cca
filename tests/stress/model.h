// Plays a sequence of calls that a correct program could make, and keeps a ledger to check the
// library against. The stand-in driver checks the ordering.
#ifndef UNIPOOL_TESTS_STRESS_MODEL_H_
#define UNIPOOL_TESTS_STRESS_MODEL_H_

#include <mutex>
#include <shared_mutex>
#include <vector>

#include "tests/core/support.h"

namespace model {

struct Block {
  void *ptr;
  size_t size;
  int device;
  unsigned pattern;
};

// What the actors of one run share.
struct World {
  int devices = 1;
  // An unannounced capture must not overlap another thread's fence, which the manual states too.
  std::shared_mutex unannounced_capture;
  std::mutex mailbox_lock;
  std::vector<Block> mailbox;
};

// One thread's streams, blocks and graphs.
class Actor {
 public:
  using Choice = std::function<unsigned(unsigned)>;  // a number below its argument

  Actor(World &world, Choice choose);
  void step();
  void finish();
  uint64_t live_bytes(int device) const;

 private:
  struct Stream {
    CUstream handle;
    int device;
    unipool_lifetime lifetime;
    uint64_t serial;
  };
  struct Held {
    Block block;
    uint64_t home;  // serials of the stream that allocated it, and of the one that used it last
    uint64_t last;
  };
  struct Graph {
    CUgraphExec exec;
    Stream stream;
    Block output;
  };

  Stream pick_stream();
  const Stream *find(uint64_t serial) const;
  size_t pick_size();
  bool allocate(Block &block, const Stream &stream, size_t size);
  Held take_block();
  void catch_up(const Held &held, const Stream &stream);
  void check(const Block &block, const Stream &stream);
  void add_block();
  void use_elsewhere();
  void free_block();
  void replace_stream();
  void post_or_collect();
  void capture(Stream stream);
  void replay_or_drop_graph(bool drop);
  void change_policy();

  World &world_;
  Choice choose_;
  std::vector<CUcontext> contexts_;
  std::vector<Stream> streams_;
  std::vector<Held> held_;
  std::vector<Graph> graphs_;
  uint64_t serials_ = 0;
  unsigned patterns_ = 0;
  unsigned seen_ = 0;
};

}  // namespace model

#endif  // UNIPOOL_TESTS_STRESS_MODEL_H_
