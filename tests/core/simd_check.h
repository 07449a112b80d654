// Checks one target's simd primitives against their scalar definitions. Its simd header comes first.
#pragma once

#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>

#include "simd/math.h"
#include "simd/shuffle.h"

namespace torch_ext::TORCH_EXT_TARGET {

inline int failures = 0;
inline std::mt19937 generator(1);

inline void expect(bool holds, const char* primitive) {
  if (!holds && failures++ < 20) std::printf("%s is wrong\n", primitive);
}

template <class V>
V random_vector(double largest = 100) {
  V value{};
  for (int i = 0; i < kLanesOf<V>; ++i) {
    if constexpr (std::is_floating_point_v<Element<V>>) {
      value[i] = static_cast<Element<V>>(std::uniform_real_distribution<double>(-largest, largest)(generator));
    } else {
      constexpr uint32_t kExtremes[] = {0xffffffff, 0x80808080, 0x7f7f7f7f};
      value[i] = static_cast<Element<V>>(generator() % 4 == 0 ? kExtremes[generator() % 3] : generator());
    }
  }
  return value;
}

template <class T>
void check_moves() {
  using V = Vec<T>;
  constexpr int kWidth = kLanes<T>;
  const V a = random_vector<V>();
  const V b = random_vector<V>();
  for (int count = 0; count <= kWidth; ++count) {
    V stored = b;
    store_first(&stored, a, count);
    const V loaded = load_first<V>(&a, count);
    for (int i = 0; i < kWidth; ++i) {
      expect(stored[i] == (i < count ? a[i] : b[i]), "store_first");
      expect(loaded[i] == (i < count ? a[i] : 0), "load_first");
    }
  }
  for (int i = 0; i < kWidth; ++i) {
    const V& source = 2 * i < kWidth ? a : b;
    expect(even_lanes(a, b)[i] == source[2 * i % kWidth] && odd_lanes(a, b)[i] == source[2 * i % kWidth + 1],
           "even_lanes");
    expect(max(a, b)[i] == std::max<T>(a[i], b[i]) && min(a, b)[i] == std::min<T>(a[i], b[i]), "max");
  }
}

template <class T>
void check_floats() {
  using V = Vec<T>;
  const double rounding = 4 * std::numeric_limits<T>::epsilon();
  const V a = random_vector<V>(80);
  const V b = random_vector<V>(std::pow(10, generator() % 10));
  const V nan = splat<V>(NAN);
  V rows[kLanes<T>];
  V columns[kLanes<T>];
  for (int i = 0; i < kLanes<T>; ++i) rows[i] = columns[i] = random_vector<V>();
  transpose(columns);
  double total = 0;
  for (int i = 0; i < kLanes<T>; ++i) {
    const long double x = a[i];
    total += a[i];
    expect(std::abs(fma(a, a, a)[i] - (x * x + x)) <= rounding * (x * x + 1), "fma");
    expect(std::abs(exp(a)[i] / std::exp(x) - 1) <= rounding, "exp");
    expect(std::abs(sin(b)[i] - std::sin(static_cast<long double>(b[i]))) <= rounding, "sin");
    expect(std::isnan(max_or_nan(a, nan)[i]) && std::isnan(max_or_nan(nan, a)[i]), "max_or_nan");
    expect(std::isnan(clamp(nan, 0, 1)[i]), "clamp");
    for (int j = 0; j < kLanes<T>; ++j) expect(columns[i][j] == rows[j][i], "transpose");
  }
  expect(std::abs(lane_sum(a)[0] - total) <= 1000 * rounding, "lane_sum");
}

template <class T>
T part(int32_t word, int index) {
  return static_cast<T>(word >> (8 * sizeof(T) * index));
}

template <class V>
void check_saturating_quads(V sum, V a, V b) {
  if constexpr (kQuadDot == QuadDot::saturating) {
    const V loss = saturation_loss(a, b), exact = dot_quads(sum, a, b), made = dot_saturating(sum, a, b);
    for (int i = 0; i < kLanesOf<V>; ++i) {
      expect(made[i] + loss[i] == exact[i], "dot_saturating or saturation_loss");
      expect(loss[i] == 0 || (may_saturate(a) >> i & 1) != 0, "may_saturate");
    }
  }
}

inline void check_integers() {
  const Ints sum = random_vector<Ints>();
  const Ints a = random_vector<Ints>();
  const Ints b = random_vector<Ints>();
  const Ints indices = random_vector<Ints>() & (kLanes<int32_t> - 1);
  const auto bytes = random_vector<LaneBytes>();
  check_saturating_quads(sum, a, b);
  for (int i = 0; i < kLanes<int32_t>; ++i) {
    int32_t pairs = sum[i];
    int32_t quads = sum[i];
    for (int j = 0; j < 2; ++j) pairs += part<int16_t>(a[i], j) * part<int16_t>(b[i], j);
    using Byte = std::conditional_t<kQuadDot == QuadDot::signed_bytes, int8_t, uint8_t>;
    for (int j = 0; j < 4; ++j) quads += part<Byte>(a[i], j) * part<int8_t>(b[i], j);
    expect(dot_pairs(sum, a, b)[i] == pairs, "dot_pairs");
    expect(dot_quads(sum, a, b)[i] == quads, "dot_quads");
    const int32_t word = a[i];
    const Ints unit = load_unit<Ints>(&word);
    expect(add_pair(sum, unit, pairs_for_broadcast(b))[i] == pairs, "add_pair");
    expect(add_quad(sum, unit, b)[i] == quads || !is_exact(kQuadDot), "add_quad");
    expect(low_halves(a, b)[i] == part<int16_t>(a[i], 0) &&
               low_halves(b, a)[i + kLanes<int32_t>] == part<int16_t>(a[i], 0),
           "low_halves");
    expect(widen(bytes)[i] == bytes[i] && narrow(a)[i] == part<uint8_t>(a[i], 0), "widen or narrow");
    expect(permute(a, indices)[i] == a[indices[i]], "permute");
    expect(any(lane_indices<Ints>() == i) && !any(Ints{}), "any");
    Floats single = -Floats{};
    single[i] = i % 2 == 0 ? NAN : std::numeric_limits<float>::denorm_min();
    expect(nonzero_lanes(single) == uint64_t{1} << i, "nonzero_lanes");
    for (int position = 1; position < 4; ++position) {
      const Ints inserted = insert_bytes(a & 255, reinterpret_cast<const uint8_t*>(&bytes), position);
      expect(inserted[i] == ((a[i] & 255) | (bytes[i] << (8 * position))), "insert_bytes");
    }
  }
}

inline int check() {
  for (int round = 0; round < 200; ++round) {
    check_moves<float>();
    check_moves<double>();
    check_moves<int8_t>();
    check_floats<float>();
    check_floats<double>();
    check_integers();
  }
  return failures == 0 ? 0 : 1;
}

}  // namespace torch_ext::TORCH_EXT_TARGET
