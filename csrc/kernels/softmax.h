// Softmax along either axis of a matrix. A NaN passes the maximum, and spoils the sum.
#pragma once

#include "kernels/access.h"
#include "kernels/row_jobs.h"
#include "simd/math.h"
#include "simd/shuffle.h"

namespace torch_ext::TORCH_EXT_TARGET {

inline constexpr float kHidden = -__builtin_inff();

[[gnu::flatten]] inline void softmax_rows(const SoftmaxJob& shared) {
  constexpr int64_t kBlock = 256 * kLanes<float>;  // summed in float32; blocks add up in float64
  const SoftmaxJob job = shared;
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
