/* Finds loaded libraries, looks up their exports, and rewrites their ELF import tables. */
#ifndef UNIPOOL_INTERCEPT_IMPORTS_H_
#define UNIPOOL_INTERCEPT_IMPORTS_H_

#include <limits.h>
#include <link.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct unipool_library {
  char path[PATH_MAX]; /* empty for the program itself */
  ElfW(Addr) base;
  const ElfW(Phdr) * segments;
  int segment_count;
} unipool_library;

/* How many libraries are loaded. They are listed oldest first, and `loads` only ever grows. */
int unipool_library_count(uint64_t *loads);

bool unipool_library_at(unipool_library *library, int position);

bool unipool_library_holding(unipool_library *library, const void *address);

/* A name is "self", the real path of a library or of a folder above it, or a file's name, which may
 * lack its "lib" and whatever follows a '.' or a '-'. `real` is the library's real path. */
bool unipool_library_is_called(const unipool_library *library, const char *real, const char *name);

/* Makes a library safe to rewrite. False if it has gone. */
bool unipool_library_keep(const unipool_library *library);

/* Finds and keeps the next library called `name`, from a `cursor` that starts at 0. */
bool unipool_library_find(unipool_library *library, const char *name, int *cursor);

bool unipool_library_holds(const unipool_library *library, const void *address);

/* Gives the function that an import should point at in place of `current`, or NULL to leave it. */
typedef void *unipool_chooser(const char *symbol, const void *current, void *argument);

/* Returns how many imports it has changed. */
int unipool_library_rewrite(const unipool_library *library, unipool_chooser *choose,
                            void *argument);

/* dlsym for a library that has called dlsym itself. Its own lookup may yet succeed, so this leaves
 * no error for it to find. */
void *unipool_look_up_quietly(void *handle, const char *symbol);

/* The driver's own function, or NULL if it lacks that or is not loaded. */
void *unipool_driver_export(const char *symbol);

#endif /* UNIPOOL_INTERCEPT_IMPORTS_H_ */
