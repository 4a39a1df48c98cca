/* A channel is a socket on which a receiver asks for the descriptors of a sender's mapped pages. */
#ifndef UNIPOOL_FEATURES_IPC_CHANNEL_H_
#define UNIPOOL_FEATURES_IPC_CHANNEL_H_

#include <stdbool.h>
#include <stdint.h>

/* A tensor can have thousands of pages, and a process may be allowed only 1,024 descriptors. */
enum { UNIPOOL_PAGES_AT_A_TIME = 32 };

/* The sender's pages in some slots of one view. */
typedef struct unipool_page_request {
  int64_t device;
  uint64_t view;
  uint64_t slot;
  uint64_t count;
} unipool_page_request;

typedef struct unipool_page_answer {
  int result; /* the sender's CUresult; CUDA_ERROR_INVALID_VALUE if it has no such pages */
  int count;
  int descriptors[UNIPOOL_PAGES_AT_A_TIME];
} unipool_page_answer;

/* Each is false if the other side has gone. Only an answer is sent without waiting. */
bool unipool_channel_ask(int channel, const unipool_page_request *request,
                         unipool_page_answer *answer);
bool unipool_channel_await_request(int channel, unipool_page_request *request);
bool unipool_channel_answer(int channel, const unipool_page_answer *answer);

/* An open descriptor keeps its page on the device. */
void unipool_page_answer_close(const unipool_page_answer *answer);

#endif /* UNIPOOL_FEATURES_IPC_CHANNEL_H_ */
