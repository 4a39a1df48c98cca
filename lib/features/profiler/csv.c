#include "lib/features/profiler/csv.h"

#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

static bool is_month_and_number(const char *text) {
  static const char months[] = "janfebmaraprmayjunjulaugsepoctnovdec";
  for (const char *month = months; *month; month += 3) {
    if (!strncasecmp(text, month, 3)) return strpbrk(text, "0123456789");
  }
  return false;
}

/* Whether a spreadsheet could take it for a formula, a number, a date or a truth value. The
 * full-width signs and digits begin with 0xEF. */
static bool needs_apostrophe(const char *text) {
  unsigned char first = (unsigned char)*text;
  if (first >= 0x80) return first == 0xEF;
  if ((first | 0x20) < 'a' || (first | 0x20) > 'z') return !strchr("/<_", first);
  return !strcasecmp(text, "true") || !strcasecmp(text, "false") || is_month_and_number(text);
}

/* A spreadsheet that expects semicolons would start a new cell at one, in spite of the quotes. */
static char *put_escaped(char *at, const char *text) {
  for (; *text; text++) {
    bool is_padding = *text == ' ' && !text[1];
    if ((unsigned char)*text < ' ' || strchr("\\;|", *text) || is_padding) {
      at += sprintf(at, "\\x%02x", *text);
      continue;
    }
    if (*text == '"') *at++ = '"';
    *at++ = *text;
  }
  return at;
}

char *unipool_cell_text(char *at, const char *text) {
  if (!*text) return at;
  bool quoted = strpbrk(text, ",\"");
  if (quoted) *at++ = '"';
  if (needs_apostrophe(text)) *at++ = '\'';
  at = put_escaped(at, text);
  if (quoted) *at++ = '"';
  return at;
}

char *unipool_cell_sites(char *at, const unipool_site *site) {
  if (!site) return at;
  *at++ = '"';
  if (needs_apostrophe(site->file)) *at++ = '\'';
  for (; site; site = site->caller) {
    at = put_escaped(at, site->file);
    at += sprintf(at, ":%d:", site->line);
    at = put_escaped(at, site->function);
    *at++ = site->caller ? '|' : '"';
  }
  return at;
}
