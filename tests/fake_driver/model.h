// The state of the fake driver, all under one lock.
#ifndef UNIPOOL_TESTS_FAKE_DRIVER_MODEL_H_
#define UNIPOOL_TESTS_FAKE_DRIVER_MODEL_H_

#include <array>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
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
constexpr auto kCaptureWrongThread = static_cast<CUresult>(908);

enum class Textures { kRefused, kReturnAfterWork, kReturnAtOnce };

struct Settings {
  int version;
  int devices;
  uint64_t capacity;
  bool pools;
  bool peers;
  bool integrated;
  Textures textures;
};
const Settings &settings();

int variable(const char *name, int fallback);

[[noreturn]] void violation(const char *format, ...) __attribute__((format(printf, 1, 2)));

// Holds the lock for one driver call, counts it, and says whether it is the one to fail.
class Call {
 public:
  Call(const char *name, uint64_t *&counter, int since);
  ~Call();
  Call(const Call &) = delete;
  Call &operator=(const Call &) = delete;
  CUresult injected() const { return injected_; }

 private:
  std::mutex &lock_;
  CUresult injected_ = CUDA_SUCCESS;
};

// One of the few calls that a host function may make.
#define FAKE_CALL_ANYWHERE(since)     \
  static uint64_t *counter = nullptr; \
  fake::Call call(__func__, counter, since)
// A call whose effect cannot sensibly fail does its work, and then returns call.injected().
#define FAKE_CALL_ALWAYS(since) \
  FAKE_CALL_ANYWHERE(since);    \
  if (fake::in_host_function()) return CUDA_ERROR_NOT_PERMITTED
#define FAKE_CALL(since)   \
  FAKE_CALL_ALWAYS(since); \
  if (call.injected()) return call.injected()
// A call that another thread's waiting cuMemFree holds up.
#define FAKE_CALL_BEHIND_FREES(since) \
  FAKE_CALL(since);                   \
  fake::wait_for_plain_frees()
#define FAKE_TRY(expression) \
  if (CUresult tried = (expression)) return tried

// Releases the lock until `done` holds, which is checked whenever a host function ends.
void wait_until(const std::function<bool()> &done);
void under_lock_and_wake(const std::function<void()> &action);
void wake_waiters();

bool in_host_function();
void run_as_host_function(CUhostFn function, void *argument);
// Runs it as a host function when this thread's driver call has released the lock.
void run_after_call(CUhostFn function, void *argument);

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
  const std::vector<Step> &steps() const { return steps_; }

 private:
  std::vector<Step> steps_;
};
// Blocks until the work has finished. The library's own threads may never need to, nor make a call
// that waits for work `of_any_stream`, which could have been queued a moment before.
void wait_for_work(const Clock &work, bool of_any_stream);

bool observed(Step step);
bool settled(Step step);

struct Capture;

struct Stream {
  CUcontext context = nullptr;
  int device = 0;
  bool blocking = false;
  uint32_t timeline = 0;
  Clock clock;
  std::shared_ptr<Capture> capture;
};

Stream new_stream(CUcontext context, bool blocking);
Step enqueue(Stream &stream);
// Says that the stream's last step frees pool memory, which only a synchronization settles.
void mark_free(const Stream &stream);
void order_after(Stream &stream, const Clock &earlier);
// All that is queued in the context and its green contexts, and all that this waits for.
Clock all_work(CUcontext context);
CUresult resolve(CUstream handle, Stream *&stream);
// As resolve, for a call that queues work, which a capture elsewhere can forbid.
CUresult resolve_for_work(CUstream handle, Stream *&stream);
CUresult synchronize_context(CUcontext context);
void destroy_streams_and_events(CUcontext context);

struct NodeParameters {
  CUgraphNodeType type;
  CUdeviceptr to = 0;
  CUdeviceptr from = 0;
  size_t size = 0;
};

// Runs `work` now, or at each launch if the stream is being captured. Only work with `parameters`
// is listed among a graph's nodes.
CUresult submit(Stream &stream, const std::function<void(Stream &)> &work,
                const std::optional<NodeParameters> &parameters = {});

}  // namespace fake

struct CUgraphNode_st {
  size_t stream;
  std::function<void(fake::Stream &)> work;
  std::optional<fake::NodeParameters> parameters;
  std::array<void *, 3> kernel_arguments{};
};

struct CUctx_st {
  unsigned long long id = 0;  // 0 while inactive
  int device = 0;
  CUcontext whole = this;  // the primary context, if this is a green one
  int frees_waiting = 0;
  std::optional<fake::Stream> legacy;
  fake::Clock blocking_work;
  fake::Clock foreign_work;  // of other contexts, that its streams wait for
};

namespace fake {

struct Capture {
  uint64_t id = 0;
  CUcontext context = nullptr;
  int mode = 0;
  std::thread::id thread;
  bool blocking = false;
  bool open = true;
  bool invalidated = false;
  std::vector<Stream *> streams;
  std::deque<CUgraphNode_st> nodes;
  std::vector<std::shared_ptr<void>> objects;
};

// Breaks the context's open captures, or only those of blocking streams. Says if there were any.
bool invalidate_captures(CUcontext context, bool only_blocking);
// For a stream that is destroyed in the middle of a capture.
void abandon_capture(Stream &stream);
// For a call that a capture forbids, depending on its mode and on the calling thread's.
CUresult require_relaxed();

CUresult check_device(int device);
CUresult current_context(CUcontext &context);
CUresult current_device(int &device);
CUcontext context_of(int device);  // the primary one
void wait_for_plain_frees();
void forget_textures(CUcontext context);

uint64_t device_free(int device);
bool take_from_device(int device, uint64_t size);
void release_to_device(int device, uint64_t size);

// Whether the bytes start in one allocation and run past its end.
bool overruns(CUdeviceptr address, size_t size);
bool is_allocated(CUdeviceptr address);
// A typed copy refuses such memory as its device side.
enum class Access { kRead, kWrite };
// Checks the order of the stream's `step` against earlier uses of the bytes, and records it.
void use(const Stream &stream, Step step, CUdeviceptr address, size_t size, Access access);
// A kernel, unlike a copy, needs peer access.
void require_peer_access(const Stream &stream, CUdeviceptr address);
void free_plain_memory_of(CUcontext context);
void release_settled_memory();
void release_memory_freed_on(const Stream &destroyed);

}  // namespace fake

#endif  // UNIPOOL_TESTS_FAKE_DRIVER_MODEL_H_
