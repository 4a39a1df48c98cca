#include "lib/core/support/options.h"

#include <ctype.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "lib/core/adapter.h"
#include "lib/core/support/message.h"
#include "lib/core/support/parse.h"

#define PREFIX "UNIPOOL_"

static unipool_option_row table[UNIPOOL_MOST_OPTIONS] = {UNIPOOL_OPTIONS(UNIPOOL_OPTION_ROW)};
static int rows = UNIPOOL_CORE_OPTIONS;

_Atomic uint64_t unipool_option_values[UNIPOOL_MOST_OPTIONS];

static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char texts[UNIPOOL_MOST_OPTIONS][UNIPOOL_OPTION_CAPACITY];
static const char *refusals[UNIPOOL_MOST_OPTIONS];
static atomic_bool pool_fixed;

void unipool_option_add(unipool_option_row row) { table[rows++] = row; }

/* Fills `text` with the cleaned value. Returns NULL, or the reason for refusing it. */
static const char *parse(int option, const char *typed, char *text, uint64_t *value) {
  size_t length = unipool_parse_strip(&typed);
  if (!length) length = strlen(typed = table[option].fallback);
  snprintf(text, UNIPOOL_OPTION_CAPACITY, "%.*s", (int)length, typed);
  if (length >= UNIPOOL_OPTION_CAPACITY) return "it is too long";
  bool is_auto = !strcmp(table[option].fallback, "auto") && !strcasecmp(text, "auto");
  *value = UNIPOOL_AUTO;
  switch (table[option].kind) {
    case UNIPOOL_SIZE:
      return is_auto ? NULL : unipool_parse_size(text, value);
    case UNIPOOL_DURATION:
      return is_auto ? NULL : unipool_parse_duration(text, value);
    case UNIPOOL_FLAG: {
      const char *refusal = is_auto ? NULL : unipool_parse_flag(text, value);
      return refusal && *table[option].choices ? "it is not one of: " : refusal;
    }
    case UNIPOOL_CHOICE:
      return unipool_parse_choice(text, table[option].choices, value);
    default:
      /* "off" is never meant as a name. */
      if (!unipool_parse_flag(text, value) && !*value && !*table[option].fallback) *text = '\0';
      *value = *text != '\0';
      return NULL;
  }
}

static unipool_status refuse(int option, const char *text, const char *refusal) {
  return unipool_fail(UNIPOOL_INVALID_ARGUMENT, "%s (option %s) cannot be \"%.80s\": %s%s",
                      table[option].variable, table[option].name, text, refusal,
                      table[option].choices);
}

static int nearest(const char *name, size_t length, size_t *distance) {
  int best = 0;
  *distance = SIZE_MAX;
  for (int option = 0; option < rows; option++) {
    size_t edits = unipool_parse_distance(name, length, table[option].name);
    /* A name with words added or left out is nearer than its count of edits says. */
    char typed[64];
    snprintf(typed, sizeof typed, "%.*s", (int)length, name);
    if (edits && (strcasestr(typed, table[option].name) || strcasestr(table[option].name, typed))) {
      edits = 1;
    }
    if (edits < *distance) {
      best = option;
      *distance = edits;
    }
  }
  return best;
}

static void warn_of_misspelt_variables(void) {
  for (char **entry = environ; entry && *entry; entry++) {
    if (strncasecmp(*entry, PREFIX, strlen(PREFIX)) != 0) continue;
    size_t length = strcspn(*entry, "=");
    size_t distance;
    int option = nearest(*entry + strlen(PREFIX), length - strlen(PREFIX), &distance);
    if (distance || strncmp(*entry, table[option].variable, length) != 0) {
      unipool_warn("ignoring the unknown variable %.*s; did you mean %s?", (int)length, *entry,
                   table[option].variable);
    }
  }
}

static void lock_options(void) { pthread_mutex_lock(&lock); }
static void unlock_options(void) { pthread_mutex_unlock(&lock); }

static void read_variables(void) {
  for (int option = 0; option < rows; option++) {
    const char *typed = getenv(table[option].variable);
    uint64_t value = 0;
    refusals[option] = parse(option, typed ? typed : "", texts[option], &value);
    unipool_option_values[option] = refusals[option] ? 0 : value;
  }
  warn_of_misspelt_variables();
  pthread_atfork(lock_options, unlock_options, unlock_options);
}

static unipool_status find(const char *name, int *option) {
  if (!name) return unipool_fail(UNIPOOL_INVALID_ARGUMENT, "the option's name is NULL");
  pthread_once(&once, read_variables);
  const char *bare = strncasecmp(name, PREFIX, strlen(PREFIX)) ? name : name + strlen(PREFIX);
  size_t distance;
  *option = nearest(bare, strlen(bare), &distance);
  if (!distance) return UNIPOOL_OK;
  return unipool_fail(UNIPOOL_INVALID_ARGUMENT, "there is no option \"%.80s\"; did you mean %s?",
                      name, table[*option].name);
}

unipool_status unipool_options_load(void) {
  pthread_once(&once, read_variables);
  unipool_status status = UNIPOOL_OK;
  lock_options();
  for (int option = 0; option < rows && !status; option++) {
    if (refusals[option]) status = refuse(option, texts[option], refusals[option]);
  }
  unlock_options();
  return status;
}

unipool_status unipool_option_store(const char *name, const char *value, unipool_option *stored) {
  int option;
  UNIPOOL_TRY(find(name, &option));
  char text[UNIPOOL_OPTION_CAPACITY];
  uint64_t parsed = 0;
  const char *refusal = parse(option, value ? value : "", text, &parsed);
  if (refusal) return refuse(option, text, refusal);
  if (option == UNIPOOL_OPTION_POOL && pool_fixed && parsed != unipool_option_values[option]) {
    return unipool_fail(UNIPOOL_INVALID_ARGUMENT,
                        "UNIPOOL_POOL (option pool) cannot change once a device is in use");
  }
  lock_options();
  memcpy(texts[option], text, strlen(text) + 1);
  refusals[option] = NULL;
  unipool_option_values[option] = parsed;
  unlock_options();
  *stored = (unipool_option)option;
  return UNIPOOL_OK;
}

bool unipool_adapter_option_is_on(const char *name) {
  int option;
  return !find(name, &option) && unipool_option_value((unipool_option)option);
}

unipool_status unipool_get_option(const char *name, char *value, size_t capacity) {
  int option;
  UNIPOOL_TRY(find(name, &option));
  unipool_status status = UNIPOOL_OK;
  lock_options();
  size_t needed = strlen(texts[option]) + 1;
  if (refusals[option]) {
    status = refuse(option, texts[option], refusals[option]);
  } else if (!value || capacity < needed) {
    status = unipool_fail(UNIPOOL_INVALID_ARGUMENT, "option %s needs %zu bytes", name, needed);
  } else {
    memcpy(value, texts[option], needed);
    for (char *c = value; table[option].kind == UNIPOOL_CHOICE && *c; c++) *c = (char)tolower(*c);
  }
  unlock_options();
  return status;
}

uint64_t unipool_option_bytes(unipool_option option, uint64_t total) {
  uint64_t value = unipool_option_value(option);
  if (value == UNIPOOL_AUTO || !(value & UNIPOOL_SHARE)) return value;
  return total * (value & ~UNIPOOL_SHARE) / 1000000;
}

void unipool_options_fix_pool(void) { pool_fixed = true; }

const char *unipool_adapter_option_name(int index) {
  return index >= 0 && index < rows ? table[index].name : NULL;
}

bool unipool_adapter_option_is_switch(int index) {
  return index >= 0 && index < rows && table[index].kind == UNIPOOL_FLAG;
}
