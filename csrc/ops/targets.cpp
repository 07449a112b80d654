#include "ops/targets.h"

namespace torch_ext {

// Weak, so that the tables of a target that was not built are null.
#define TORCH_EXT_DECLARE_TARGET(name)                                           \
  namespace name {                                                               \
  [[gnu::weak, gnu::visibility("hidden")]] extern const CommonKernels kCommon;   \
  [[gnu::weak, gnu::visibility("hidden")]] extern const IntegerKernels kInteger; \
  }
TORCH_EXT_DECLARE_TARGET(generic)
TORCH_EXT_DECLARE_TARGET(neon)
TORCH_EXT_DECLARE_TARGET(neon_dot)
TORCH_EXT_DECLARE_TARGET(sse)
TORCH_EXT_DECLARE_TARGET(avx2)
TORCH_EXT_DECLARE_TARGET(avx2_vnni)
TORCH_EXT_DECLARE_TARGET(avx512)
TORCH_EXT_DECLARE_TARGET(avx512_vnni)
TORCH_EXT_DECLARE_TARGET(emulated)
namespace amx {
[[gnu::weak, gnu::visibility("hidden")]] extern const MatrixKernels kMatrix;
}

namespace {

const Target kTargets[9] = {
    {"generic", Isa::generic, &generic::kCommon, &generic::kInteger, 8},
    {"neon", Isa::neon, &neon::kCommon, &neon::kInteger, 2.2},
    {"neon_dot", Isa::neon_dot, &neon::kCommon, &neon_dot::kInteger, 2.2},
    {"sse", Isa::sse, &sse::kCommon, &sse::kInteger, 1},
    {"avx2", Isa::avx2, &avx2::kCommon, &avx2::kInteger, 1.25},
    {"avx2_vnni", Isa::avx2_vnni, &avx2::kCommon, &avx2_vnni::kInteger, 1},
    {"avx512", Isa::avx512, &avx512::kCommon, &avx512::kInteger, 1.6, &kTargets[4]},
    {"avx512_vnni", Isa::avx512_vnni, &avx512::kCommon, &avx512_vnni::kInteger, 1, &kTargets[4]},
    {"amx", Isa::amx, &avx512::kCommon, &avx512_vnni::kInteger, 1, &kTargets[4], &amx::kMatrix},
};
const Target kEmulated = {"emulated", Isa::generic, &emulated::kCommon, &emulated::kInteger, 1};

bool runs_here(const Target& target) {
  const bool is_built = target.common != nullptr && target.integer != nullptr;
  return is_built && (target.isa != Isa::amx || target.matrix != nullptr) && cpu_supports(target.isa);
}

}  // namespace

std::vector<std::string> supported_targets() {
  std::vector<std::string> names;
  for (const Target& target : kTargets) {
    if (runs_here(target)) names.emplace_back(target.name);
  }
  return names;
}

const Target* best_target(const std::string& cap) {
  const Target* best = nullptr;
  for (const Target& target : kTargets) {
    if (runs_here(target)) best = &target;
    if (cap == target.name) return best;
  }
  return cap.empty() ? best : nullptr;
}

const Target* target_named(const std::string& name) {
  const Target* target = name == kEmulated.name ? &kEmulated : best_target(name);
  return target != nullptr && name == target->name && runs_here(*target) ? target : nullptr;
}

}  // namespace torch_ext
