// The fuzzer's bytes make the model's choices.
#include <fuzzer/FuzzedDataProvider.h>

#include "tests/fake_driver/control.h"
#include "tests/stress/model.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  support::set_variable("FAKE_CUDA_DEVICES", 2);
  FuzzedDataProvider input(data, size);
  model::World world;
  world.devices = 2;
  model::Actor actor(world,
                     [&](unsigned below) { return input.ConsumeIntegralInRange(0U, below - 1); });
  while (input.remaining_bytes()) actor.step();
  actor.finish();
  MUST(!support::eventually(
      [] { return !wrap_trim(UNIPOOL_ALL_DEVICES) && !fake_cuda_outstanding(); }));
  return 0;
}
