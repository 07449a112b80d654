#include "ops/settings.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <stdexcept>
#include <string_view>

#include "ops/conv/plan.h"

namespace torch_ext {

// Weak, so that the tables of a target that was not built are null.
#define TORCH_EXT_DECLARE_TARGET(name)                                           \
  namespace name {                                                               \
  [[gnu::weak, gnu::visibility("hidden")]] extern const CommonKernels kCommon;   \
  [[gnu::weak, gnu::visibility("hidden")]] extern const IntegerKernels kInteger; \
  }
TORCH_EXT_DECLARE_TARGET(generic)
TORCH_EXT_DECLARE_TARGET(sse)
TORCH_EXT_DECLARE_TARGET(avx2)
TORCH_EXT_DECLARE_TARGET(avx2_vnni)
TORCH_EXT_DECLARE_TARGET(avx512)
TORCH_EXT_DECLARE_TARGET(avx512_vnni)
TORCH_EXT_DECLARE_TARGET(emulated)

namespace {

const Target kTargets[6] = {
    {"generic", Isa::generic, &generic::kCommon, &generic::kInteger},
    {"sse", Isa::sse, &sse::kCommon, &sse::kInteger},
    {"avx2", Isa::avx2, &avx2::kCommon, &avx2::kInteger},
    {"avx2_vnni", Isa::avx2_vnni, &avx2::kCommon, &avx2_vnni::kInteger},
    {"avx512", Isa::avx512, &avx512::kCommon, &avx512::kInteger, &kTargets[2]},
    {"avx512_vnni", Isa::avx512_vnni, &avx512::kCommon, &avx512_vnni::kInteger, &kTargets[2]},
};
const Target kEmulated = {"emulated", Isa::generic, &emulated::kCommon, &emulated::kInteger};

bool runs_here(const Target& target) {
  return target.common != nullptr && target.integer != nullptr && cpu_supports(target.isa);
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

const Target* best_target(const std::string& cap) {
  const Target* best = nullptr;
  for (const Target& target : kTargets) {
    if (runs_here(target)) best = &target;
    if (cap == target.name) return best;
  }
  return cap.empty() ? best : nullptr;
}

const Target* default_target() {
  static const std::string cap = environment("TORCH_EXT_ISA");
  static const Target* const target = best_target(cap);
  if (target == nullptr) {
    throw std::invalid_argument("torch_ext: TORCH_EXT_ISA is '" + cap +
                                "'; use generic, sse, avx2, avx2_vnni, avx512 or avx512_vnni");
  }
  return target;
}

std::atomic<bool>& strict() {
  static std::atomic<bool> on{!environment("TORCH_EXT_STRICT").empty() && environment("TORCH_EXT_STRICT") != "0"};
  return on;
}

std::atomic<const Target*> forced_target{nullptr};
std::atomic<const char*> forced_algorithm{nullptr};

}  // namespace

std::vector<std::string> supported_targets() {
  std::vector<std::string> names;
  for (const Target& target : kTargets) {
    if (runs_here(target)) names.emplace_back(target.name);
  }
  return names;
}

Context current_context(Threads threads) {
  const Target* forced = forced_target;
  return {forced != nullptr ? forced : default_target(), threads, strict(), forced_algorithm};
}

void set_strict(bool on) { strict() = on; }

void force_target(const std::string& name) {
  const Target* target = name == kEmulated.name ? &kEmulated : best_target(name);
  if (!name.empty() && (target == nullptr || name != target->name || !runs_here(*target))) {
    throw std::invalid_argument("torch_ext: the target '" + name + "' is not built, or this CPU cannot run it");
  }
  forced_target = name.empty() ? nullptr : target;
}

void force_algorithm(const std::string& name) {
  const auto names = algorithm_names();
  const auto found = std::find(names.begin(), names.end(), name);
  if (!name.empty() && found == names.end()) throw std::invalid_argument("torch_ext: no algorithm is called " + name);
  forced_algorithm = name.empty() ? nullptr : *found;
}

}  // namespace torch_ext
