// The one-dimensional Winograd transforms of 3 taps, in whole numbers. Their filters are multiplied by kScale, which
// clears every fraction, and sums may wrap around.
#pragma once

#include "kernels/cook_toom.h"

namespace torch_ext::TORCH_EXT_TARGET {

template <int Outputs>
struct IntegerCookToom;

template <>
struct IntegerCookToom<2> : CookToom<2, 3> {
  static constexpr int kScale = 2;

  template <class V>
  static void filter(const V* taps, V* points) {
    const V doubled[] = {taps[0] * 2, taps[1] * 2, taps[2] * 2};
    CookToom::filter(doubled, points);
  }
};

// At 0, 1, -1, 2, -2 and infinity. In two dimensions, bytes grow at most 100 times and weights 144, and so fit int16.
template <>
struct IntegerCookToom<4> {
  static constexpr int kOutputs = 4, kTaps = 3, kPoints = 6;
  static constexpr int kScale = 24;

  template <class V>
  static void input(const V* d, V* points) {
    const V even = d[4] - (d[2] << 2), odd = d[3] - (d[1] << 2);
    const V wide_even = d[4] - d[2], wide_odd = d[3] - d[1];
    points[0] = wide_even + ((d[0] - d[2]) << 2);
    points[1] = even + odd;
    points[2] = even - odd;
    points[3] = wide_even + wide_odd + wide_odd;
    points[4] = wide_even - wide_odd - wide_odd;
    points[5] = d[5] - d[3] - (wide_odd << 2);
  }

  // The last point would not fit with its factor of 24, and so gets 4 of that in `output`.
  template <class V>
  static void filter(const V* g, V* points) {
    points[0] = g[0] * 6;
    points[1] = (g[0] + g[2] + g[1]) * -4;
    points[2] = (g[0] + g[2] - g[1]) * -4;
    points[3] = g[0] + g[2] * 4 + g[1] * 2;
    points[4] = g[0] + g[2] * 4 - g[1] * 2;
    points[5] = g[2] * 6;
  }

  template <class V>
  static void output(const V* m, V* pixels) {
    const V even = m[1] + m[2], odd = m[1] - m[2];
    const V wide_even = m[3] + m[4], wide_odd = m[3] - m[4];
    pixels[0] = m[0] + even + wide_even;
    pixels[1] = odd + wide_odd + wide_odd;
    pixels[2] = even + (wide_even << 2);
    pixels[3] = odd + (wide_odd << 3) + (m[5] << 2);
  }
};

// Divides a multiple of Scale that has wrapped around. Its odd factor has an inverse modulo 2^32, so the quotient is
// right as long as its multiple by the even factor fits.
template <int Scale>
inline Ints divide_exactly(Ints multiple) {
  constexpr int kShift = __builtin_ctz(Scale);
  constexpr uint32_t kInverse = [] {
    constexpr uint32_t kOdd = Scale >> kShift;
    uint32_t inverse = kOdd;
    for (int step = 0; step < 4; ++step) inverse *= 2 - kOdd * inverse;  // Newton's, which doubles the right bits
    return inverse;
  }();
  return (multiple * static_cast<int32_t>(kInverse)) >> kShift;
}

}  // namespace torch_ext::TORCH_EXT_TARGET
