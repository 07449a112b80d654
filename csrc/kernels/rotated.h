// The kernels of int8 with no calibration. docs/int8.md explains the method.
#pragma once

#include "kernels/matvec.h"
#include "kernels/rounding.h"
#include "kernels/short_sums.h"

namespace torch_ext::TORCH_EXT_TARGET {

using Halves = Vec<int16_t>;

inline constexpr int kBlockVectors = kRotationBlock / kLanes<float>;

// The signs turn an offset, which the transform alone would gather in one value, into 64 of equal size.
inline Floats scaled_signs(int vector) {
  const Ints place = lane_indices<Ints>() + vector * kLanes<float>;
  const Ints bits = place & place >> 3 & 7;
  return bits_as<Floats>((bits ^ bits >> 1 ^ bits >> 2) << 31 | bits_as<Ints>(splat<Floats>(1.0F / kRotationBlock)));
}

inline void hadamard(Floats (&block)[kBlockVectors]) {
  each_constant<__builtin_ctz(kLanes<float>)>([&](auto round) {
    constexpr int kDistance = 1 << decltype(round)::value;
    const Floats signs = (lane_indices<Ints>() & kDistance) != 0 ? splat<Floats>(-1) : splat<Floats>(1);
    unroll<kBlockVectors>(
        [&](int i) { block[i] = fma(block[i], signs, shuffle<partner<kDistance>>(block[i], block[i])); });
  });
  unroll<__builtin_ctz(kBlockVectors)>([&](int round) {
    unroll<kBlockVectors>([&](int i) {
      if ((i >> round & 1) != 0) return;
      const Floats a = block[i];
      const Floats b = block[i + (1 << round)];
      block[i] = a + b;
      block[i + (1 << round)] = a - b;
    });
  });
}

template <class V>
inline void round_rotated(const RotateJob& job, int64_t end, V scale) {
  if constexpr (kQuadDot == QuadDot::saturating) {
    if (job.grouped) return round_groups(job, end, scale);
  }
  const auto rounded = [&](int64_t at) { return scaled(load<V>(job.scratch + at), scale); };
  for (int64_t at = 0; at < end; at += 2 * kLanes<float>) {
    if (job.bytes == nullptr) {
      store(job.halves + at, low_halves(rounded(at), rounded(at + kLanes<float>)));
    } else {
      unroll<2>([&](int i) {
        store(job.bytes + at + i * kLanes<float>, narrow(rounded(at + i * kLanes<float>) + job.zero_point));
      });
    }
  }
}

[[gnu::flatten]] inline float rotate_and_round(const RotateJob& shared) {
  constexpr float kLeastPeak = 1e-30F;  // its inverse, times any limit, is finite
  const RotateJob job = shared;
  Ints peaks = splat<Ints>(bits_as<int32_t>(kLeastPeak));  // as integers, a NaN is the largest magnitude
  int64_t end = 0;
  for (; end < job.length; end += kRotationBlock) {
    Floats block[kBlockVectors];
    const bool is_whole = end + kRotationBlock <= job.length;
    unroll<kBlockVectors>([&](int i) {
      const int64_t at = end + i * kLanes<float>;
      const Floats x = is_whole ? load<Floats>(job.input + at)
                                : load_first<Floats>(job.input + at, bounded(job.length - at, 0, kLanes<float>));
      block[i] = x * scaled_signs(i);
    });
    // Other cores hold the output's lines, from the last product that read them.
    const int64_t written = job.bytes != nullptr ? end * ByteGroups::kBlockBytes / kRotationBlock : end * 2;
    unroll<2>([&](int i) { prefetch<Fetch::for_writing>(job.halves, written + i * 64); });
    hadamard(block);
    unroll<kBlockVectors>([&](int i) {
      store(job.scratch + end + i * kLanes<float>, block[i]);
      peaks = max(peaks, bits_as<Ints>(magnitude(block[i])));
    });
  }
  const float step = bits_as<float>(largest_lane(peaks)) / job.limit;
  round_rotated(job, end, splat<Floats>(1 / step));
  return step <= __FLT_MAX__ ? step * 8 : __builtin_nanf("");  // 8 makes the transform orthonormal
}

template <int Rows, int Columns>
[[gnu::flatten, gnu::noinline]] void int8_dots_tiles(const Int8MatvecJob& shared, int64_t row, Range columns,
                                                     int64_t apart) {
  const Int8MatvecJob job = shared;
  for (int64_t column = columns.begin; column < columns.end; ++column) {
    const int8_t* weights[Columns];
    unroll<Columns>(
        [&](int c) { weights[c] = job.weights + smaller(column + c * apart, job.columns - 1) * job.depth; });
    Tile<Ints, Rows, Columns> tile;
    tile.clear();
    for (int64_t line = 0; line < job.depth; line += kRotationBlock) {
      unroll<Columns>([&](int c) { prefetch(weights[c] + line, kMatvecLookAhead); });
      unroll<kRotationBlock / kVectorBytes>([&](int i) {
        const int64_t k = line + i * kVectorBytes;
        unroll<2>([&](int half) {
          Ints widened[Columns];
          unroll<Columns>([&](int c) {
            const Halves pairs = load<Halves>(weights[c] + k);
            widened[c] = bits_as<Ints>((half == 0 ? pairs << 8 : pairs) >> 8);
          });
          unroll<Rows>([&](int r) {
            const Ints x = load<Ints>(job.input + (row + r) * job.depth + k + half * kLanes<int16_t>);
            unroll<Columns>([&](int c) { tile.at[r][c] = dot_pairs(tile.at[r][c], x, widened[c]); });
          });
        });
      });
    }
    store_lane_sums(tile, job.sums + row * job.sums_stride + column, job.sums_stride, apart);
  }
}

// Shifts widen the even weights and then the odd ones, with no shuffle, so the inputs are first put in that order.
inline void int8_matvec(const Int8MatvecJob& job) {
  for (int16_t* at = job.input; at != job.input + job.rows * job.depth; at += kVectorBytes) {
    const Halves a = load<Halves>(at);
    const Halves b = load<Halves>(at + kLanes<int16_t>);
    store(at, even_lanes(a, b));
    store(at + kLanes<int16_t>, odd_lanes(a, b));
  }
  each_dots_tile(job.rows, job.columns, [&](auto rows, auto columns, int64_t row, Range range, int64_t apart) {
    int8_dots_tiles<decltype(rows)::value, decltype(columns)::value>(job, row, range, apart);
  });
}

[[gnu::flatten]] inline void scale_sums(const ScaleSumsJob& shared) {
  const ScaleSumsJob job = shared;
  along(job.columns, [&](auto access, int64_t c) {
    const Ints offset = job.offsets != nullptr ? load<Ints>(job.offsets + c) : Ints{};
    const Floats scale = read(access, job.column_steps + c);
    for (int64_t row = 0; row < job.rows; ++row) {
      int32_t* const sums = job.sums + row * job.stride + c;
      store(sums, convert<Floats>(load<Ints>(sums) + offset) * scale * job.row_steps[row * job.steps_stride]);
    }
  });
}

}  // namespace torch_ext::TORCH_EXT_TARGET
