// Resizing: input rows are stretched along their width, and an output row is a blend of those.
#pragma once

#include "kernels/access.h"
#include "kernels/row_jobs.h"
#include "simd/math.h"

namespace torch_ext::TORCH_EXT_TARGET {

// A lane is a pixel. When enlarging, one vector of the input holds all that a vector of outputs needs.
inline void stretch_plane(const StretchJob& job) {
  along(job.width, [&](auto access, int64_t x) {
    const int64_t lanes = smaller(kLanes<float>, job.width - x);
    const int32_t first = job.lower[x];
    const bool is_near = job.input_stride == 1 && job.upper[x + lanes - 1] - first < kLanes<float>;
    const int64_t left = job.input_width - first;
    const Ints near = !is_near                ? Ints{}
                      : left >= kLanes<float> ? load<Ints>(job.input + first)
                                              : load_first<Ints>(job.input + first, left);
    const auto pick = [&](const int32_t* indices) {
      if (is_near) [[likely]]
        return bits_as<Floats>(permute(near, (access.template read<Ints>(indices + x) - first) & (kLanes<float> - 1)));
      Floats values{};
      for (int lane = 0; lane < lanes; ++lane) values[lane] = job.input[indices[x + lane] * job.input_stride];
      return values;
    };
    if (job.shares == nullptr) return access.write(job.output + x, pick(job.lower));
    const Floats share = read(access, job.shares + x);
    access.write(job.output + x, fma(pick(job.upper), share, pick(job.lower) * (1.0F - share)));
  });
}

[[gnu::flatten]] inline void stretch_row(const StretchJob& shared) {
  const StretchJob job = shared;
  if (job.channels == 1) return stretch_plane(job);
  for (int64_t x = 0; x < job.width; ++x) {
    const float* lower = job.input + job.lower[x] * job.input_stride;
    const float* upper = job.input + job.upper[x] * job.input_stride;
    float* const pixel = job.output + x * job.output_stride;
    if (job.shares == nullptr) {
      along(job.channels, [&](auto access, int64_t c) { access.write(pixel + c, read(access, lower + c)); });
      continue;
    }
    const Floats share = splat<Floats>(job.shares[x]);
    along(job.channels, [&](auto access, int64_t c) {
      access.write(pixel + c, fma(read(access, upper + c), share, read(access, lower + c) * (1.0F - share)));
    });
  }
}

template <int Count>
inline void blend(const BlendJob job) {
  for (int64_t pixel = 0; pixel < job.pixels; ++pixel) {
    along(job.channels, [&](auto access, int64_t c) {
      const auto term = [&](int row) { return read(access, job.rows[row] + pixel * job.channels + c); };
      Floats sum = term(0) * job.weights[0];
      unroll<Count - 1>([&](int row) { sum = fma(term(row + 1), splat<Floats>(job.weights[row + 1]), sum); });
      access.write(job.output + pixel * job.output_stride + c, sum);
    });
  }
}

[[gnu::flatten]] inline void blend_rows(const BlendJob& job) {
  job.count == 1 ? blend<1>(job) : job.count == 2 ? blend<2>(job) : blend<4>(job);
}

}  // namespace torch_ext::TORCH_EXT_TARGET
