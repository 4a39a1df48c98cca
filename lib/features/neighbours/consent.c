#include "lib/features/neighbours/consent.h"

#include "lib/core/adapter.h"
#include "lib/core/support/clock.h"
#include "lib/core/support/options.h"

static _Atomic uint64_t at_prompt_until;

void unipool_adapter_note_prompt(bool waiting) {
  at_prompt_until = waiting ? unipool_now() + UNIPOOL_SECOND : 0;
}

bool unipool_consents_to_give(void) {
  uint64_t option = unipool_option_value(UNIPOOL_OPTION_NEIGHBOURS);
  return option == UNIPOOL_AUTO ? unipool_now() < at_prompt_until : option != 0;
}
