#pragma once

#include "kernels/formats.h"
#include "simd/math.h"

namespace torch_ext::TORCH_EXT_TARGET {

template <class V>
inline V hardsigmoid(V x) {
  using T = Element<V>;
  return clamp(x + T{3}, T{0}, T{6}) * (T{1} / 6);
}

// x tanh(ln(1 + e^x)), with the logarithm cancelled.
template <Rounding R>
inline Floats mish(Floats x) {
  const Floats e = bounded_exp<R>(min(splat<Floats>(20.0F), x));
  const Floats rise = e * (e + 2.0F);
  return x * (x < -60.0F ? Floats{} : rise / (rise + 2.0F));
}

// Calls run(function) with the activation as a function of one vector, so that the choice stays
// outside the caller's loop. The smooth ones exist in float32 only.
template <Rounding R, class V, class Run>
inline void with_activation(const Activation& activation, Run&& run) {
  using T = Element<V>;
  const auto low = static_cast<T>(activation.low);
  const auto high = static_cast<T>(activation.high);
  switch (activation.kind) {
    case ActivationKind::none:
      return run([](V x) { return x; });
    case ActivationKind::clamp:
      return run([=](V x) { return clamp(x, low, high); });
    case ActivationKind::leaky_relu:
      return run([=](V x) { return x > T{0} ? x : x * low; });
    case ActivationKind::hardsigmoid:
      return run([](V x) { return hardsigmoid(x); });
    case ActivationKind::hardswish:
      return run([](V x) { return x * hardsigmoid(x); });
    default:
      break;
  }
  if constexpr (std::is_same_v<T, float>) {
    constexpr float kTanhScale = 1.5957691216F;  // 2 sqrt(2 / pi), as (1 + tanh(u)) / 2 = sigmoid(2 u)
    switch (activation.kind) {
      case ActivationKind::sigmoid:
        return run([](V x) { return sigmoid<R>(x); });
      case ActivationKind::silu:
        return run([](V x) { return x * sigmoid<R>(x); });
      case ActivationKind::gelu:
        return run([](V x) { return x * normal_cdf<R>(x); });
      case ActivationKind::quick_gelu:
        return run([=](V x) { return x * sigmoid<R>(x * low); });
      case ActivationKind::tanh:
        return run([](V x) { return tanh<R>(x); });
      case ActivationKind::mish:
        return run([](V x) { return mish<R>(x); });
      case ActivationKind::elu:
        return run([=](V x) { return x > 0.0F ? x : exp_minus_one<R>(x) * low; });
      default:
        return run([](V x) { return x * sigmoid<R>(x * (x * x * (0.044715F * kTanhScale) + kTanhScale)); });
    }
  }
}

// One loop serves every shape of tile, and has the registers for a smooth activation's constants.
template <class V>
[[gnu::flatten, gnu::noinline]] void activate_vectors(V* values, int64_t count, const Activation& activation) {
  with_activation<Rounding::fastest, V>(activation, [&](auto activate) {
    for (int64_t i = 0; i < count; ++i) values[i] = activate(values[i]);
  });
}

}  // namespace torch_ext::TORCH_EXT_TARGET
