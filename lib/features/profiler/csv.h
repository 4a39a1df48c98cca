/* Writes users' text as cells of a CSV file, so that a spreadsheet keeps it as text and a row stays
 * on one line. Each function returns the end of what it wrote, and adds no NUL. */
#ifndef UNIPOOL_FEATURES_PROFILER_CSV_H_
#define UNIPOOL_FEATURES_PROFILER_CSV_H_

#include <unipool/unipool.h>

char *unipool_cell_text(char *at, const char *text);

/* `site` and its callers, as file:line:function with '|' between them. */
char *unipool_cell_sites(char *at, const unipool_site *site);

#endif /* UNIPOOL_FEATURES_PROFILER_CSV_H_ */
