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

// The same from an origin of 0, for short rows, which share their sums across lanes.
template <int Rows>
inline void moments_together(const float* const (&rows)[Rows], int64_t count, RowMoments (&moments)[Rows]) {
  Floats totals[2 * Rows] = {};
  along(count, [&](auto access, int64_t c) {
    unroll<Rows>([&](int row) {
      const Floats x = read(access, rows[row] + c);
      totals[2 * row] += x;
      totals[2 * row + 1] = fma(x, x, totals[2 * row + 1]);
    });
  });
  const Floats means = lane_sums(totals) / static_cast<float>(count);
  unroll<Rows>([&](int row) { moments[row] = {0, means[2 * row], means[2 * row + 1]}; });
}

// One pass nearly always does. Where the variance would cancel, the mean that it found is the next one's origin.
inline RowMoments centred(RowMoments moments, const float* row, int64_t count) {
  for (int pass = 1; pass < 3 && !(moments.mean * moments.mean <= 0.75F * moments.square); ++pass)
    moments = moments_from(moments.origin + moments.mean, row, count);
  return moments;
}

// Gives the row to normalize, which is in the output if there is a residual to add.
inline const float* summed_row(const NormJob& job, int64_t row) {
  const float* const x = job.input + row * job.input_stride;
  if (job.residual == nullptr) return x;
  const float* const other = job.residual + row * job.output_stride;
  float* const y = job.output + row * job.output_stride;
  along(job.columns,
        [&](auto access, int64_t c) { access.write(y + c, read(access, x + c) + read(access, other + c)); });
  return y;
}

// It fetches the row that lies so many `ahead`, since that one's first pass has nothing to hide memory behind.
inline void write_normalized(const NormJob& job, int64_t row, int64_t ahead, const float* x, RowMoments moments,
                             auto activate) {
  constexpr int64_t kFarthestWrite = 8 << 10;  // bytes; a line that is fetched for writing goes to L1
  const int64_t to_read = ahead * job.input_stride * int64_t{sizeof(float)};
  const int64_t to_write = smaller(kFarthestWrite, ahead * job.output_stride * int64_t{sizeof(float)});
  float* const y = job.output + row * job.output_stride;
  moments = job.centred ? centred(moments, x, job.columns) : RowMoments{.square = moments.square};
  const float variance = moments.square - moments.mean * moments.mean;
  const Floats scale = splat<Floats>(1 / __builtin_sqrtf((variance < 0 ? 0 : variance) + job.epsilon));
  const Floats shift = scale * -moments.mean;
  const int64_t terms = job.span == 1 ? job.columns : job.columns / job.span;
  const int64_t first_term = job.groups == 1 ? 0 : row % job.groups * terms;
  const auto write = [&](int64_t first, int64_t count, auto term) {
    along(count, [&](auto access, int64_t c) {
      Floats value = fma(read(access, x + first + c) - moments.origin, scale, shift);
      if (job.weight != nullptr) value *= term(access, job.weight + first_term, c);
      if (job.bias != nullptr) value += term(access, job.bias + first_term, c);
      access.write(y + first + c, activate(value));
      prefetch<Fetch::far>(job.input + row * job.input_stride + first + c, to_read);
      prefetch<Fetch::for_writing>(y + first + c, to_write);
    });
  };
  if (job.span == 1)
    return write(0, terms, [](auto access, const float* all, int64_t c) { return read(access, all + c); });
  for (int64_t t = 0; t < terms; ++t)
    write(t * job.span, job.span, [t](auto, const float* all, int64_t) { return splat<Floats>(all[t]); });
}

[[gnu::flatten]] inline void normalize_rows(const NormJob& shared) {
  constexpr int kRows = kLanes<float> >= 8 ? 4 : 2;           // whose two sums each fit one vector
  constexpr int64_t kShortRow = int64_t{64} * kLanes<float>;  // one chain of sums is accurate enough for it
  const NormJob job = shared;
  const bool is_short = job.columns <= kShortRow;
  with_activation<Rounding::fastest, Floats>(job.activation, [&](auto activate) {
    for (int64_t first = job.rows.begin, count = 0; first < job.rows.end; first += count) {
      count = is_short ? smaller(kRows, job.rows.end - first) : 1;
      const float* rows[kRows];
      for (int i = 0; i < kRows; ++i) rows[i] = i < count ? summed_row(job, first + i) : rows[0];
      RowMoments moments[kRows];
      if (is_short) {
        moments_together(rows, job.columns, moments);
      } else {
        moments[0] = moments_from(0, rows[0], job.columns);
      }
      for (int i = 0; i < count; ++i) write_normalized(job, first + i, count, rows[i], moments[i], activate);
    }
  });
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
