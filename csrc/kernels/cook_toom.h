// The one-dimensional Winograd transforms, derived at compile time from their interpolation points.
//
// The points are pairs +p and -p, then 0 if their number is even, then infinity. A pair shares the even
// and the odd half of each polynomial, which halves the arithmetic.
#pragma once

#include "simd/vector.h"

namespace torch_ext::TORCH_EXT_TARGET {

template <int Outputs, int Taps>
class CookToom {
 public:
  static constexpr int kOutputs = Outputs;
  static constexpr int kTaps = Taps;
  static constexpr int kPoints = Outputs + Taps - 1;

  template <class V>
  static void input(const V* pixels, V* points) {
    each_constant<kPairs>([&](auto pair) {
      constexpr int kPair = decltype(pair)::value;
      const V high = vanishing_sum<kPair>(pixels + kZero + 1);
      const V low = vanishing_sum<kPair>(pixels + kZero);
      points[2 * kPair] = add_scaled<point(kPair)>(high, low);
      points[2 * kPair + 1] = add_scaled<-point(kPair)>(high, low);
    });
    if constexpr (kZero == 1) points[2 * kPairs] = vanishing_sum<kNoPair>(pixels);
    points[kPoints - 1] = vanishing_sum<kNoPair>(pixels + kZero);
  }

  template <class V>
  static void filter(const V* taps, V* points) {
    using T = Element<V>;
    each_constant<kPairs>([&](auto pair) {
      constexpr int kPair = decltype(pair)::value;
      V halves[2] = {taps[0], taps[1] * T(point(kPair))};
      each_constant<Taps - 2>([&](auto i) {
        constexpr int kTap = decltype(i)::value + 2;
        halves[kTap % 2] = add_scaled<power(point(kPair), kTap)>(halves[kTap % 2], taps[kTap]);
      });
      constexpr T kScale = 1 / slope_at(kPair);
      points[2 * kPair] = (halves[0] + halves[1]) * kScale;
      points[2 * kPair + 1] = (halves[0] - halves[1]) * (kZero == 1 ? kScale : -kScale);
    });
    if constexpr (kZero == 1) points[2 * kPairs] = taps[0] * T(1 / vanishing(kNoPair, 0));
    points[kPoints - 1] = taps[Taps - 1];
  }

  template <class V>
  static void output(const V* points, V* pixels) {
    each_constant<Outputs>([&](auto output) {
      constexpr int kOutput = decltype(output)::value;
      constexpr bool kLast = kOutput == Outputs - 1;
      constexpr bool kHasEnd = kLast || (kOutput == 0 && kZero == 1);
      V sum = points[kLast ? kPoints - 1 : 2 * kPairs];
      each_constant<kPairs>([&](auto pair) {
        constexpr int kPair = decltype(pair)::value;
        constexpr double kPower = power(point(kPair), kOutput);
        const V both = add_scaled<(kOutput % 2 == 0 ? 1.0 : -1.0)>(points[2 * kPair], points[2 * kPair + 1]);
        if constexpr (kHasEnd || kPair > 0) {
          sum = add_scaled<kPower>(sum, both);
        } else {
          sum = both * Element<V>(kPower);
        }
      });
      pixels[kOutput] = sum;
    });
  }

 private:
  static constexpr int kPairs = (kPoints - 1) / 2;
  static constexpr int kZero = (kPoints - 1) % 2;
  static constexpr int kNoPair = -1;

  // Wraps a coefficient, as Clang before 18 takes no double as a template argument.
  struct Factor {
    int64_t bits;
    constexpr Factor(double value) : bits(__builtin_bit_cast(int64_t, value)) {}  // NOLINT(*-explicit-*)
  };

  // Points that are each other's reciprocals keep the powers, and so the rounding error, small.
  static constexpr double point(int pair) {
    constexpr double kRootTwo = 1.4142135623730951;
    if (kPairs == 1) return 1;
    if (kPairs == 2 && kZero == 1) return pair == 0 ? 1 / kRootTwo : kRootTwo;
    if (kPairs == 2) return pair == 0 ? 0.375 : 1.25;
    return pair == 0 ? 1 : pair == 1 ? 0.375 : 1.875;
  }

  static constexpr double power(double base, int exponent) {
    return exponent == 0 ? 1 : base * power(base, exponent - 1);
  }

  // Coefficient `degree` of the product of (y - p^2) over all pairs but `skipped`.
  static constexpr double vanishing(int skipped, int degree, int pair = 0) {
    if (pair == kPairs) return degree == 0 ? 1 : 0;
    if (pair == skipped) return vanishing(skipped, degree, pair + 1);
    return vanishing(skipped, degree - 1, pair + 1) - power(point(pair), 2) * vanishing(skipped, degree, pair + 1);
  }

  // The product of (p - q) over the other finite points q: Lagrange's denominator.
  static constexpr double slope_at(int pair) {
    double slope = 2 * power(point(pair), 1 + kZero);
    for (int other = 0; other < kPairs; ++other) {
      if (other != pair) slope *= power(point(pair), 2) - power(point(other), 2);
    }
    return slope;
  }

  template <Factor Scale, class V>
  static V add_scaled(V sum, V term) {
    constexpr auto kScale = __builtin_bit_cast(double, Scale.bits);
    if constexpr (kScale == 1) {
      return sum + term;
    } else if constexpr (kScale == -1) {
      return sum - term;
    } else {
      return fma(term, splat<V>(Element<V>(kScale)), sum);
    }
  }

  // Every second pixel, weighted by the coefficients of vanishing(Skipped).
  template <int Skipped, class V>
  static V vanishing_sum(const V* pixels) {
    constexpr int kDegree = Skipped == kNoPair ? kPairs : kPairs - 1;
    V sum = pixels[2 * kDegree];
    each_constant<kDegree>(
        [&](auto i) { sum = add_scaled<vanishing(Skipped, decltype(i)::value)>(sum, pixels[2 * i]); });
    return sum;
  }
};

}  // namespace torch_ext::TORCH_EXT_TARGET
