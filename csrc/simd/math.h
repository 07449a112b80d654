// Elementary functions, lane by lane.
#pragma once

#include "simd/vector.h"

namespace torch_ext::TORCH_EXT_TARGET {

// `portable` rounds every product, and so gives the same bits on targets with and without FMA.
enum class Rounding : uint8_t { fastest, portable };

template <Rounding R, class V>
inline V multiply_add(V a, V b, V c) {
  if constexpr (R == Rounding::fastest) {
    return fma(a, b, c);
  } else {
    return a * b + c;
  }
}

// For a running sum. An ISA with few registers overloads it, to keep the sum in its own.
template <class V>
inline V add_product(V sum, V a, V b) {
  return fma(a, b, sum);
}

// The same, or for pairs of int16, where the compiler must keep the order, because any other needs more registers than
// there are.
template <class V>
inline V add_in_order(V sum, V a, V b) {
  if constexpr (std::is_same_v<V, Ints>) {
    return dot_pairs(sum, a, b);
  } else {
    return fma(a, b, sum);
  }
}

// Products with what load_unit gave. An ISA that multiplies by an element overloads these.
template <class V>
inline V add_unit(V sum, V unit, V weights) {
  return add_product(sum, unit, weights);
}
template <std::same_as<Ints> V>
inline V pairs_for_broadcast(V pairs) {
  return pairs;
}
template <std::same_as<Ints> V>
inline V add_pair(V sum, V unit, V weights_for_broadcast) {
  return dot_pairs(sum, unit, weights_for_broadcast);
}
template <std::same_as<Ints> V>
inline V add_quad(V sum, V unit, V weights) {
  return dot_quads(sum, unit, weights);
}

// NaN stays NaN.
template <class V>
inline V clamp(V x, Element<V> low, Element<V> high) {
  return min(splat<V>(high), max(splat<V>(low), x));
}

template <class V>
inline V abs(V x) {
  return max(-x, x);
}

// The larger of the two, or NaN if either is.
template <class V>
inline V max_or_nan(V a, V b) {
  if constexpr (std::is_floating_point_v<Element<V>>) {
    return a != a ? a : max(a, b);  // NOLINT(misc-redundant-expression)
  } else {
    return max(a, b);
  }
}

template <class T>
struct FloatBits;
template <>
struct FloatBits<float> {
  using Integer = int32_t;
  static constexpr int kMantissa = 23, kBias = 127;
  static constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
};
template <>
struct FloatBits<double> {
  using Integer = int64_t;
  static constexpr int kMantissa = 52, kBias = 1023;
  static constexpr double kRounder = 0x1.8p52;
};

// NaN becomes the lower bound. The rounder's own low byte is zero.
inline LaneBytes round_to_bytes(Floats y, const ByteBounds& bounds) {
  const Floats held = min(max(y, splat<Floats>(bounds.low)), splat<Floats>(bounds.high));
  return narrow(bits_as<Ints>(held + FloatBits<float>::kRounder) + bounds.zero_point);
}

// AVX overloads this with saturating packs, which narrow four vectors in fewer steps. Counted from the lower bound,
// values saturate at it, and so do NaN and all that overflows int32 below.
template <std::same_as<Floats> V>
inline void round_to_bytes(const V (&y)[4], const ByteBounds& bounds, LaneBytes (&bytes)[4]) {
  unroll<4>([&](int i) { bytes[i] = round_to_bytes(y[i], bounds); });
}

constexpr double inverse_factorial(int n) { return n <= 1 ? 1 : inverse_factorial(n - 1) / n; }

// e^x = 2^n e^r with |r| <= ln(2) / 2.
template <class V>
struct ExpParts {
  V rest;  // r, or e^r
  Vec<typename FloatBits<Element<V>>::Integer> exponent;
};

template <Rounding R, class V>
inline ExpParts<V> reduced_argument(V x) {
  using T = Element<V>;
  using Whole = decltype(ExpParts<V>::exponent);
  constexpr long double kLn2 = 0.693147180559945309417232121458L;
  // Its trailing zeros make n * kLn2High exact without FMA.
  constexpr T kLn2High = sizeof(T) == 4 ? 0x1.63p-1 : 0x1.62e42fep-1;
  const V rounder = splat<V>(FloatBits<T>::kRounder);
  const V shifted = multiply_add<R>(x, splat<V>(T(1 / kLn2)), rounder);
  const V n = shifted - rounder;
  const V r = multiply_add<R>(n, splat<V>(T(kLn2High - kLn2)), multiply_add<R>(n, splat<V>(-kLn2High), x));
  return {r, bits_as<Whole>(shifted) - bits_as<Whole>(rounder)};
}

// For so small an r, a short Taylor series is exact to rounding.
template <Rounding R, class V>
inline ExpParts<V> exp_parts(V x) {
  using T = Element<V>;
  constexpr int kDegree = sizeof(T) == 4 ? 6 : 12;
  const ExpParts<V> reduced = reduced_argument<R>(x);
  V series = splat<V>(T(inverse_factorial(kDegree)));
  each_constant<kDegree>([&](auto i) {
    constexpr T kTerm = inverse_factorial(kDegree - 1 - decltype(i)::value);
    series = multiply_add<R>(series, reduced.rest, splat<V>(kTerm));
  });
  return {series, reduced.exponent};
}

template <class V, class Whole>
inline V power_of_two(Whole exponent) {
  return bits_as<V>((exponent + FloatBits<Element<V>>::kBias) << FloatBits<Element<V>>::kMantissa);
}

// Overflows to infinity and underflows to zero where the exact result does.
template <Rounding R = Rounding::fastest, class V>
inline V exp(V x) {
  using T = Element<V>;
  constexpr T kLimit = sizeof(T) == 4 ? 110 : 750;
  const auto [mantissa, exponent] = exp_parts<R>(clamp(x, -kLimit, kLimit));
  return mantissa * power_of_two<V>(exponent >> 1) * power_of_two<V>(exponent - (exponent >> 1));
}

// sin(x) = +-sin(x - n pi), and so is cos(x) for half an odd n. Pi comes in pieces so short that n times each is exact,
// which holds for |x| <= kSinLimit. Lanes beyond it, which are rare, go to the C library.
template <class T>
inline constexpr T kSinLimit = sizeof(T) == 4 ? 0x1p13 : 0x1p22;

template <bool Cosine = false, class V>
inline V sin(V x) {
  using T = Element<V>;
  using Whole = Vec<typename FloatBits<T>::Integer>;
  constexpr long double kPi = 3.14159265358979323846264338328L;
  constexpr T kFirst = sizeof(T) == 4 ? 0x1.92p1 : 0x1.921fb54p1;
  constexpr T kSecond = sizeof(T) == 4 ? 0x1.fb4p-11 : 0x1.10b461p-29;
  constexpr T kRest = sizeof(T) == 4 ? kPi - kFirst - kSecond : 0x1.a62633145c06ep-57;
  constexpr int kTerms = sizeof(T) == 4 ? 7 : 11;
  const V shifted = Cosine ? fma(x, splat<V>(T(1 / kPi)), splat<V>(0.5)) + FloatBits<T>::kRounder
                           : fma(x, splat<V>(T(1 / kPi)), splat<V>(FloatBits<T>::kRounder));
  const V n = Cosine ? shifted - FloatBits<T>::kRounder - T(0.5) : shifted - FloatBits<T>::kRounder;
  const V r = fma(n, splat<V>(-kRest), fma(n, splat<V>(-kSecond), fma(n, splat<V>(-kFirst), x)));
  V series = splat<V>(T(inverse_factorial(2 * kTerms - 1)));
  each_constant<kTerms - 1>([&](auto i) {
    constexpr T kTerm = inverse_factorial(2 * (kTerms - 1 - decltype(i)::value) - 1);
    series = fma(series, -(r * r), splat<V>(kTerm));
  });
  const Whole odd_sign = bits_as<Whole>(shifted) << (8 * sizeof(T) - 1);
  V result = bits_as<V>(bits_as<Whole>(series * r) ^ odd_sign);
  if (any(bits_as<Ints>(abs(x) > kSinLimit<T>))) [[unlikely]] {
    for (int lane = 0; lane < kLanesOf<V>; ++lane) {
      if (x[lane] > kSinLimit<T> || x[lane] < -kSinLimit<T>)
        result[lane] = static_cast<T>(Cosine ? __builtin_cos(x[lane]) : __builtin_sin(x[lane]));
    }
  }
  return result;
}

// ln(2^n m) = n ln(2) + 2 atanh((m - 1) / (m + 1)), for an m within a factor of sqrt(2) of 1.
inline Floats log(Floats x) {
  constexpr int32_t kRootOfHalf = 0x3F3504F3;
  constexpr float kInfinity = __builtin_inff();
  const Ints is_subnormal = x < 0x1p-126F;
  const Ints bits = bits_as<Ints>(is_subnormal ? x * 0x1p23F : x);
  const Ints exponent = (bits - kRootOfHalf) >> 23;
  const Floats f = bits_as<Floats>(bits - (exponent << 23)) - 1.0F;
  const Floats s = f / (f + 2.0F);
  const Floats z = s * s;
  const Floats tail = z * (2.0F / 3 + z * (2.0F / 5 + z * (2.0F / 7 + z * (2.0F / 9))));
  const Floats n = convert<Floats>(exponent - (is_subnormal & 23));
  const Floats result = n * 0x1.63p-1F + (f - (s * (f - tail) + n * 2.12194440e-4F));
  const Floats others = x == 0.0F ? splat<Floats>(-kInfinity) : x < 0.0F ? splat<Floats>(__builtin_nanf("")) : x;
  return ((x > 0.0F) & (x < kInfinity)) ? result : others;
}

inline Floats with_sign_of(Floats magnitude, Floats x) {
  return bits_as<Floats>((bits_as<Ints>(magnitude) & INT32_MAX) | (bits_as<Ints>(x) & INT32_MIN));
}

// Ties go to the even number.
inline Floats round(Floats x) { return abs(x) < 0x1p23F ? with_sign_of(abs(x) + 0x1p23F - 0x1p23F, x) : x; }

// Adding it to y leaves the biased exponent of 2^round(y) in the low bits.
inline constexpr float kExponentRounder = FloatBits<float>::kRounder + FloatBits<float>::kBias;

inline Floats rounded_power_of_two(Floats shifted) {
  return bits_as<Floats>(bits_as<Ints>(shifted) << FloatBits<float>::kMantissa);
}

// The highest power comes first.
template <int Terms>
inline Floats polynomial(Floats x, const float (&terms)[Terms]) {
  Floats sum = splat<Floats>(terms[0]);
  unroll<Terms - 1>([&](int i) { sum = fma(sum, x, splat<Floats>(terms[i + 1])); });
  return sum;
}

// For activations: x is held to +-60, beyond which they are flat, and subnormals would be slow.
template <Rounding R>
inline Floats bounded_exp(Floats x) {
  const auto [mantissa, exponent] = exp_parts<R>(clamp(x, -60.0F, 60.0F));
  return mantissa * power_of_two<Floats>(exponent);
}

// e^r for |r| <= ln(2) / 2. It is a minimax fit, which leaves an error of 1e-7.
inline Floats exp_of_small(Floats r) {
  return polynomial(r, {0.00829028524F, 0.0418980978F, 0.166676372F, 0.499991477F, 0.999999702F, 1.0F});
}

// value * sigmoid(x), as in SiLU or an LSTM. It is 0 below -88, where the sigmoid is subnormal.
template <Rounding R>
inline Floats times_sigmoid(Floats value, Floats x) {
  if constexpr (R == Rounding::portable) {  // int8 results depend on its last bit
    return value * (x < -60.0F ? Floats{} : 1.0F / (1.0F + bounded_exp<R>(-x)));
  } else {
    // At these bounds the exponent's bits make the power infinite, and 0.
    const Floats held = clamp(x, -88.5F, 88.0F);
    const Floats shifted = fma(held, splat<Floats>(-1.44269504F), splat<Floats>(kExponentRounder));
    const Floats n = shifted - kExponentRounder;
    const Floats r = fma(n, splat<Floats>(2.12194440e-4F), fma(n, splat<Floats>(-0x1.63p-1F), -held));
    return value / fma(exp_of_small(r), rounded_power_of_two(shifted), splat<Floats>(1.0F));
  }
}

// It keeps its relative accuracy until it underflows, since a model may take its logarithm.
template <Rounding R>
inline Floats sigmoid(Floats x) {
  if constexpr (R == Rounding::portable) return 1.0F / (1.0F + exp<R>(max(splat<Floats>(-60.0F), -x)));
  return times_sigmoid<R>(splat<Floats>(1.0F), x);
}

// e^x - 1 as a fraction, from a Pade form. Nothing cancels near 0.
struct Fraction {
  Floats above, below;
};

template <Rounding R>
inline Fraction exp_minus_one_fraction(Floats x) {
  const auto [r, n] = reduced_argument<R>(clamp(x, -60.0F, 60.0F));
  const Floats even = multiply_add<R>(r * r, splat<Floats>(1.0F / 10), splat<Floats>(1.0F));
  const Floats odd = r * multiply_add<R>(r * r, splat<Floats>(1.0F / 120), splat<Floats>(0.5F));
  const Floats power = power_of_two<Floats>(n);
  return {multiply_add<R>(even, power - 1.0F, odd * (power + 1.0F)), even - odd};
}

template <Rounding R>
inline Floats exp_minus_one(Floats x) {
  const auto [above, below] = exp_minus_one_fraction<R>(x);
  return above / below;
}

template <Rounding R>
inline Floats tanh(Floats x) {
  const auto [above, below] = exp_minus_one_fraction<R>(x + x);
  return clamp(above / multiply_add<R>(below, splat<Floats>(2.0F), above), -1.0F, 1.0F);
}

// e^x for x <= 0, with a relative error of |x| roundings, as the weights of a softmax can afford. It is 0 below -88.
inline Floats exp_of_negative(Floats x) {
  constexpr double kLn2 = 0.693147180559945309;
  const Floats rounder = splat<Floats>(kExponentRounder);
  const Floats held = max(splat<Floats>(-88.0F), x);
  const Floats shifted = fma(held, splat<Floats>(1 / kLn2), rounder);
  const Floats r = fma(shifted - rounder, splat<Floats>(-kLn2), held);
  return exp_of_small(r) * rounded_power_of_two(shifted);
}

// The same to a rounding or two, and down through the subnormals, since a model may take a softmax's logarithm.
inline Floats exact_exp_of_negative(Floats x) {
  const Floats rounder = splat<Floats>(kExponentRounder + 64);  // it keeps the power normal
  const Floats held = max(splat<Floats>(-110.0F), x);
  const Floats shifted = fma(held, splat<Floats>(1.44269504F), rounder);
  const Floats n = shifted - rounder;
  const Floats r = fma(n, splat<Floats>(2.12194440e-4F), fma(n, splat<Floats>(-0x1.63p-1F), held));
  return exp_of_small(r) * 0x1p-64F * rounded_power_of_two(shifted);
}

// The standard normal distribution function, to 1e-7 (Abramowitz and Stegun, 26.2.17).
template <Rounding R>
inline Floats normal_cdf(Floats x) {
  constexpr float kDensityAtZero = 0.3989422804F;
  constexpr float kSeries[] = {1.330274429F, -1.821255978F, 1.781477937F, -0.356563782F, 0.319381530F};
  const Floats t = 1.0F / multiply_add<R>(abs(x), splat<Floats>(0.2316419F), splat<Floats>(1.0F));
  Floats series = splat<Floats>(kSeries[0] * kDensityAtZero);
  unroll<4>([&](auto i) { series = multiply_add<R>(series, t, splat<Floats>(kSeries[i + 1] * kDensityAtZero)); });
  const Floats tail = series * t * bounded_exp<R>(x * x * -0.5F);
  return x < 0.0F ? tail : 1.0F - tail;
}

// Near 0 the distribution function would cancel, and Taylor's series is short.
inline Floats erf(Floats x) {
  const Floats z = x * x;
  const Floats series =
      1.0F - z * (1.0F / 3 - z * (1.0F / 10 - z * (1.0F / 42 - z * (1.0F / 216 - z * (1.0F / 1320)))));
  const Floats far = 1.0F - 2.0F * normal_cdf<Rounding::fastest>(abs(x) * -1.41421356F);
  return z < 0.25F ? x * 1.12837917F * series : with_sign_of(far, x);
}

}  // namespace torch_ext::TORCH_EXT_TARGET
