#include "lib/features/neighbours/nvml.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "lib/features/neighbours/protocol.h"

typedef int list_processes(void *device, unsigned *count, unipool_process *found);

static struct {
  int (*start)(void);
  int (*device_by_uuid)(const char *uuid, void **device);
  list_processes *computing;
  list_processes *drawing;
} nvml;
static bool usable;

static bool find(void *library, const char *name, void *call) {
  void *address = dlsym(library, name);
  memcpy(call, (void *)&address, sizeof address);
  return address;
}

/* The lists' first versions, since drivers have differed over the later ones' layout. */
static void load(void) {
  void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  usable = library && find(library, "nvmlInit_v2", (void *)&nvml.start) &&
           find(library, "nvmlDeviceGetHandleByUUID", (void *)&nvml.device_by_uuid) &&
           find(library, "nvmlDeviceGetComputeRunningProcesses", (void *)&nvml.computing) &&
           find(library, "nvmlDeviceGetGraphicsRunningProcesses", (void *)&nvml.drawing) &&
           !nvml.start();
}

static unsigned list(list_processes *call, void *device, unipool_process *found, unsigned room) {
  return call(device, &room, found) ? 0 : room;
}

static bool is_among(const unipool_process *processes, unsigned count, unsigned pid) {
  while (count && processes[count - 1].pid != pid) count--;
  return count;
}

static int largest_first(const void *one, const void *other) {
  uint64_t first = ((const unipool_process *)one)->use;
  uint64_t second = ((const unipool_process *)other)->use;
  return (first < second) - (first > second);
}

unsigned unipool_nvml_processes(int ordinal, unipool_process found[UNIPOOL_MOST_PROCESSES]) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, load);
  unipool_device_uuid gpu;
  void *device;
  if (!usable || !unipool_device_uuid_of(&gpu, ordinal) || nvml.device_by_uuid(gpu.text, &device))
    return 0;
  unsigned computing = list(nvml.computing, device, found, UNIPOOL_MOST_PROCESSES);
  unsigned end =
      computing + list(nvml.drawing, device, found + computing, UNIPOOL_MOST_PROCESSES - computing);
  unsigned count = computing;
  /* A process that does both is in both lists, with its whole use. */
  for (unsigned index = computing; index < end; index++) {
    if (!is_among(found, computing, found[index].pid)) found[count++] = found[index];
  }
  qsort(found, count, sizeof *found, largest_first);
  return count;
}
