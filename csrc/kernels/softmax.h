// Softmax along either axis of a matrix. A NaN passes the maximum, and spoils the sum.
#pragma once

#include "kernels/access.h"
#include "kernels/row_jobs.h"
#include "simd/math.h"
#include "simd/shuffle.h"

namespace torch_ext::TORCH_EXT_TARGET {

inline constexpr float kHidden = -__builtin_inff();

// Rows of at most one vector share their reductions across lanes, and their division.
template <int Rows>
inline void softmax_short_rows(const SoftmaxJob& job, int64_t first) {
  const PartialVector access{job.columns};
  Floats values[Rows], reduced[Rows];
  unroll<Rows>([&](int row) {
    values[row] = read(access, job.input + (first + row) * job.input_stride);
    reduced[row] = access.inside(values[row], splat<Floats>(kHidden));
  });
  const Floats peaks = reduce_lanes(reduced, [](Floats a, Floats b) { return max(a, b); });
  unroll<Rows>([&](int row) {
    reduced[row] = values[row] = access.inside(exp(access.inside(values[row] - peaks[row], Floats{})), Floats{});
  });
  const Floats scales = 1.0F / lane_sums(reduced);
  unroll<Rows>(
      [&](int row) { access.write(job.output + (first + row) * job.output_stride, values[row] * scales[row]); });
}

[[gnu::flatten]] inline void softmax_rows(const SoftmaxJob& shared) {
  constexpr int64_t kBlock = 256 * kLanes<float>;  // summed in float32; blocks add up in float64
  constexpr int kShortRows = kRegisters / 8;
  const SoftmaxJob job = shared;
  if (job.columns <= kLanes<float>) {
    int64_t first = 0;
    for (; first + kShortRows <= job.rows; first += kShortRows) softmax_short_rows<kShortRows>(job, first);
    for (; first < job.rows; ++first) softmax_short_rows<1>(job, first);
    return;
  }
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
        const Floats weight = exp(access.inside(read(access, x + first + c) - peak, Floats{}));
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
      const Floats weight = exp(x(row) - peak);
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
