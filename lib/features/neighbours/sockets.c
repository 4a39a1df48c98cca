#include "lib/features/neighbours/sockets.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "lib/core/support/clock.h"
#include "lib/core/support/locks.h"

enum { FLAGS = SOCK_CLOEXEC | SOCK_NONBLOCK, MOST_OPEN = 1024 };

/* A forked child would keep its parent's name and connections alive, so it closes these. A fork
 * waits for the lock, under which nothing else is called. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int opened[MOST_OPEN];
static int open_count;
static bool follows_forks;

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void leave_lock(void) { pthread_mutex_unlock(&lock); }

static void close_all(void) {
  while (open_count) close(opened[--open_count]);
  leave_lock();
}

static void follow_forks(void) {
  follows_forks = !pthread_atfork(take_lock, leave_lock, close_all);
}

static int add(int listener) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, follow_forks);
  int added = -1;
  take_lock();
  if (follows_forks && open_count < MOST_OPEN) {
    added = listener < 0 ? socket(AF_UNIX, SOCK_SEQPACKET | FLAGS, 0)
                         : accept4(listener, NULL, NULL, FLAGS);
  }
  if (added >= 0) opened[open_count++] = added;
  leave_lock();
  return added;
}

int unipool_socket_open(void) { return add(-1); }

int unipool_socket_accept(int listener) { return add(listener); }

void unipool_socket_close(int socket) {
  take_lock();
  for (int index = 0; index < open_count; index++) {
    if (opened[index] != socket) continue;
    opened[index] = opened[--open_count];
    close(socket);
    break;
  }
  leave_lock();
}

static socklen_t fill_address(struct sockaddr_un *address, const char *name) {
  size_t length = strnlen(name, sizeof address->sun_path - 1);
  *address = (struct sockaddr_un){.sun_family = AF_UNIX};
  memcpy(address->sun_path + 1, name, length);
  return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length);
}

bool unipool_socket_listen(int socket, const char *name) {
  struct sockaddr_un address;
  socklen_t size = fill_address(&address, name);
  return !bind(socket, (struct sockaddr *)&address, size) && !listen(socket, SOMAXCONN);
}

bool unipool_socket_connect(int socket, const char *name) {
  struct sockaddr_un address;
  socklen_t size = fill_address(&address, name);
  return !connect(socket, (struct sockaddr *)&address, size);
}

bool unipool_socket_peer(int socket, int *pid) {
  struct ucred peer;
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer})) return false;
  *pid = peer.pid;
  return peer.uid == geteuid();
}

bool unipool_socket_send(int socket, const void *message, size_t size) {
  return send(socket, message, size, MSG_NOSIGNAL) == (ssize_t)size;
}

bool unipool_socket_receive(int socket, void *message, size_t size) {
  return recv(socket, message, size, MSG_TRUNC) == (ssize_t)size;
}

bool unipool_socket_await(struct pollfd *sockets, int count, uint64_t deadline) {
  UNIPOOL_ASSERT_MAY_WAIT();
  for (;;) {
    uint64_t left = unipool_excess(deadline, unipool_now());
    struct timespec wait = {(time_t)(left / UNIPOOL_SECOND), (long)(left % UNIPOOL_SECOND)};
    int ready = ppoll(sockets, (nfds_t)count, deadline == UINT64_MAX ? NULL : &wait, NULL);
    if (ready >= 0 || errno != EINTR) return ready > 0;
  }
}
