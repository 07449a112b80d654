// Prepares rows of floats for paired_gemm.h.
#pragma once

#include "kernels/jobs.h"
#include "kernels/rounding.h"

namespace torch_ext::TORCH_EXT_TARGET {

template <int Rows>
inline void pair_some_rows(const PairRowsJob& job, int64_t first) {
  constexpr int64_t kWidth = kLanes<float>;
  const GemmJob<Float32> from = *job.rows;
  const int64_t depth = from.run_count * from.run_length;
  float* const output = job.output + first * job.output_stride;
  const int64_t ahead = from.input_rows[smaller(first + Rows, from.rows - 1)] - from.input_rows[first];
  Floats squares[Rows] = {};
  Floats weighted[Rows] = {};
  Floats nonzeros[Rows] = {};
  for (int64_t run = 0; run < from.run_count; ++run) {
    const float* rows[Rows];
    unroll<Rows>([&](int row) { rows[row] = from.input + from.input_rows[first + row] + from.runs[run]; });
    along(from.run_length, [&](auto access, int64_t k) {
      const Floats shares = read(access, job.shares + run * from.run_length + k);
      unroll<Rows>([&](int row) {
        prefetch(rows[row] + k, ahead * int64_t{sizeof(float)});
        const Floats x = read(access, rows[row] + k);
        squares[row] = fma(x, x, squares[row]);
        weighted[row] = fma(magnitude(x), shares, weighted[row]);
        nonzeros[row] = x != 0.0F ? nonzeros[row] + 1.0F : nonzeros[row];
      });
    });
  }
  const auto length = static_cast<float>(depth);
  const Floats total = lane_sums(squares);
  const Floats mean = lane_sums(weighted) * (1 / length);
  const Ints is_paired = (total >= kLeastSquares) & (total <= kMostSquares) &
                         (mean * mean * (length * FloatPairs::kMostUneven) >= total) &
                         (lane_sums(nonzeros) >= job.least_density * length);
  // The power of two that is nearest to the ratio of the sizes. Scaling by it rounds nothing.
  const Floats ratio = root_from_above(is_paired ? total * (2 / length) : splat<Floats>(1)) * (1 / job.weight_size);
  const Floats steps = bits_as<Floats>(bits_as<Ints>(ratio) & 0x7f800000);
  const Floats scales = 1.0F / steps;

  for (int row = 0; row < Rows; ++row) {
    float* const copy = output + row * job.output_stride;
    copy[FloatPairs::kStep] = is_paired[row] != 0 ? steps[row] : 0;
    for (int64_t run = 0; is_paired[row] != 0 && run < from.run_count; ++run) {
      const float* const values = from.input + from.input_rows[first + row] + from.runs[run];
      along(from.run_length, [&, scale = scales[row]](auto access, int64_t k) {
        store(copy + run * from.run_length + k, read(access, values + k) * scale);
      });
    }
  }
  if (!any(is_paired & (lane_indices<Ints>() < Rows))) return;
  // Nothing has been written to a plain row, which therefore reads the signs in its place.
  const float* copies[Rows];
  unroll<Rows>([&](int row) { copies[row] = is_paired[row] != 0 ? output + row * job.output_stride : job.signs; });
  Floats terms[Rows] = {};
  for (int64_t k = 0; k < depth; k += kWidth) {
    const Floats signs = load<Floats>(job.signs + k);
    unroll<Rows>([&](int row) {
      const float* const at = copies[row] + k;
      terms[row] = signs != 0.0F ? fma(load<Floats>(at) * signs, load<Floats>(at + 1), terms[row]) : terms[row];
    });
  }
  const Floats sums = lane_sums(terms);
  unroll<Rows>([&](int row) { output[row * job.output_stride + FloatPairs::kTerm] = sums[row]; });
}

[[gnu::flatten]] inline void pair_rows(const PairRowsJob& shared) {
  // Rows share the sums across lanes, the root and the division, and must stay in L1 between the two passes.
  constexpr int kRows = smaller(8, kLanes<float>);
  constexpr int64_t kLongestRow = 512;
  const PairRowsJob job = shared;
  const int64_t rows = job.rows->rows;
  int64_t first = 0;
  for (; first + kRows <= rows && job.output_stride <= kLongestRow; first += kRows) pair_some_rows<kRows>(job, first);
  for (; first + 4 <= rows; first += 4) pair_some_rows<4>(job, first);
  for (; first < rows; ++first) pair_some_rows<1>(job, first);
}

}  // namespace torch_ext::TORCH_EXT_TARGET
