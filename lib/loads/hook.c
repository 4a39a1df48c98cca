/* Tells of each library that the process loads, whoever loads it, and changes none of them.
 *
 * The C runtime's start files have every library call __gmon_start__ before its constructors, if
 * the process has such a function. This is a library of its own, so that only a program that asks
 * for it has that name in its global scope. */
#include <stdatomic.h>

static void (*_Atomic listener)(void);

/* It is called with the loader's lock held. */
void unipool_listen_to_loads(void (*function)(void)) { listener = function; }

void __gmon_start__(void) {  // NOLINT(bugprone-reserved-identifier)
  void (*function)(void) = listener;
  if (function) function();
}
