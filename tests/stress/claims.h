// The memory that the model's programs have a claim on, which no allocation may be given.
#ifndef UNIPOOL_TESTS_STRESS_CLAIMS_H_
#define UNIPOOL_TESTS_STRESS_CLAIMS_H_

#include <algorithm>
#include <map>
#include <mutex>

#include "tests/core/support.h"

namespace model {

inline void require(bool holds, const char *otherwise) {
  if (holds) return;
  fprintf(stderr, "model: %s\n", otherwise);
  abort();
}

class Claims {
 public:
  // `graph` is the one being captured, which may have its own memory again.
  void add(const void *ptr, size_t size, const void *graph) {
    CUdeviceptr begin = support::address(ptr);
    std::lock_guard<std::mutex> held(lock_);
    auto next = live_.lower_bound(begin + size);
    require(next == live_.begin() || std::prev(next)->second <= begin, "two live blocks overlap");
    live_.emplace_hint(next, begin, begin + size);
    for (const InGraph &each : in_graphs_) {
      require(each.graph == graph || each.end <= begin || begin + size <= each.begin,
              "memory that a living graph uses was given out");
    }
  }

  void remove(const void *ptr) {
    std::lock_guard<std::mutex> held(lock_);
    live_.erase(support::address(ptr));
  }

  void add_to_graph(const void *ptr, size_t size, const void *graph) {
    std::lock_guard<std::mutex> held(lock_);
    in_graphs_.push_back({support::address(ptr), support::address(ptr) + size, graph});
  }

  void remove_graph(const void *graph) {
    std::lock_guard<std::mutex> held(lock_);
    auto is_its = [&](const InGraph &each) { return each.graph == graph; };
    in_graphs_.erase(std::remove_if(in_graphs_.begin(), in_graphs_.end(), is_its),
                     in_graphs_.end());
  }

 private:
  struct InGraph {
    CUdeviceptr begin;
    CUdeviceptr end;
    const void *graph;
  };

  std::mutex lock_;
  std::map<CUdeviceptr, CUdeviceptr> live_;
  std::vector<InGraph> in_graphs_;
};

}  // namespace model

#endif  // UNIPOOL_TESTS_STRESS_CLAIMS_H_
