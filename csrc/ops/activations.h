#pragma once

#include <cmath>
#include <optional>
#include <string_view>

#include "kernels/formats.h"

namespace torch_ext {

// In the order of ActivationKind.
inline constexpr std::string_view kActivationNames[] = {"none",    "clamp", "leaky_relu", "hardsigmoid", "hardswish",
                                                        "sigmoid", "silu",  "gelu",       "gelu_tanh",   "quick_gelu",
                                                        "tanh",    "mish",  "elu",        "coarse_silu", "coarse_gelu"};

inline std::optional<Activation> activation_named(std::string_view name, double low, double high) {
  // A name of its own, because AOTInductor cannot store an infinite bound.
  if (name == "relu") return Activation{ActivationKind::clamp, 0, INFINITY};
  for (size_t kind = 0; kind < std::size(kActivationNames); ++kind) {
    if (name == kActivationNames[kind]) return Activation{static_cast<ActivationKind>(kind), low, high};
  }
  return std::nullopt;
}

}  // namespace torch_ext
