#include "lib/route/source.h"

#include <fcntl.h>
#include <link.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct bytes {
  const char *start;
  size_t size;
} bytes;

static bytes part(bytes whole, uint64_t offset, uint64_t size) {
  bool fits = offset <= whole.size && size <= whole.size - offset;
  return fits ? (bytes){whole.start + offset, size} : (bytes){whole.start, 0};
}

/* The whole file stands in if its table of sections has been stripped. */
static bytes section(bytes file, const char *name) {
  ElfW(Ehdr) head;
  ElfW(Shdr) each;
  memcpy(&head, file.start, sizeof head);
  bytes table = part(file, head.e_shoff, head.e_shnum * sizeof each);
  if (!table.size || head.e_shstrndx >= head.e_shnum) return file;
  memcpy(&each, table.start + head.e_shstrndx * sizeof each, sizeof each);
  bytes names = part(file, each.sh_offset, each.sh_size);
  for (size_t offset = 0; offset < table.size; offset += sizeof each) {
    memcpy(&each, table.start + offset, sizeof each);
    bytes called = part(names, each.sh_name, strlen(name) + 1);
    if (called.size && !memcmp(called.start, name, called.size))
      return part(file, each.sh_offset, each.sh_size);
  }
  return part(file, 0, 0);
}

static bool mentions(bytes text, const char *word) {
  return memmem(text.start, text.size, word, strlen(word));
}

static bool names_allocation(bytes text) {
  return mentions(text, "cuMemAlloc") || mentions(text, "cuMemCreate");
}

/* A static runtime imports nothing of CUDA's, and has the names that it looks up as constants. */
static unipool_source source_of(bytes file) {
  bytes imports = section(file, ".dynstr");
  bool looks_up = mentions(imports, "dlsym") || mentions(imports, "cuGetProcAddress");
  if (names_allocation(imports) || mentions(imports, "cuArrayCreate") ||
      mentions(imports, "cuArray3DCreate") || mentions(imports, "cuMipmappedArrayCreate") ||
      (looks_up && names_allocation(section(file, ".rodata")))) {
    return UNIPOOL_ASKS_DRIVER;
  }
  return mentions(imports, "cudaMalloc") ? UNIPOOL_ASKS_RUNTIME : UNIPOOL_ASKS_NOBODY;
}

unipool_source unipool_library_source(const char *path) {
  struct stat status;
  int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return UNIPOOL_ASKS_DRIVER;
  size_t size = fstat(file, &status) ? 0 : (size_t)status.st_size;
  void *start =
      size < sizeof(ElfW(Ehdr)) ? MAP_FAILED : mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0);
  close(file);
  if (start == MAP_FAILED) return UNIPOOL_ASKS_DRIVER;
  unipool_source source = source_of((bytes){start, size});
  munmap(start, size);
  return source;
}
