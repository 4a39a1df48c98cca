// The state of the stand-in driver, all under one lock.
#ifndef UNIPOOL_TESTS_FAKE_DRIVER_MODEL_H_
#define UNIPOOL_TESTS_FAKE_DRIVER_MODEL_H_

#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "tests/fake_driver/cuda.h"

namespace fake {

constexpr auto kInvalidValue = static_cast<CUresult>(1);
constexpr auto kNotInitialized = static_cast<CUresult>(3);
constexpr auto kNoDevice = static_cast<CUresult>(100);
constexpr auto kInvalidDevice = static_cast<CUresult>(101);
constexpr auto kInvalidContext = static_cast<CUresult>(201);
constexpr auto kInvalidHandle = static_cast<CUresult>(400);
constexpr auto kNotSupported = static_cast<CUresult>(801);
constexpr auto kCaptureUnsupported = static_cast<CUresult>(900);
constexpr auto kCaptureInvalidated = static_cast<CUresult>(901);

struct Settings {
  int version;
  int devices;
  uint64_t capacity;
  bool pools;
  bool peers;
};
const Settings &settings();

[[noreturn]] void violation(const char *format, ...) __attribute__((format(printf, 1, 2)));

// Holds the lock for one driver call, counts it, and says whether it is the one to fail.
class Call {
 public:
  Call(const char *name, uint64_t *&counter, int since);
  ~Call() { lock_.unlock(); }
  Call(const Call &) = delete;
  Call &operator=(const Call &) = delete;
  CUresult injected() const { return injected_; }

 private:
  std::mutex &lock_;
  CUresult injected_ = CUDA_SUCCESS;
};

// A call whose effect cannot sensibly fail does its work, and then returns call.injected().
#define FAKE_CALL_ALWAYS(since)       \
  static uint64_t *counter = nullptr; \
  fake::Call call(__func__, counter, since)
#define FAKE_CALL(since)   \
  FAKE_CALL_ALWAYS(since); \
  if (call.injected()) return call.injected()
#define FAKE_TRY(expression) \
  if (CUresult tried = (expression)) return tried

// Releases the lock until `done` holds, which is checked whenever a host function ends.
void wait_until(const std::function<bool()> &done);
void under_lock_and_wake(const std::function<void()> &action);

// One operation: the nth on a timeline. Every stream has a timeline that outlives it.
struct Step {
  uint32_t timeline = 0;
  uint64_t nth = 0;
};

// A vector clock: the steps that some point comes after.
class Clock {
 public:
  void add(Step step);
  void merge(const Clock &other);
  bool follows(Step step) const;  // directly, or because the host has seen the step finish
  bool finished() const;          // no host function holds any of it up
  // A query tells the host only. A synchronization also lets the pools release what was freed.
  void observe(bool settles) const;

 private:
  std::vector<Step> steps_;
};
bool settled(Step step);

struct Capture;

struct Stream {
  int device = 0;
  bool blocking = false;
  uint32_t timeline = 0;
  Clock clock;
  std::shared_ptr<Capture> capture;
};

Stream new_stream(int device, bool blocking);
Step enqueue(Stream &stream);
CUresult resolve(CUstream handle, Stream *&stream);
// As resolve, for a call that queues work, which a capture elsewhere can forbid.
CUresult resolve_for_work(CUstream handle, Stream *&stream);
// Runs `work` now, or at each launch if the stream is being captured.
CUresult submit(Stream &stream, const std::function<void(Stream &)> &work);
CUresult synchronize_device(int device);
void destroy_streams_and_events(int device);

struct Capture {
  uint64_t id = 0;
  int device = 0;
  bool blocking = false;
  bool open = true;
  bool invalidated = false;
  std::vector<Stream *> streams;
  struct Node {
    size_t stream;
    std::function<void(Stream &)> work;
  };
  std::vector<Node> nodes;
  std::vector<std::shared_ptr<void>> objects;
};

// Breaks the device's open captures, or only those of blocking streams. Says if there were any.
bool invalidate_captures(int device, bool only_blocking);
bool blocking_capture_open(int device);
// For a call that any capture forbids to a thread that has not relaxed its mode.
CUresult require_relaxed();

CUresult current_device(int &device);
CUcontext context_of(int device);
void release_above_thresholds();

}  // namespace fake

#endif  // UNIPOOL_TESTS_FAKE_DRIVER_MODEL_H_
