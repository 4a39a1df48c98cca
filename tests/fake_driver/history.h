// Which work last wrote each byte of one allocation, and which has read it since.
#ifndef UNIPOOL_TESTS_FAKE_DRIVER_HISTORY_H_
#define UNIPOOL_TESTS_FAKE_DRIVER_HISTORY_H_

#include <algorithm>
#include <map>

#include "tests/fake_driver/model.h"

namespace fake {

class History {
 public:
  // For a new allocation, which takes over what has been done with its bytes.
  void restart(Step allocated) { allocated_ = allocated; }

  // Gives away the bytes before `at`.
  History cut(uint64_t at) {
    History front;
    auto rest = split(at);
    front.ranges_.insert(ranges_.begin(), rest);
    front.ranges_[at] = {};
    ranges_.erase(ranges_.begin(), rest);
    return front;
  }

  // Takes on the bytes that follow its own, from `at`.
  void append(History &next, uint64_t at) {
    ranges_.erase(ranges_.lower_bound(at), ranges_.end());
    ranges_.insert(next.split(at), next.ranges_.end());
  }

  // Records a use by `step`, which comes after `clock`. False if it races with an earlier one.
  bool add(const Clock &clock, Step step, uint64_t begin, uint64_t end, Access access) {
    if (!clock.follows(allocated_)) return false;
    if (begin == end) return true;
    if (ranges_.size() >= sweep_at_) forget_observed();
    auto first = split(begin);
    auto last = split(end);
    for (auto range = first; range != last; ++range) {
      Uses &uses = range->second;
      auto ordered = [&](Step read) { return clock.follows(read); };
      uses.reads.erase(std::remove_if(uses.reads.begin(), uses.reads.end(), ordered),
                       uses.reads.end());
      if (!clock.follows(uses.write) || (access == Access::kWrite && !uses.reads.empty()))
        return false;
      if (access == Access::kRead) uses.reads.push_back(step);
    }
    if (access == Access::kWrite) {
      first->second.write = step;
      ranges_.erase(std::next(first), last);
    }
    return true;
  }

  bool all_before(const Clock &clock) const {
    return std::all_of(ranges_.begin(), ranges_.end(),
                       [&](const auto &range) { return range.second.before(clock); });
  }

 private:
  struct Uses {
    Step write;
    std::vector<Step> reads;

    bool before(const Clock &clock) const {
      return clock.follows(write) && std::all_of(reads.begin(), reads.end(),
                                                 [&](Step read) { return clock.follows(read); });
    }
  };
  // Each range runs from its key to the next one's.
  using Ranges = std::map<uint64_t, Uses>;

  Ranges::iterator split(uint64_t at) {
    auto next = ranges_.lower_bound(at);
    if (next != ranges_.end() && next->first == at) return next;
    return ranges_.emplace_hint(next, at,
                                next == ranges_.begin() ? Uses{} : std::prev(next)->second);
  }

  // Merges neighbours whose work the host has seen finish, so that the map stays small.
  void forget_observed() {
    bool after_quiet = true;
    for (auto range = ranges_.begin(); range != ranges_.end();) {
      bool quiet = range->second.before(Clock());
      range = quiet && after_quiet ? ranges_.erase(range) : std::next(range);
      after_quiet = quiet;
    }
    sweep_at_ = 2 * ranges_.size() + kLeastSwept;
  }

  static constexpr size_t kLeastSwept = 32;
  Step allocated_;
  Ranges ranges_;
  size_t sweep_at_ = kLeastSwept;
};

}  // namespace fake

#endif  // UNIPOOL_TESTS_FAKE_DRIVER_HISTORY_H_
