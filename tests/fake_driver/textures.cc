// Texture objects, of which only the numbers are modelled. A number's return shows the host that
// the work before it has finished.
#include <map>

#include "tests/fake_driver/model.h"

namespace fake {
namespace {

struct Numbers {
  CUtexObject highest = 0;
  uint64_t creations = 0;
  std::set<CUtexObject> live;
  std::map<CUtexObject, Clock> free;
  std::deque<std::pair<CUtexObject, Clock>> destroyed;
};

std::map<CUcontext, Numbers> &numbers_by_context() {
  static auto *instance = new std::map<CUcontext, Numbers>;
  return *instance;
}

void take_back_finished(Numbers &numbers, size_t spared) {
  while (numbers.destroyed.size() > spared && numbers.destroyed.front().second.finished()) {
    numbers.free.insert(std::move(numbers.destroyed.front()));
    numbers.destroyed.pop_front();
  }
}

}  // namespace

void forget_textures(CUcontext context) { numbers_by_context().erase(context); }

}  // namespace fake

using namespace fake;

CUresult cuTexObjectCreate(CUtexObject *number, const CUDA_RESOURCE_DESC *resource,
                           const CUDA_TEXTURE_DESC *, const CUDA_RESOURCE_VIEW_DESC *) {
  FAKE_CALL(0);
  FAKE_TRY(require_relaxed());
  CUcontext context = nullptr;
  FAKE_TRY(current_context(context));
  if (settings().textures == Textures::kRefused) return kNotSupported;
  if (!resource->res.linear.devPtr) return kInvalidValue;
  Numbers &numbers = numbers_by_context()[context->whole];
  // Even on an idle device, the latest number may come back only at the next try.
  take_back_finished(numbers, ++numbers.creations % 3 ? 0 : 1);
  if (numbers.free.empty()) numbers.free[++numbers.highest];
  auto lowest = numbers.free.extract(numbers.free.begin());
  lowest.mapped().observe(false);
  numbers.live.insert(*number = lowest.key());
  return CUDA_SUCCESS;
}

CUresult cuTexObjectDestroy(CUtexObject number) {
  FAKE_CALL_ALWAYS(0);
  FAKE_TRY(require_relaxed());
  CUcontext context = nullptr;
  FAKE_TRY(current_context(context));
  Numbers &numbers = numbers_by_context()[context->whole];
  if (!numbers.live.erase(number)) return kInvalidValue;
  if (settings().textures == Textures::kReturnAtOnce) {
    numbers.free[number];
  } else {
    numbers.destroyed.emplace_back(number, all_work(context->whole));
  }
  return call.injected();
}
