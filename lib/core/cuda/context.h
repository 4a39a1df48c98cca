/* Makes a context current, and holds the core's state for each context. */
#ifndef UNIPOOL_CORE_CUDA_CONTEXT_H_
#define UNIPOOL_CORE_CUDA_CONTEXT_H_

#include "lib/core/cuda/driver.h"

/* Within a scope a context is current, and other threads' captures do not restrict this one. */
typedef struct unipool_scope {
  bool pushed;
  CUstreamCaptureMode capture_mode;
} unipool_scope;

CUresult unipool_scope_enter(unipool_scope *scope, CUcontext context);
void unipool_scope_leave(unipool_scope *scope);

/* A context's state in marker.c. */
typedef struct unipool_markers {
  pthread_mutex_t lock;
  _Atomic uint64_t passed; /* the latest stamp that has passed */
  uint64_t latest;         /* stamp that was set */
  uint64_t outstanding;    /* markers set since one last passed */
  uint64_t *stamps;        /* by texture number */
  size_t capacity;
} unipool_markers;

typedef struct unipool_context {
  struct unipool_context *next; /* the device's other contexts follow its primary one */
  CUcontext handle;
  int device;
  uint32_t serial;     /* 0 for a primary context */
  _Atomic uint64_t id; /* the driver's, which a reset changes; 0 before CUDA 12.0 */
  /* A tiny plain allocation. Markers make textures of it, and it dies with the context. */
  _Atomic CUdeviceptr anchor;
  _Atomic uint64_t anchor_id;
  bool part_of_primary; /* a green context, whose work the primary one's markers cover */
  atomic_bool died;     /* never set for a primary context, which a reset brings back */
  unipool_markers markers;
} unipool_context;

/* Fills in the id and the anchor. The context is current. */
CUresult unipool_context_anchor(unipool_context *context);

/* Asks about the anchor, since a destroyed context's handle must not be used. */
bool unipool_context_lives(const unipool_context *context);

/* Whether a primary context still has this id, and so the streams and events made under it. */
bool unipool_context_unchanged(const unipool_context *context, uint64_t id);

#endif /* UNIPOOL_CORE_CUDA_CONTEXT_H_ */
