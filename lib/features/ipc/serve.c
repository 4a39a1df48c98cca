/* Gives receivers the descriptors of mapped pages. Each channel has a thread, so that a receiver
 * never waits for the sender's interpreter. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "lib/core/policy/background.h"
#include "lib/core/support/message.h"
#include "lib/features/ipc/channel.h"

typedef struct channel {
  struct channel *next;
  int socket;
} channel;

/* A fork waits for it. A child must keep no page's descriptor, and no channel, on which a receiver
 * would wait for ever after our end. It comes after the slow path's lock. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static channel *channels;

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void leave_lock(void) { pthread_mutex_unlock(&lock); }

static void close_in_child(void) {
  for (; channels; channels = channels->next) close(channels->socket);
  leave_lock();
}

static void follow_forks(void) { pthread_atfork(take_lock, leave_lock, close_in_child); }

static CUresult export_pages(const unipool_memory *memory, const unipool_page_request *request,
                             unipool_page_answer *answer) {
  int region = (int)(request->view >> UNIPOOL_VIEW_REGION_SHIFT);
  if (region > memory->last_region || unipool_memory_sleeps(memory, region))
    return CUDA_ERROR_INVALID_VALUE;
  const unipool_view *view = unipool_memory_pages(memory, region)->views;
  while (view && view->number != request->view) view = view->next;
  if (!view || request->count > UNIPOOL_PAGES_AT_A_TIME ||
      request->count > unipool_excess(view->length, request->slot))
    return CUDA_ERROR_INVALID_VALUE;
  for (; (uint64_t)answer->count < request->count; answer->count++) {
    const unipool_page *page = view->slots[request->slot + (uint64_t)answer->count];
    if (!page) return CUDA_ERROR_INVALID_VALUE;
    int *descriptor = &answer->descriptors[answer->count];
    CUresult result = unipool_cuda.page_export(descriptor, page->handle,
                                               CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    if (result) return result;
    fcntl(*descriptor, F_SETFD, FD_CLOEXEC);
  }
  return CUDA_SUCCESS;
}

/* The descriptors are closed under the slow path's lock, so no trim finds one open. */
static bool answer_request(int socket, const unipool_page_request *request) {
  unipool_pool_state *pool = unipool_pool_started((int)request->device);
  unipool_scope scope;
  if (!pool || !unipool_background_enter(pool, &scope)) return false;
  unipool_page_answer answer = {0};
  unipool_slow_path_lock(pool);
  take_lock();
  answer.result = (int)export_pages(&pool->memory, request, &answer);
  bool sent = unipool_channel_answer(socket, &answer);
  unipool_page_answer_close(&answer);
  leave_lock();
  unipool_slow_path_unlock(pool);
  unipool_scope_leave(&scope);
  return sent;
}

static void end(channel *ended) {
  take_lock();
  channel **link = &channels;
  while (*link != ended) link = &(*link)->next;
  *link = ended->next;
  close(ended->socket);
  leave_lock();
  free(ended);
}

static void *serve(void *argument) {
  channel *own = argument;
  unipool_page_request request;
  for (bool goes_on = true; goes_on && unipool_channel_await_request(own->socket, &request) &&
                            unipool_background_begin();) {
    goes_on = answer_request(own->socket, &request);
    unipool_background_end();
  }
  end(own);
  return NULL;
}

unipool_status unipool_adapter_serve_pages(int *descriptor) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, follow_forks);
  channel *added = malloc(sizeof *added);
  if (!added) return unipool_fail_host_memory();
  int ends[2];
  take_lock();
  int error = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) ? errno : 0;
  if (!error) {
    *added = (channel){channels, ends[0]};
    channels = added;
  }
  leave_lock();
  if (error) {
    free(added);
    return unipool_fail(UNIPOOL_UNAVAILABLE, "cannot open a socket: %s", strerror(error));
  }
  if (unipool_background_start("unipool-ipc", serve, added)) {
    *descriptor = ends[1];
    return UNIPOOL_OK;
  }
  end(added);
  close(ends[1]);
  return unipool_fail(UNIPOOL_OUT_OF_HOST_MEMORY, "cannot start a thread for a receiver");
}
