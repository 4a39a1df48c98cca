#include "lib/features/ipc/channel.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

typedef struct rights {
  _Alignas(struct cmsghdr) char bytes[CMSG_SPACE(UNIPOOL_PAGES_AT_A_TIME * sizeof(int))];
} rights;

/* Messages are small, and so arrive whole. */
static bool receive(int channel, struct msghdr *message) {
  ssize_t size;
  while ((size = recvmsg(channel, message, MSG_CMSG_CLOEXEC)) < 0 && errno == EINTR) {
  }
  return size == (ssize_t)message->msg_iov->iov_len;
}

bool unipool_channel_ask(int channel, const unipool_page_request *request,
                         unipool_page_answer *answer) {
  rights room;
  struct msghdr message = {.msg_iov = &(struct iovec){&answer->result, sizeof answer->result},
                           .msg_iovlen = 1,
                           .msg_control = &room,
                           .msg_controllen = sizeof room};
  if (send(channel, request, sizeof *request, MSG_NOSIGNAL) < 0 || !receive(channel, &message))
    return false;
  const struct cmsghdr *header = CMSG_FIRSTHDR(&message);
  size_t size = header ? header->cmsg_len - CMSG_LEN(0) : 0;
  answer->count = (int)(size / sizeof(int));
  if (size) memcpy(answer->descriptors, CMSG_DATA(header), size);
  return true;
}

bool unipool_channel_await_request(int channel, unipool_page_request *request) {
  struct iovec part = {request, sizeof *request};
  return receive(channel, &(struct msghdr){.msg_iov = &part, .msg_iovlen = 1});
}

bool unipool_channel_answer(int channel, const unipool_page_answer *answer) {
  rights room = {{0}};
  int result = answer->result;
  struct msghdr message = {.msg_iov = &(struct iovec){&result, sizeof result}, .msg_iovlen = 1};
  size_t size = (size_t)answer->count * sizeof(int);
  if (size) {
    message.msg_control = &room;
    message.msg_controllen = CMSG_SPACE(size);
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    *header = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(size), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(header), answer->descriptors, size);
  }
  return sendmsg(channel, &message, MSG_NOSIGNAL | MSG_DONTWAIT) > 0;
}

void unipool_page_answer_close(const unipool_page_answer *answer) {
  for (int index = 0; index < answer->count; index++) close(answer->descriptors[index]);
}
