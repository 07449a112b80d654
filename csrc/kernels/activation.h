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

// x Phi(x). The tail Phi(-|x|) is a polynomial to the power of -4: a minimax fit, which leaves an error of 1e-7. Far
// out, that power overflows, and the tail is 0.
template <Rounding R>
inline Floats gelu(Floats x) {
  if constexpr (R == Rounding::portable) return x * normal_cdf<R>(x);  // int8 results depend on its last bit
  const Floats root =
      polynomial(with_sign_of(x, Floats{}),
                 {6.32724232e-06F, -6.88513101e-05F, 0.000381668535F, -0.00105100998F, 0.0023160961F, -0.000554220227F,
                  0.00795827061F, 0.0306745023F, 0.118404306F, 0.237204373F, 1.1892072F});
  const Floats square = root * root;
  const Floats tail = 1.0F / (square * square);
  return x * (bits_as<Ints>(x) < 0 ? tail : 1.0F - tail);
}

// SiLU and GELU are max(x, 0) less a bump in t = |x|. This takes the bump for t (end - t) times a minimax polynomial.
template <int Terms>
inline Floats ramp_less_bump(Floats x, float end, const float (&terms)[Terms]) {
  const Floats t = min(abs(x), splat<Floats>(end));
  // The even and the odd powers are two chains, since latency binds.
  Floats chains[2] = {splat<Floats>(terms[0]), splat<Floats>(terms[1])};
  unroll<Terms - 2>([&](int i) { chains[i % 2] = chains[i % 2] * (t * t) + terms[i + 2]; });
  const Floats series = chains[Terms % 2] * t + chains[1 - Terms % 2];
  return max(x, Floats{}) - t * (end - t) * series;
}

inline Floats coarse_silu(Floats x) {
  return ramp_less_bump(x, 9,
                        {-1.7680771e-06F, 5.0050228e-05F, -5.2568027e-04F, 2.2792842e-03F, -9.5695638e-04F,
                         -2.3039842e-02F, 5.5735371e-02F});
}

inline Floats coarse_gelu(Floats x) {
  return ramp_less_bump(x, 3.6F, {-2.3150343e-03F, 1.4968326e-02F, -1.3543685e-02F, -7.7012488e-02F, 1.3930112e-01F});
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
      case ActivationKind::coarse_silu:
        if constexpr (R == Rounding::portable) return run([](V x) { return coarse_silu(x); });
        [[fallthrough]];
      case ActivationKind::silu:
        return run([](V x) { return times_sigmoid<R>(x, x); });
      case ActivationKind::coarse_gelu:
        if constexpr (R == Rounding::portable) return run([](V x) { return coarse_gelu(x); });
        [[fallthrough]];
      case ActivationKind::gelu:
        return run([](V x) { return gelu<R>(x); });
      case ActivationKind::quick_gelu:
        return run([=](V x) { return times_sigmoid<R>(x, x * low); });
      case ActivationKind::tanh:
        return run([](V x) { return tanh<R>(x); });
      case ActivationKind::mish:
        return run([](V x) { return mish<R>(x); });
      case ActivationKind::elu:
        return run([=](V x) { return x > 0.0F ? x : exp_minus_one<R>(x) * low; });
      default:
        return run([](V x) { return times_sigmoid<R>(x, x * (x * x * (0.044715F * kTanhScale) + kTanhScale)); });
    }
  }
}

// One loop serves every shape of tile, and has the registers for a smooth activation's constants.
template <Rounding R, class V>
[[gnu::flatten, gnu::noinline]] void activate_vectors(V* values, int64_t count, const Activation& activation) {
  with_activation<R, V>(activation, [&](auto activate) {
    for (int64_t i = 0; i < count; ++i) values[i] = activate(values[i]);
  });
}

}  // namespace torch_ext::TORCH_EXT_TARGET
