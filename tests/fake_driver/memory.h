// The records of pools and of allocations of every kind.
#ifndef UNIPOOL_TESTS_FAKE_DRIVER_MEMORY_H_
#define UNIPOOL_TESTS_FAKE_DRIVER_MEMORY_H_

#include <array>
#include <list>

#include "tests/fake_driver/arena.h"
#include "tests/fake_driver/history.h"
#include "tests/fake_driver/shared_pages.h"

// Memory is reserved in granules. One that holds no block and no unreleased hole can be mapped
// anywhere.
struct CUmemPoolHandle_st {
  // Freed memory that only its stream may have, until a synchronization releases it.
  struct Hole {
    uint64_t size = 0;
    fake::Step freed;
    fake::Clock clock;
    fake::History history;
  };

  // The driver gives a pool addresses for twice its cap, or twice the device.
  explicit CUmemPoolHandle_st(uint64_t most = 0)
      : cap(most), arena(2 * (most ? most : fake::settings().capacity)) {}

  int device = 0;
  bool managed = false;  // so it takes none of the device
  bool exportable = false;
  bool exported = false;
  int imported_from = -1;  // the descriptor of another process's pages
  uint64_t cap;
  std::array<uint64_t, 9> attributes{0, 1, 1, 1};
  std::set<int> peers;
  fake::Arena arena;
  std::map<uint64_t, Hole> holes;
  std::map<uint64_t, uint64_t> bytes_in_granule;  // of blocks and holes
  std::vector<uint64_t> idle;                     // granules, each with where it was last mapped
};

namespace fake {

using Pool = CUmemPoolHandle_st;
constexpr int kHost = -1;

struct Allocation {
  uint64_t size = 0;
  int device = kHost;
  Pool *pool = nullptr;
  CUcontext context = nullptr;  // of plain memory
  unsigned long long id = 0;
  History history;
  std::optional<ForeignPages> foreign = {};
  bool pinned = false;
};

using Allocations = std::map<uint64_t, Allocation>;

struct State {
  Allocations allocations;
  unsigned long long allocations_made = 0;
  CUresult access_refusal = CUDA_SUCCESS;
  std::list<Pool> pools;
  std::map<int, Pool *> default_pools;
  std::map<int, Pool *> current_pools;
  Arena plain{8 * settings().capacity};
  uint64_t outstanding = 0;
};

inline State &state() {
  static auto *instance = new State;
  return *instance;
}

inline uint64_t round_up(uint64_t size) { return (size + 511) / 512 * 512; }

inline Allocations::value_type *containing(uint64_t address) {
  auto found = state().allocations.upper_bound(address);
  if (found == state().allocations.begin()) return nullptr;
  --found;
  return address < found->first + found->second.size ? &*found : nullptr;
}

bool take_after_trimming(int device, uint64_t size, const Pool *spared);
CUresult close_foreign(Allocations::iterator found);

}  // namespace fake

#endif  // UNIPOOL_TESTS_FAKE_DRIVER_MEMORY_H_
