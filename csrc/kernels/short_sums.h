// Multiplies bytes without VNNI, and adds up eight steps in 16 bits before it widens them. That takes half of the
// instructions of widened operands. formats.h says what keeps those sums in range.
#pragma once

#include "kernels/jobs.h"
#include "kernels/rounding.h"
#include "kernels/row_jobs.h"

namespace torch_ext::TORCH_EXT_TARGET {

// Combines the lanes of each group, whose members lie ByteGroups::kGroups lanes apart.
template <class V>
inline V over_group(V lanes, auto combine) {
  static_assert(kLanesOf<V> == 2 * ByteGroups::kGroups);
  return combine(lanes, shuffle<partner<ByteGroups::kGroups>>(lanes, lanes));
}

// The least that bring a block's groups within their bounds, once its values are scaled.
template <class V>
inline Ints group_multipliers(const float* block, V scale) {
  constexpr float kNorm = ByteGroups::kInputNorm - 2.1F;  // rounding 16 values adds at most 2 to their norm
  constexpr float kPair = ByteGroups::kLargestPair - 1;
  V squares{}, pairs{};
  unroll<kRotationBlock / kLanesOf<V> / 2>([&](int i) {
    const V a = load<V>(block + 2 * i * kLanesOf<V>) * scale, b = load<V>(block + (2 * i + 1) * kLanesOf<V>) * scale;
    squares += fma(a, a, b * b);
    pairs = max(pairs, magnitude(a) + magnitude(b));
  });
  const V least = max(sqrt(over_group(squares, [](V a, V b) { return a + b; })) * (1 / kNorm),
                      over_group(pairs, [](V a, V b) { return max(a, b); }) * (1 / kPair));
  return convert<Ints>(min(least, splat<V>(INT16_MAX))) + 1;  // a NaN's row is not used
}

// The integers are the low halves of the lanes.
template <class V, int Vectors>
inline void store_groups(const V (&whole)[Vectors], V multipliers, uint8_t* block) {
  unroll<Vectors / 4>([&](int i) {
    const auto pair = [&](int first) { return (whole[first] & 255) | (whole[first + 1] & 255) << 8; };
    store(block + i * kVectorBytes, low_halves(pair(4 * i), pair(4 * i + 2)));
  });
  V sums{};  // only their low halves count, and so they may wrap around
  unroll<Vectors>([&](int i) { sums += whole[i]; });
  const V starts = over_group(sums, [](V a, V b) { return a + b; }) * -ByteGroups::kWeightZero;
  const V terms = lane_indices<V>() < ByteGroups::kGroups ? starts : multipliers;
  store_first(block + ByteGroups::kStarts, low_halves(terms, terms), 2 * ByteGroups::kGroups);
}

template <class V>
inline void round_groups(const RotateJob& job, int64_t end, V scale) {
  using Words = Vec<uint16_t>;
  constexpr int kVectors = kRotationBlock / kLanesOf<V>;
  Ints upcoming = group_multipliers(job.scratch, scale);  // a block ahead, which hides the root and the division
  V upcoming_scale = scale / convert<V>(upcoming);
  for (int64_t at = 0; at < end; at += kRotationBlock) {
    const Ints multipliers = upcoming;
    Ints whole[kVectors];
    unroll<kVectors>([&](int i) { whole[i] = scaled(load<V>(job.scratch + at + i * kLanesOf<V>), upcoming_scale); });
    upcoming = group_multipliers(job.scratch + smaller(at + kRotationBlock, end - kRotationBlock), scale);
    upcoming_scale = scale / convert<V>(upcoming);
    if (job.bytes != nullptr) {
      store_groups(whole, multipliers, job.bytes + at / kRotationBlock * ByteGroups::kBlockBytes);
      continue;
    }
    unroll<kVectors / 2>([&](int i) {
      store(job.halves + at + i * kLanes<int16_t>, bits_as<Words>(low_halves(whole[2 * i], whole[2 * i + 1])) *
                                                       bits_as<Words>(low_halves(multipliers, multipliers)));
    });
  }
}

template <class V>
[[gnu::flatten]] bool fit_short_sums(const int8_t* weights, int64_t count) {
  V largest{};
  for (const int8_t* block = weights; block != weights + count; block += kRotationBlock) {
    V squares[ByteGroups::kGroups] = {};
    unroll<kRotationBlock / kVectorBytes>([&](int i) {
      unroll<ByteGroups::kGroups>([&](int group) {
        const V weight = load<V>(block + i * kVectorBytes) << (24 - 8 * group) >> 24;
        squares[group] += weight * weight;
      });
    });
    largest = max(largest, lane_sums(squares));
  }
  return !any(largest > ByteGroups::kWeightNorm * ByteGroups::kWeightNorm);
}

// Makes the tile the product of whole rows.
template <class V, int Rows, int Cols>
inline void multiply_groups(Tile<V, Rows, Cols>& tile, const GemmJob<ByteGroups>& job,
                            const int8_t* const (&rows)[Rows], auto& next) {
  using F = ByteGroups;
  using Shorts = VecOf<int32_t, kLanesOf<V>>;  // two sums in each lane
  constexpr int kSteps = 8, kStepBytes = Cols * kVectorBytes;
  alignas(V) int32_t sums[Rows][Cols][kLanesOf<V>] = {};
  const uint8_t* weights = job.weights;
  const int64_t end = job.run_length / kRotationBlock * F::kBlockBytes;
  for (int64_t at = 0; at != end; at += (at & F::kUnit) == 0 ? F::kUnit : F::kBlockBytes - F::kUnit) {
    Tile<Shorts, Rows, Cols> shorts;
    shorts.each([&](Shorts& sum, int row, int) { sum = load_unit<Shorts>(rows[row] + at + F::kStarts); });
    unroll<kSteps>([&](int step) {
      if (Rows < 6 || step % 2 == 0) prefetch<Fetch::far>(bits_as<const void*>(next.address), step * next.step);
      Shorts panel_row[Cols];
      unroll<Cols>([&](int col) { panel_row[col] = load<Shorts>(weights + step * kStepBytes + col * kVectorBytes); });
      unroll<Rows>([&](int row) {
        const Shorts x = load_unit<Shorts>(rows[row] + at + step * 2 * F::kUnit);
        if constexpr (Cols == 2) {
          Shorts first = shorts.at[row][0], second = shorts.at[row][1];
          add_byte_pairs_to_both(first, second, x, panel_row[0], panel_row[1]);
          shorts.at[row][0] = first;
          shorts.at[row][1] = second;
        } else {
          unroll<Cols>([&](int col) { shorts.at[row][col] = add_byte_pairs(shorts.at[row][col], x, panel_row[col]); });
        }
      });
    });
    unroll<Rows>([&](int row) {
      const Shorts multipliers = load_unit<Shorts>(rows[row] + at + F::kMultipliers);
      unroll<Cols>([&](int col) { add_pairs_in_memory(sums[row][col], shorts.at[row][col], multipliers); });
    });
    weights += kSteps * kStepBytes;
    next.address += kSteps * next.step;
  }
  unroll<Cols>([&](int col) {
    const int64_t first = col * kLanesOf<V>;
    const V steps = load_first<V>(job.column_steps + first, smaller(kLanesOf<V>, job.columns - first));
    unroll<Rows>([&](int row) {
      tile.at[row][col] = convert<V>(load<Shorts>(sums[row][col])) * steps * load<float>(rows[row] + end);
    });
  });
}

}  // namespace torch_ext::TORCH_EXT_TARGET
