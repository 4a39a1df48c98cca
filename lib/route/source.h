/* Reads a library's file, to find whom it could ask for memory of the card. */
#ifndef UNIPOOL_ROUTE_SOURCE_H_
#define UNIPOOL_ROUTE_SOURCE_H_

typedef enum unipool_source {
  UNIPOOL_ASKS_NOBODY,
  UNIPOOL_ASKS_RUNTIME, /* the shared one */
  UNIPOOL_ASKS_DRIVER   /* or its file cannot be read */
} unipool_source;

unipool_source unipool_library_source(const char *path);

#endif /* UNIPOOL_ROUTE_SOURCE_H_ */
