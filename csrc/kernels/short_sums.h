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

// Rounds one block, of values that are already scaled. With `bytes`, it is laid out as ByteGroups says. Otherwise
// `halves` gets the same values, times their multipliers.
template <class V, int Vectors>
inline void round_block(const V (&block)[Vectors], uint8_t* bytes, int16_t* halves) {
  constexpr float kNorm = ByteGroups::kInputNorm - 2.1F;  // rounding 16 values adds at most 2 to their norm
  constexpr float kPair = ByteGroups::kLargestPair - 1;
  V squares{}, pairs{};
  unroll<Vectors / 2>([&](int i) {
    squares += fma(block[2 * i], block[2 * i], block[2 * i + 1] * block[2 * i + 1]);
    pairs = max(pairs, magnitude(block[2 * i]) + magnitude(block[2 * i + 1]));
  });
  const V least = max(sqrt(over_group(squares, [](V a, V b) { return a + b; })) * (1 / kNorm),
                      over_group(pairs, [](V a, V b) { return max(a, b); }) * (1 / kPair));
  const Ints multipliers = convert<Ints>(min(least, splat<V>(INT16_MAX))) + 1;  // a NaN's row is not used
  const V scale = 1 / convert<V>(multipliers);
  Ints whole[Vectors], sums{};
  unroll<Vectors>([&](int i) {
    whole[i] = scaled(block[i], scale) & 0xffff;
    sums += whole[i];
  });
  if (bytes == nullptr) {
    unroll<Vectors / 2>([&](int i) {
      using Words = Vec<uint16_t>;
      store(halves + i * kLanes<int16_t>, bits_as<Words>(low_halves(whole[2 * i], whole[2 * i + 1])) *
                                              bits_as<Words>(low_halves(multipliers, multipliers)));
    });
    return;
  }
  unroll<Vectors / 4>([&](int i) {
    const auto pair = [&](int first) { return (whole[first] & 255) | whole[first + 1] << 8; };
    store(bytes + i * kVectorBytes, low_halves(pair(4 * i), pair(4 * i + 2)));
  });
  const Ints starts = over_group(sums, [](Ints a, Ints b) { return a + b; }) * -ByteGroups::kWeightZero;
  const Ints terms = lane_indices<Ints>() < ByteGroups::kGroups ? starts : multipliers;
  store_first(bytes + ByteGroups::kStarts, low_halves(terms, terms), 2 * ByteGroups::kGroups);
}

template <class V>
inline void round_groups(const RotateJob& job, int64_t end, V scale) {
  for (int64_t block = 0; block < end / kRotationBlock; ++block) {
    V values[kRotationBlock / kLanesOf<V>];
    unroll<kRotationBlock / kLanesOf<V>>(
        [&](int i) { values[i] = load<V>(job.scratch + block * kRotationBlock + i * kLanesOf<V>) * scale; });
    if (job.bytes != nullptr) {
      round_block(values, job.bytes + block * ByteGroups::kBlockBytes, nullptr);
    } else {
      round_block(values, nullptr, job.halves + block * kRotationBlock);
    }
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
  const uint8_t* weights = job.weights + kStepBytes;
  const int64_t end = job.run_length / kRotationBlock * F::kBlockBytes;
  for (int64_t at = 0; at != end; at += (at & F::kUnit) == 0 ? F::kUnit : F::kBlockBytes - F::kUnit) {
    Tile<Shorts, Rows, Cols> shorts;
    shorts.each([&](Shorts& sum, int row, int) { sum = load_unit<Shorts>(rows[row] + at + F::kStarts); });
    unroll<kSteps>([&](int step) {
      if (step % 2 == 0) prefetch<Fetch::far>(bits_as<const void*>(next.address), step * next.step);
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
  tile.each([&](V& sum, int row, int col) {
    sum = convert<V>(load<Shorts>(sums[row][col])) * load<V>(job.weights + col * kVectorBytes) *
          load<float>(rows[row] + end);
  });
}

}  // namespace torch_ext::TORCH_EXT_TARGET
