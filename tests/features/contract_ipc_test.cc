// Mapped pages in a second process: the facts about the driver that sending rests on. Runs on the
// fake driver and on a real one.
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>

#include "tests/core/support.h"

namespace {

using namespace support;

constexpr size_t kPage = 16 * kMiB;

// The receiver is forked before CUDA starts. It ends with its script.
class TwoProcesses : public testing::Test {
 protected:
  void start(const std::function<void()> &script) {
    int ends[2];
    setenv("FAKE_CUDA_GPU", gpu_.c_str(), 1);
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    receiver_ = fork();
    socket_ = ends[receiver_ ? 0 : 1];
    close(ends[receiver_ ? 1 : 0]);
    use_device();
    stream = new_stream();
    if (receiver_) return MUST(wrap_set_option("pool", "mapped"));
    script();
    fflush(nullptr);
    _exit(HasFailure());
  }

  void TearDown() override {
    int status = 0;
    close(socket_);
    waitpid(receiver_, &status, 0);
    unlink(gpu_.c_str());
    EXPECT_EQ(status, 0) << "the receiver failed";
  }

  void send_block(void *ptr) {
    unipool_export exported;
    int channel;
    MUST(unipool_adapter_export(ptr, &exported, &channel));
    MUST(unipool_adapter_serve_pages(&channel));
    pass(sendmsg, &exported, &channel);
    close(channel);
  }

  // Where the block's first page lies here.
  char *receive() {
    int channel = -1;
    int device = -1;
    pass(recvmsg, &received, &channel);
    MUST(unipool_adapter_open_pool(&import, &device, &received, channel));
    close(channel);
    return open(received);
  }

  char *open(const unipool_export &exported) {
    void *start = nullptr;
    MUST(unipool_adapter_open_segment(import, &exported, &start));
    return static_cast<char *>(start);
  }

  void meet() const {
    char byte = 0;
    MUST(write(socket_, &byte, 1) != 1 || read(socket_, &byte, 1) != 1);
  }

  CUstream stream = nullptr;
  unipool_import *import = nullptr;
  unipool_export received = {};

 private:
  template <typename Call>
  void pass(Call call, unipool_export *exported, int *descriptor) const {
    alignas(cmsghdr) char room[CMSG_SPACE(sizeof(int))] = {};
    iovec part = {exported, sizeof *exported};
    msghdr message = {nullptr, 0, &part, 1, room, sizeof room, 0};
    cmsghdr *header = CMSG_FIRSTHDR(&message);
    *header = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(header), descriptor, sizeof(int));
    MUST(call(socket_, &message, 0) != sizeof *exported);
    memcpy(descriptor, CMSG_DATA(header), sizeof(int));
  }

  std::string gpu_ = testing::TempDir() + "ipc_gpu_" + std::to_string(getpid());
  pid_t receiver_ = 0;
  int socket_ = -1;
};

// Descriptors are numbered from the lowest that is free.
void allow_only_more_descriptors(int count) {
  rlimit limit;
  int lowest = dup(2);
  close(lowest);
  MUST(getrlimit(RLIMIT_NOFILE, &limit));
  limit.rlim_cur = lowest + count;
  MUST(setrlimit(RLIMIT_NOFILE, &limit));
}

TEST_F(TwoProcesses, ShareMorePagesThanEitherMayHaveDescriptors) {
  constexpr unsigned kPages = 110;
  start([&] {
    put(alloc(kKiB, stream), 0, stream);
    allow_only_more_descriptors(70);
    char *pages = receive();
    for (unsigned page = 0; page < kPages; page++)
      EXPECT_EQ(get(pages + page * kPage, stream), page);
    put(pages + kPages * kPage - 4, 7, stream);
    MUST(cuStreamSynchronize(stream));
    meet();
  });
  auto *block = static_cast<char *>(alloc(kPages * kPage, stream));
  for (unsigned page = 0; page < kPages; page++) put(block + page * kPage, page, stream);
  MUST(cuStreamSynchronize(stream));
  allow_only_more_descriptors(70);
  send_block(block);
  meet();
  EXPECT_EQ(get(block + kPages * kPage - 4, stream), 7U);
}

TEST_F(TwoProcesses, KeepAPageThatWasImportedTwiceWhenOneMappingEnds) {
  start([&] {
    char *both = receive();
    unipool_export first = received;
    first.pages = 1;
    char *one = open(first);
    EXPECT_NE(one, both);
    EXPECT_EQ(open(first), one);
    MUST(unipool_adapter_close_segment(import, &received));
    MUST(unipool_adapter_close_segment(import, &first));
    EXPECT_EQ(get(one, stream), 5U);
    meet();
  });
  void *block = alloc(2 * kPage, stream);
  put(block, 5, stream);
  MUST(cuStreamSynchronize(stream));
  send_block(block);
  meet();
}

TEST_F(TwoProcesses, ReturnPagesOnceBothHaveDroppedThem) {
  constexpr size_t kSize = 64 * kPage;
  start([&] {
    get(receive(), stream);
    meet();
    meet();
    MUST(unipool_adapter_close_segment(import, &received));
    meet();
    meet();
  });
  void *block = alloc(kSize, stream);
  send_block(block);
  meet();
  const uint64_t before = stats().device_free;
  meet();
  meet();
  release(block, stream);
  expect_nothing_held();
  EXPECT_GE(stats().device_free, before + kSize - 4 * kPage);
  meet();
}

TEST_F(TwoProcesses, LeaveAReceiverItsPagesAfterTheSenderHasFreedThem) {
  start([&] {
    char *pages = receive();
    meet();
    meet();
    EXPECT_EQ(get(pages, stream), 5U);
    MUST(unipool_adapter_close_segment(import, &received));
    void *again = nullptr;
    EXPECT_EQ(unipool_adapter_open_segment(import, &received, &again), UNIPOOL_INVALID_POINTER);
    EXPECT_MENTIONS(unipool_last_error(), "has freed");
    meet();
  });
  void *block = alloc(2 * kPage, stream);
  put(block, 5, stream);
  MUST(cuStreamSynchronize(stream));
  send_block(block);
  meet();
  release(block, stream);
  expect_nothing_held();
  put(alloc(2 * kPage, stream), 6, stream);  // perhaps at the same address
  MUST(cuStreamSynchronize(stream));
  meet();
  meet();
}

TEST_F(TwoProcesses, MapAndUnmapBesideABusyStreamWhichAReceiversMarkerShows) {
  start([&] {
    get(receive(), stream);
    EXPECT_TRUE(unipool_adapter_is_idle(0));
    Gate busy(stream, 5s);
    EXPECT_FALSE(unipool_adapter_is_idle(0));
    MUST(unipool_adapter_close_segment(import, &received));
    open(received);
    EXPECT_TRUE(busy.holds());
    busy.open();
    MUST(cuStreamSynchronize(stream));
    EXPECT_TRUE(unipool_adapter_is_idle(0));
    meet();
  });
  void *block = alloc(2 * kPage, stream);
  Gate busy(stream, 10s);
  send_block(block);
  meet();
  EXPECT_TRUE(busy.holds());
}

}  // namespace
