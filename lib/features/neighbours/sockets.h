/* Local sockets between processes of one user. Their names are abstract: they are in no folder, and
 * go with the process. No call blocks or raises a signal, and no child inherits a socket. */
#ifndef UNIPOOL_FEATURES_NEIGHBOURS_SOCKETS_H_
#define UNIPOOL_FEATURES_NEIGHBOURS_SOCKETS_H_

#include <poll.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* These two give -1 on failure. */
int unipool_socket_open(void);
int unipool_socket_accept(int listener);

void unipool_socket_close(int socket);

/* After a failure, the socket may be tried with another name. */
bool unipool_socket_listen(int socket, const char *name);
bool unipool_socket_connect(int socket, const char *name);

/* False if the other end is another user's. `pid` is 0 if it is in a container that we cannot see
 * into. */
bool unipool_socket_peer(int socket, int *pid);

/* False unless one whole message of exactly this size has passed. */
bool unipool_socket_send(int socket, const void *message, size_t size);
bool unipool_socket_receive(int socket, void *message, size_t size);

/* False if none is ready by the deadline, which may be UINT64_MAX. */
bool unipool_socket_await(struct pollfd *sockets, int count, uint64_t deadline);

#endif /* UNIPOOL_FEATURES_NEIGHBOURS_SOCKETS_H_ */
