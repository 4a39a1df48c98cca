#include "lib/intercept/imports.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "lib/core/support/clock.h"

/* A call, a function's address taken in code, and one stored in a table. */
#if defined(__x86_64__)
#define IS_IMPORT(type) \
  ((type) == R_X86_64_JUMP_SLOT || (type) == R_X86_64_GLOB_DAT || (type) == R_X86_64_64)
#elif defined(__aarch64__)
#define IS_IMPORT(type) \
  ((type) == R_AARCH64_JUMP_SLOT || (type) == R_AARCH64_GLOB_DAT || (type) == R_AARCH64_ABS64)
#else
#define IS_IMPORT(type) false
#endif

typedef struct walk {
  int wanted;          /* a position, or -1 */
  const void *address; /* or else something in the library, or NULL */
  unipool_library *found;
  int count;
  uint64_t loads;
} walk;

static int visit(struct dl_phdr_info *info, size_t size, void *argument) {
  (void)size;
  walk *now = argument;
  now->loads = info->dlpi_adds;
  bool is_wanted = now->count++ == now->wanted;
  if (!is_wanted && !now->address) return 0;
  snprintf(now->found->path, sizeof now->found->path, "%s", info->dlpi_name);
  now->found->base = info->dlpi_addr;
  now->found->segments = info->dlpi_phdr;
  now->found->segment_count = info->dlpi_phnum;
  return is_wanted || unipool_library_holds(now->found, now->address);
}

/* A child that is forked during a walk finds the loader's list locked for good, so each waits for
 * the other. The waits have a limit, since a walk may be held up by one that needs the forker. */
static atomic_int walks;
static atomic_int forks;

/* Keeps one thread from sealing a page that another is about to write. */
static pthread_mutex_t page_lock = PTHREAD_MUTEX_INITIALIZER;

static void await_none(const atomic_int *under_way) {
  uint64_t start = unipool_now();
  while (*under_way && unipool_pause(start, start + UNIPOOL_SECOND)) {
  }
}

static void before_fork(void) {
  forks++;
  await_none(&walks);
}

static void after_fork(void) { forks--; }

static void in_child(void) {
  pthread_mutex_init(&page_lock, NULL);
  forks = walks = 0;
}

__attribute__((constructor)) static void survive_forks(void) {
  pthread_atfork(before_fork, after_fork, in_child);
}

static bool take_walk(walk *now) {
  walks++;
  if (forks) {
    walks--;
    await_none(&forks);
    walks++;
  }
  bool found = dl_iterate_phdr(visit, now);
  walks--;
  return found;
}

int unipool_library_count(uint64_t *loads) {
  walk all = {.wanted = -1};
  take_walk(&all);
  *loads = all.loads;
  return all.count;
}

bool unipool_library_at(unipool_library *library, int position) {
  return take_walk(&(walk){.wanted = position, .found = library});
}

bool unipool_library_holding(unipool_library *library, const void *address) {
  return take_walk(&(walk){.wanted = -1, .address = address, .found = library});
}

static bool has_stem(const char *file, const char *stem) {
  return !strncmp(file, stem, strlen(stem)) && strchr(".-", file[strlen(stem)]);
}

bool unipool_library_is_called(const unipool_library *library, const char *real, const char *name) {
  if (!*library->path) return !strcmp(name, "self");
  size_t length = strlen(name);
  if (strchr(name, '/')) return !strncmp(real, name, length) && strchr("/", real[length]);
  const char *file = basename(library->path);
  return has_stem(file, name) || (!strncmp(file, "lib", 3) && has_stem(file + 3, name));
}

/* A library is listed before it is relocated. Opening it waits for the thread that loads it. */
bool unipool_library_keep(const unipool_library *library) {
  return !*library->path || dlopen(library->path, RTLD_LAZY | RTLD_NOLOAD);
}

bool unipool_library_find(unipool_library *library, const char *name, int *cursor) {
  char wanted[PATH_MAX];
  char real[PATH_MAX];
  bool is_path = strchr(name, '/');
  if (is_path && !(name = realpath(name, wanted))) return false;
  while (unipool_library_at(library, (*cursor)++)) {
    if ((!is_path || realpath(library->path, real)) &&
        unipool_library_is_called(library, real, name) && unipool_library_keep(library))
      return true;
  }
  return false;
}

static const ElfW(Phdr) * segment(const unipool_library *library, ElfW(Word) type) {
  for (int index = 0; index < library->segment_count; index++) {
    if (library->segments[index].p_type == type) return &library->segments[index];
  }
  return NULL;
}

static const ElfW(Phdr) * loaded_at(const unipool_library *library, uintptr_t address) {
  for (int index = 0; index < library->segment_count; index++) {
    const ElfW(Phdr) *each = &library->segments[index];
    if (each->p_type == PT_LOAD && address - (library->base + each->p_vaddr) < each->p_memsz)
      return each;
  }
  return NULL;
}

bool unipool_library_holds(const unipool_library *library, const void *address) {
  return loaded_at(library, (uintptr_t)address);
}

static bool store(const unipool_library *library, uintptr_t slot, void *function) {
  const ElfW(Phdr) *data = loaded_at(library, slot);
  if (!data || !(data->p_flags & PF_W)) return false;
  /* The loader has sealed the pages of this segment, except a last one that it only begins. */
  const ElfW(Phdr) *relro = segment(library, PT_GNU_RELRO);
  uintptr_t size = (uintptr_t)sysconf(_SC_PAGESIZE);
  uintptr_t page = slot & -size;
  uintptr_t start = relro ? library->base + relro->p_vaddr : 0;
  bool sealed = relro && page >= (start & -size) && page < ((start + relro->p_memsz) & -size);

  pthread_mutex_lock(&page_lock);
  bool writable = !sealed || !mprotect((void *)page, size, PROT_READ | PROT_WRITE);
  if (writable) __atomic_store_n((void **)slot, function, __ATOMIC_RELEASE);
  if (sealed) mprotect((void *)page, size, PROT_READ);
  pthread_mutex_unlock(&page_lock);
  return writable;
}

/* glibc has already added the base to these addresses, and other loaders have not. */
static const void *table_at(const unipool_library *library, ElfW(Addr) address) {
  return (const void *)(address < library->base ? library->base + address : address);
}

int unipool_library_rewrite(const unipool_library *library, unipool_chooser *choose,
                            void *argument) {
  const ElfW(Phdr) *dynamic = segment(library, PT_DYNAMIC);
  if (!dynamic) return 0;
  ElfW(Addr) tags[DT_NUM] = {0};
  for (const ElfW(Dyn) *entry = (void *)(library->base + dynamic->p_vaddr); entry->d_tag; entry++) {
    if (entry->d_tag > 0 && entry->d_tag < DT_NUM) tags[entry->d_tag] = entry->d_un.d_ptr;
  }
  const ElfW(Sym) *symbols = table_at(library, tags[DT_SYMTAB]);
  const char *names = table_at(library, tags[DT_STRTAB]);
  int rewritten = 0;
  for (int lazy = 0; lazy < 2; lazy++) {
    const ElfW(Rela) *entry = table_at(library, tags[lazy ? DT_JMPREL : DT_RELA]);
    for (size_t left = tags[lazy ? DT_PLTRELSZ : DT_RELASZ] / sizeof *entry; left--; entry++) {
      if (!IS_IMPORT(ELF64_R_TYPE(entry->r_info)) || entry->r_addend) continue;
      /* A function that the library defines is its own stub, which goes on to ask dlsym. */
      const ElfW(Sym) *symbol = &symbols[ELF64_R_SYM(entry->r_info)];
      uintptr_t slot = library->base + entry->r_offset;
      if (symbol->st_shndx || slot % sizeof(void *)) continue;
      const void *current = __atomic_load_n((void **)slot, __ATOMIC_ACQUIRE);
      void *function = choose(names + symbol->st_name, current, argument);
      if (function) rewritten += store(library, slot, function);
    }
  }
  return rewritten;
}

void *unipool_look_up_quietly(void *handle, const char *symbol) {
  void *function = dlsym(handle, symbol);
  if (!function) dlerror();
  return function;
}

void *unipool_driver_export(const char *symbol) {
  void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (!driver) dlerror();
  return driver ? unipool_look_up_quietly(driver, symbol) : NULL;
}
