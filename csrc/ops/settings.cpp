#include "ops/settings.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <stdexcept>
#include <string_view>

#include "ops/conv/plan.h"
#include "ops/targets.h"

namespace torch_ext {

namespace {

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

const Target* default_target() {
  static const std::string cap = environment("TORCH_EXT_ISA");
  static const Target* const target = best_target(cap);
  if (target == nullptr) {
    throw std::invalid_argument("torch_ext: TORCH_EXT_ISA is '" + cap +
                                "'; use generic, neon, neon_dot, sse, avx2, avx2_vnni, avx512, avx512_vnni or amx");
  }
  return target;
}

std::atomic<bool>& strict() {
  static std::atomic<bool> on{!environment("TORCH_EXT_STRICT").empty() && environment("TORCH_EXT_STRICT") != "0"};
  return on;
}

std::atomic<const Target*> forced_target{nullptr};
std::atomic<const char*> forced_algorithm{nullptr};
std::atomic<Chaining> chaining{Chaining::by_cost};

}  // namespace

Context current_context(Threads threads) {
  const Target* forced = forced_target;
  return {forced != nullptr ? forced : default_target(), threads, strict(), forced_algorithm, chaining};
}

void set_strict(bool on) { strict() = on; }

void force_target(const std::string& name) {
  const Target* target = target_named(name);
  if (!name.empty() && target == nullptr) {
    throw std::invalid_argument("torch_ext: the target '" + name + "' is not built, or this CPU cannot run it");
  }
  forced_target = target;
}

void force_algorithm(const std::string& name) {
  const auto names = algorithm_names();
  const auto found = std::find(names.begin(), names.end(), name);
  if (!name.empty() && found == names.end()) throw std::invalid_argument("torch_ext: no algorithm is called " + name);
  forced_algorithm = name.empty() ? nullptr : *found;
}

void force_chaining(const std::string& name) {
  if (!name.empty() && name != "never" && name != "always")
    throw std::invalid_argument("torch_ext: chaining must be 'never', 'always' or '', got '" + name + "'");
  chaining = name.empty() ? Chaining::by_cost : name == "never" ? Chaining::never : Chaining::always;
}

}  // namespace torch_ext
