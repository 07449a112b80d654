// Fixed shuffles, written as index patterns; the compiler picks the instructions.
#pragma once

#include "simd/vector.h"

namespace torch_ext::TORCH_EXT_TARGET {

// Lane i of the result is lane Source(i) of `a` followed by `b`.
template <auto Source, class V>
inline V shuffle(V a, V b) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
    return __builtin_shufflevector(a, b, Source(Lane)...);
  }(std::make_integer_sequence<int, kLanesOf<V>>{});
}

template <int First>
constexpr int every_second(int lane) {
  return 2 * lane + First;
}
template <class V>
inline V even_lanes(V a, V b) {
  return shuffle<every_second<0>>(a, b);
}
template <class V>
inline V odd_lanes(V a, V b) {
  return shuffle<every_second<1>>(a, b);
}

// Within each span of lanes, alternates chunks from the low or high halves of two vectors.
template <int Lanes, int Span, int Chunk, int Half>
constexpr int zipped(int lane) {
  const int chunk = lane % Span / Chunk;
  return chunk % 2 * Lanes + lane / Span * Span + Half * Span / 2 + chunk / 2 * Chunk + lane % Chunk;
}

// log2(Count) rounds of zips transpose the chunks of Count rows that lie Step apart.
template <int Count, int Step, int Chunk, class V>
inline void transpose_chunks(V* rows) {
  unroll<__builtin_ctz(Count)>([&](auto) {
    V next[Count];
    unroll<Count / 2>([&](auto i) {
      const V a = rows[i * Step];
      const V b = rows[(i + Count / 2) * Step];
      next[2 * i] = shuffle<zipped<kLanesOf<V>, Count * Chunk, Chunk, 0>>(a, b);
      next[2 * i + 1] = shuffle<zipped<kLanesOf<V>, Count * Chunk, Chunk, 1>>(a, b);
    });
    unroll<Count>([&](auto i) { rows[i * Step] = next[i]; });
  });
}

// Transposes a square of vectors: first inside 16-byte blocks, where x86 shuffles are cheapest.
template <class V>
inline void transpose(V (&rows)[kLanesOf<V>]) {
  constexpr int kBlock = 16 / sizeof(Element<V>);
  constexpr int kBlocks = kLanesOf<V> / kBlock;
  unroll<kBlocks>([&](auto block) { transpose_chunks<kBlock, 1, 1>(rows + block * kBlock); });
  if constexpr (kBlocks > 1) unroll<kBlock>([&](auto row) { transpose_chunks<kBlocks, kBlock, kBlock>(rows + row); });
}

template <int Distance>
constexpr int partner(int lane) {
  return lane ^ Distance;
}

// All lanes combined, in every lane.
template <class V>
inline V fold_lanes(V value, auto combine) {
  each_constant<__builtin_ctz(kLanesOf<V>)>(
      [&](auto i) { value = combine(value, shuffle<partner<1 << decltype(i)::value>>(value, value)); });
  return value;
}

template <class V>
inline V lane_sum(V value) {
  return fold_lanes(value, [](V a, V b) { return a + b; });
}

// Of lanes that hold no NaN.
template <class V>
inline Element<V> largest_lane(V value) {
  return fold_lanes(value, [](V a, V b) { return max(a, b); })[0];
}

// Within each span of lanes, every second chunk of one vector and then of the other.
template <int Lanes, int Span, int Chunk, int First>
constexpr int unzipped(int lane) {
  const int chunk = lane % (Span / 2) / Chunk;
  return lane % Span / (Span / 2) * Lanes + lane / Span * Span + (2 * chunk + First) * Chunk + lane % Chunk;
}

// Lane i of the result combines the lanes of values[i], in an order that does not depend on Count. Like transpose, it
// stays inside 16-byte blocks for as long as it can.
template <int Count, class V>
inline V reduce_lanes(V (&values)[Count], auto combine) {
  static_assert((Count & (Count - 1)) == 0);
  constexpr int kWidth = kLanesOf<V>, kBlock = 16 / sizeof(Element<V>);
  each_constant<__builtin_ctz(kWidth)>([&](auto round) {
    constexpr bool kInBlocks = 1 << decltype(round)::value < kBlock;
    constexpr int kSpan = kInBlocks ? kBlock : kWidth, kChunk = kInBlocks ? 1 : kBlock;
    constexpr int kLeft = Count >> decltype(round)::value;
    unroll<(kLeft > 1 ? kLeft / 2 : 1)>([&](int i) {
      const V a = values[2 * i];
      const V b = values[kLeft > 1 ? 2 * i + 1 : 0];
      values[i] =
          combine(shuffle<unzipped<kWidth, kSpan, kChunk, 0>>(a, b), shuffle<unzipped<kWidth, kSpan, kChunk, 1>>(a, b));
    });
  });
  return values[0];
}

template <int Count, class V>
inline V lane_sums(V (&values)[Count]) {
  return reduce_lanes(values, [](V a, V b) { return a + b; });
}

template <int Count, class V>
inline V lane_maxima(V (&values)[Count]) {
  return reduce_lanes(values, [](V a, V b) { return max(a, b); });
}

// The low 16 bits of each lane of `a`, and then of `b`.
template <std::same_as<Ints> V>
inline Vec<int16_t> low_halves(V a, V b) {
  return even_lanes(bits_as<Vec<int16_t>>(a), bits_as<Vec<int16_t>>(b));
}

// A permute in which no lane leaves its half of the vector.
template <std::same_as<Ints> V>
inline V permute_within_halves(V value, V indices) {
  return permute(value, indices);
}

}  // namespace torch_ext::TORCH_EXT_TARGET
