#include "lib/core/support/parse.h"

#include <ctype.h>
#include <stdbool.h>
#include <string.h>
#include <strings.h>

__extension__ typedef unsigned __int128 wide;

typedef struct unit {
  const char *spellings;
  uint64_t scale;
} unit;

static bool find_word(const char *word, const char *list, uint64_t *index) {
  size_t length = strlen(word);
  for (*index = 0; *list; ++*index) {
    size_t span = strcspn(list, ",");
    if (span == length && !strncasecmp(word, list, span)) return true;
    list += span + strspn(list + span, ", ");
  }
  return false;
}

static bool is_one_of(const char *word, const char *list) {
  uint64_t index;
  return find_word(word, list, &index);
}

static bool is_off(const char *text) { return is_one_of(text, "off, none, no, false"); }

/* A decimal is kept as digits / divisor, because strtod follows the locale and rounds. */
typedef struct number {
  wide digits;
  uint64_t divisor;
  const char *suffix;
} number;

static const char *read_number(const char *text, number *read) {
  if (*text == '-') return "it cannot be negative";
  if (*text == '+') text++;
  *read = (number){.divisor = 1};
  bool point = false;
  bool any = false;
  for (; isdigit((unsigned char)*text) || (*text == '.' && !point); text++) {
    if (*text == '.') {
      point = true;
      continue;
    }
    any = true;
    if (read->divisor == 1000000000) continue;
    if (point) read->divisor *= 10;
    read->digits = read->digits * 10 + (unsigned)(*text - '0');
    if (read->digits / read->divisor >= UNIPOOL_SHARE) return "it is too large";
  }
  if (*text == ',') return "a comma is ambiguous; write a decimal point and no separators";
  if (!any) return "it does not start with a number";
  while (isspace((unsigned char)*text)) text++;
  if (!strncmp(text, "\xc2\xa0", 2)) text += 2; /* a no-break space, from pasted text */
  read->suffix = text;
  return NULL;
}

static const char *scale(const number *read, uint64_t factor, uint64_t *value) {
  if (read->digits / read->divisor > UNIPOOL_SHARE / factor) return "it is too large";
  wide scaled = read->digits * factor / read->divisor;
  if (scaled >= UNIPOOL_SHARE) return "it is too large";
  /* Zero turns most options off, which is not what a tiny value asks for. */
  *value = scaled || !read->digits ? (uint64_t)scaled : 1;
  return NULL;
}

static const unit *find_unit(const char *suffix, const unit *units) {
  while (units->scale && !is_one_of(suffix, units->spellings)) units++;
  return units->scale ? units : NULL;
}

const char *unipool_parse_size(const char *text, uint64_t *size) {
  static const unit units[] = {{"k, kb, ki, kib", 1ULL << 10},
                               {"m, mb, mi, mib", 1ULL << 20},
                               {"g, gb, gi, gib", 1ULL << 30},
                               {"t, tb, ti, tib", 1ULL << 40},
                               {NULL, 0}};
  *size = 0;
  if (is_off(text)) return NULL;
  number read;
  const char *refusal = read_number(text, &read);
  if (refusal) return refusal;
  if (!strcmp(read.suffix, "%")) {
    if (read.digits > (wide)100 * read.divisor) return "a share cannot be over 100%";
    refusal = scale(&read, 10000, size);
    if (*size) *size |= UNIPOOL_SHARE;
    return refusal;
  }
  if (!*read.suffix || is_one_of(read.suffix, "b, byte, bytes")) {
    if (read.divisor > 1 && read.digits && read.digits <= read.divisor) {
      return "write a share of the GPU as a percentage, such as 80%";
    }
    if (read.digits % read.divisor) return "a fraction needs a unit, as in 1.5GiB";
    return scale(&read, 1, size);
  }
  const unit *found = find_unit(read.suffix, units);
  return found ? scale(&read, found->scale, size) : "the unit is not K, M, G, T or %";
}

const char *unipool_parse_duration(const char *text, uint64_t *nanoseconds) {
  static const unit units[] = {{"ms", 1000000},
                               {"s, sec, secs, second, seconds", 1000000000},
                               {"m, min, mins, minute, minutes", 60000000000},
                               {"h, hour, hours", 3600000000000},
                               {NULL, 0}};
  *nanoseconds = 0;
  if (is_off(text)) return NULL;
  number read;
  const char *refusal = read_number(text, &read);
  if (refusal) return refusal;
  const unit *found = find_unit(*read.suffix ? read.suffix : "s", units);
  return found ? scale(&read, found->scale, nanoseconds) : "the unit is not ms, s, min or h";
}

const char *unipool_parse_flag(const char *text, uint64_t *flag) {
  *flag = is_one_of(text, "1, on, yes, true");
  return *flag || is_off(text) || !strcmp(text, "0") ? NULL : "it is neither on nor off";
}

const char *unipool_parse_choice(const char *text, const char *choices, uint64_t *index) {
  return find_word(text, choices, index) ? NULL : "it is not one of: ";
}

size_t unipool_parse_strip(const char **text) {
  const char *start = *text;
  const char *end = start + strlen(start);
  while (isspace((unsigned char)*start)) start++;
  while (end > start && isspace((unsigned char)end[-1])) end--;
  /* An env file keeps the quotes that a shell would have removed. */
  if (end - start >= 2 && (*start == '"' || *start == '\'') && end[-1] == *start) {
    start++;
    end--;
  }
  *text = start;
  return (size_t)(end - start);
}

size_t unipool_parse_distance(const char *typed, size_t length, const char *known) {
  enum { LONGEST = 32 };
  size_t width = strnlen(known, LONGEST);
  size_t row[LONGEST + 1];
  for (size_t j = 0; j <= width; j++) row[j] = j;
  for (size_t i = 0; i < length; i++) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= width; j++) {
      size_t best = diagonal + (tolower((unsigned char)typed[i]) != known[j - 1]);
      if (row[j] + 1 < best) best = row[j] + 1;
      if (row[j - 1] + 1 < best) best = row[j - 1] + 1;
      diagonal = row[j];
      row[j] = best;
    }
  }
  return row[width];
}
