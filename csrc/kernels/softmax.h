// Softmax along either axis of a matrix. A NaN passes the maximum, and spoils the sum.
#pragma once

#include "kernels/access.h"
#include "kernels/row_jobs.h"
#include "kernels/tile.h"
#include "simd/math.h"
#include "simd/shuffle.h"

namespace torch_ext::TORCH_EXT_TARGET {

inline constexpr float kHidden = -__builtin_inff();

// Short rows stay in registers, and share their reductions across lanes, and their division.
template <int Rows, int Cols>
inline void softmax_short_rows(const SoftmaxJob& job, int64_t first, auto last) {
  const RowAccess<Cols, decltype(last)> access{last};
  const auto inside = [&](int col, Floats x, Floats outside) { return col + 1 < Cols ? x : last.inside(x, outside); };
  Tile<Floats, Rows, Cols> values;
  Floats reduced[Rows];
  values.each([&](Floats& x, int row, int col) {
    x = access.template read<Floats>(job.input + (first + row) * job.input_stride, col);
    const Floats own = inside(col, x, splat<Floats>(kHidden));
    reduced[row] = col == 0 ? own : max(own, reduced[row]);
  });
  const Floats peaks = lane_maxima(reduced);
  values.each([&](Floats& x, int row, int col) {
    x = inside(col, exact_exp_of_negative(inside(col, x - peaks[row], Floats{})), Floats{});
    reduced[row] = col == 0 ? x : x + reduced[row];
  });
  const Floats scales = 1.0F / lane_sums(reduced);
  values.each([&](Floats x, int row, int col) {
    access.write(job.output + (first + row) * job.output_stride, col, x * scales[row]);
  });
}

template <int Cols>
inline void softmax_all_short_rows(const SoftmaxJob& job, auto last) {
  constexpr int kRows = 4;
  int64_t first = 0;
  for (; first + kRows <= job.rows; first += kRows) softmax_short_rows<kRows, Cols>(job, first, last);
  for (; first < job.rows; ++first) softmax_short_rows<1, Cols>(job, first, last);
}

[[gnu::flatten]] inline void softmax_rows(const SoftmaxJob& shared) {
  constexpr int64_t kWidth = kLanes<float>;
  constexpr int64_t kBlock = 256 * kWidth;  // summed in float32; blocks add up in float64
  const SoftmaxJob job = shared;
  if (job.columns <= kWidth) return softmax_all_short_rows<1>(job, PartialVector{job.columns});
  if (job.columns == 2 * kWidth) return softmax_all_short_rows<2>(job, WholeVector{});
  if (job.columns < 2 * kWidth) return softmax_all_short_rows<2>(job, PartialVector{job.columns - kWidth});
  const Floats hidden = splat<Floats>(kHidden);
  for (int64_t row = 0; row < job.rows; ++row) {
    const float* x = job.input + row * job.input_stride;
    float* const y = job.output + row * job.output_stride;
    Floats peaks = hidden;
    along(job.columns, [&](auto access, int64_t c) { peaks = max(access.inside(read(access, x + c), hidden), peaks); });
    const float peak = largest_lane(peaks);
    double total = 0;
    for (int64_t first = 0; first < job.columns; first += kBlock) {
      Floats sum{};
      along(smaller(kBlock, job.columns - first), [&](auto access, int64_t c) {
        const Floats weight = exact_exp_of_negative(access.inside(read(access, x + first + c) - peak, Floats{}));
        sum += access.inside(weight, Floats{});
        access.write(y + first + c, weight);
      });
      total += lane_sum(sum)[0];
    }
    const float scale = 1 / static_cast<float>(total);
    along(job.columns, [&](auto access, int64_t c) { access.write(y + c, read(access, y + c) * scale); });
  }
}

[[gnu::flatten]] inline void softmax_columns(const SoftmaxJob& shared) {
  const SoftmaxJob job = shared;
  along(job.columns, [&](auto access, int64_t c) {
    const auto x = [&](int64_t row) { return read(access, job.input + row * job.input_stride + c); };
    const auto y = [&](int64_t row) { return job.output + row * job.output_stride + c; };
    Floats peak = splat<Floats>(kHidden);
    for (int64_t row = 0; row < job.rows; ++row) peak = max(x(row), peak);
    Floats sum{};
    Floats lost{};  // Kahan's correction, since a column may be long
    for (int64_t row = 0; row < job.rows; ++row) {
      const Floats weight = exact_exp_of_negative(x(row) - peak);
      access.write(y(row), weight);
      const Floats next = sum + (weight - lost);
      lost = (next - sum) - (weight - lost);
      sum = next;
    }
    const Floats scale = 1.0F / sum;
    for (int64_t row = 0; row < job.rows; ++row) access.write(y(row), read(access, y(row)) * scale);
  });
}

}  // namespace torch_ext::TORCH_EXT_TARGET
