/* Whether this process gives its idle memory to a neighbour that asks. */
#ifndef UNIPOOL_FEATURES_NEIGHBOURS_CONSENT_H_
#define UNIPOOL_FEATURES_NEIGHBOURS_CONSENT_H_

#include <stdbool.h>

/* With `neighbours=auto`, only at a prompt: a running job needs its idle memory again. */
bool unipool_consents_to_give(void);

#endif /* UNIPOOL_FEATURES_NEIGHBOURS_CONSENT_H_ */
