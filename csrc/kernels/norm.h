// Normalization. Values are measured from one near their mean, so a mean that dwarfs the deviation costs no accuracy.
#pragma once

#include "kernels/access.h"
#include "kernels/activation.h"
#include "kernels/row_jobs.h"
#include "simd/shuffle.h"

namespace torch_ext::TORCH_EXT_TARGET {

struct RowMoments {
  float origin = 0;
  float mean = 0;    // from the origin
  float square = 0;  // the mean square, from the origin
};

inline RowMoments moments_from(float origin, const float* row, int64_t count) {
  constexpr int64_t kWidth = kLanes<float>;
  constexpr int64_t kBlock = 256 * kWidth;  // summed in float32; blocks add up in float64
  double total = 0;
  double total_square = 0;
  for (int64_t first = 0; first < count; first += kBlock) {
    const int64_t end = smaller(count, first + kBlock);
    Floats sums[4] = {};
    Floats squares[4] = {};
    const auto add = [&](int chain, Floats x) {
      sums[chain] += x;
      squares[chain] = fma(x, x, squares[chain]);
    };
    int64_t i = first;
    for (; i + 4 * kWidth <= end; i += 4 * kWidth)
      unroll<4>([&](int chain) { add(chain, load<Floats>(row + i + chain * kWidth) - origin); });
    along(end - i,
          [&](auto access, int64_t at) { add(0, access.inside(read(access, row + i + at) - origin, Floats{})); });
    total += lane_sum((sums[0] + sums[1]) + (sums[2] + sums[3]))[0];
    total_square += lane_sum((squares[0] + squares[1]) + (squares[2] + squares[3]))[0];
  }
  const double share = 1 / static_cast<double>(count);
  return {origin, static_cast<float>(total * share), static_cast<float>(total_square * share)};
}

// One pass nearly always does. Where the variance would cancel, the mean that it found is the next one's origin.
inline RowMoments centred_moments(const float* row, int64_t count) {
  RowMoments moments;
  for (int pass = 0; pass < 3; ++pass) {
    moments = moments_from(moments.origin + moments.mean, row, count);
    if (moments.mean * moments.mean <= 0.75F * moments.square) break;
  }
  return moments;
}

[[gnu::flatten]] inline void normalize_rows(const NormJob& shared) {
  const NormJob job = shared;
  const int64_t terms = job.columns / job.span;
  for (int64_t row = job.rows.begin; row < job.rows.end; ++row) {
    const float* x = job.input + row * job.input_stride;
    float* const y = job.output + row * job.output_stride;
    if (job.residual != nullptr) {
      const float* other = job.residual + row * job.output_stride;
      along(job.columns,
            [&](auto access, int64_t c) { access.write(y + c, read(access, x + c) + read(access, other + c)); });
      x = y;
    }
    RowMoments moments = job.centred ? centred_moments(x, job.columns) : moments_from(0, x, job.columns);
    if (!job.centred) moments.mean = 0;
    const float variance = moments.square - moments.mean * moments.mean;
    const Floats scale = splat<Floats>(1 / __builtin_sqrtf((variance < 0 ? 0 : variance) + job.epsilon));
    const Floats shift = scale * -moments.mean;
    const int64_t first_term = job.groups == 1 ? 0 : row % job.groups * terms;
    with_activation<Rounding::fastest, Floats>(job.activation, [&](auto activate) {
      const auto write = [&](int64_t first, int64_t count, auto term) {
        along(count, [&](auto access, int64_t c) {
          Floats value = fma(read(access, x + first + c) - moments.origin, scale, shift);
          if (job.weight != nullptr) value *= term(access, job.weight + first_term, c);
          if (job.bias != nullptr) value += term(access, job.bias + first_term, c);
          access.write(y + first + c, activate(value));
          // The next row arrives meanwhile, since its first pass has nothing to hide memory behind.
          prefetch<Fetch::far>(x + first + c, job.input_stride * int64_t{sizeof(float)});
        });
      };
      if (job.span == 1)
        return write(0, terms, [](auto access, const float* all, int64_t c) { return read(access, all + c); });
      for (int64_t t = 0; t < terms; ++t)
        write(t * job.span, job.span, [t](auto, const float* all, int64_t) { return splat<Floats>(all[t]); });
    });
  }
}

// Welford's update, a few pixels at a time.
[[gnu::flatten]] inline void channel_moments(const MomentsJob& shared) {
  constexpr int kPixels = 8;
  const MomentsJob job = shared;
  float* const origins = job.moments;
  float* const means = origins + job.channels;
  float* const squares = means + job.channels;
  along(job.channels, [&](auto access, int64_t c) {
    access.write(origins + c, read(access, job.input + c));
    access.write(means + c, Floats{});
    access.write(squares + c, Floats{});
  });
  const auto add = [&](auto count, int64_t done) {
    const float share = 1 / static_cast<float>(done + count);
    along(job.channels, [&](auto access, int64_t c) {
      const Floats origin = read(access, origins + c);
      const Floats mean = read(access, means + c);
      Floats sum{};
      Floats square{};
      unroll<decltype(count)::value>([&](int i) {
        const Floats x = read(access, job.input + (done + i) * job.stride + c) - origin - mean;
        sum += x;
        square = fma(x, x, square);
      });
      access.write(means + c, mean + sum * share);
      access.write(squares + c, read(access, squares + c) + fma(sum * -share, sum, square));
    });
  };
  int64_t done = 0;
  for (; done + kPixels <= job.pixels; done += kPixels) add(std::integral_constant<int, kPixels>{}, done);
  for (; done < job.pixels; ++done) add(std::integral_constant<int, 1>{}, done);
}

[[gnu::flatten]] inline void centre_channels(const CentringJob& shared) {
  const CentringJob job = shared;
  with_activation<Rounding::fastest, Floats>(job.activation, [&](auto activate) {
    for (int64_t pixel = 0; pixel < job.pixels; ++pixel) {
      along(job.channels, [&](auto access, int64_t c) {
        const auto term = [&](int index) { return read(access, job.terms + index * job.channels + c); };
        const Floats x = read(access, job.input + pixel * job.input_stride + c);
        access.write(job.output + pixel * job.output_stride + c, activate(fma(x - term(0), term(1), term(2))));
      });
    }
  });
}

}  // namespace torch_ext::TORCH_EXT_TARGET
