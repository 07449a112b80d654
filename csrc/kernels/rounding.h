// Rounds floats to 16 bits for one product. Each side is scaled by its 2-norm, so that by Cauchy and Schwarz no partial
// sum of the product can leave int32.
#pragma once

#include "kernels/access.h"
#include "kernels/row_jobs.h"
#include "kernels/tile.h"
#include "simd/shuffle.h"

namespace torch_ext::TORCH_EXT_TARGET {

// Rounding n values adds at most sqrt(n) / 2 to a norm: under 12 for a section. And 32712 * 65412 < 2^31. The split is
// uneven so that a row's norm bounds its elements too, and nobody need look for the largest.
inline constexpr float kRowNorm = 32'700;
inline constexpr float kColumnNorm = 65'400;

// Between these, a sum of squares has neither overflowed nor lost anything that counts.
inline constexpr float kLeastSquares = 1e-30F;
inline constexpr float kMostSquares = 1e37F;

// At most 0.1% above the square root: one step of Heron's method, from a guess that halves the exponent.
inline Floats root_from_above(Floats x) {
  const Floats guess = bits_as<Floats>((bits_as<Ints>(x) >> 1) + 0x1fbd1df5);
  return (x / guess + guess) * 0.5F;
}

inline Floats magnitude(Floats x) { return bits_as<Floats>(bits_as<Ints>(x) & INT32_MAX); }

// Its low 16 bits are the nearest integer.
inline Ints scaled(Floats x, Floats scale) {
  return bits_as<Ints>(fma(x, scale, splat<Floats>(FloatBits<float>::kRounder)));
}

inline bool is_zero(const float* values, int64_t count) {
  Ints bits{};
  along(count, [&](auto access, int64_t i) { bits |= bits_as<Ints>(magnitude(read(access, values + i))); });
  return !any(bits);
}

inline bool are_finite(const float* values, int64_t rows, int64_t columns, int64_t stride) {
  if (stride == columns) {
    columns *= rows;
    rows = 1;
  }
  Ints bits{};  // of each value times zero
  for (int64_t row = 0; row < rows; ++row)
    along(columns, [&](auto access, int64_t i) { bits |= bits_as<Ints>(read(access, values + row * stride + i) * 0); });
  return !any(bits & INT32_MAX);
}

// True if the values lie so close to their mean that rounding would spend its bits on that. A later norm, or weights
// that sum to zero, would leave little but the error.
[[gnu::noinline]] inline bool has_offset(const float* values, int64_t count) {
  constexpr float kLargestShare = 0.9F;  // of the mean square; the mean is then three standard deviations
  Floats sums{};
  Floats squares{};
  along(count, [&](auto access, int64_t i) {
    const Floats x = read(access, values + i);
    sums += x;
    squares = fma(x, x, squares);
  });
  const float sum = lane_sum(sums)[0];
  return sum * sum > kLargestShare * static_cast<float>(count) * lane_sum(squares)[0];
}

constexpr int next_in_block(int lane) { return lane / 4 * 4 + (lane + 1) % 4; }

// Its sum is positive if a row's first values are close to their neighbours, which makes it worth asking has_offset.
inline Floats likeness(const float* values, int64_t count) {
  constexpr int kSample = 16;
  constexpr float kShare = 0.75F;  // of the mean square; below what has_offset asks, and above what a ReLU leaves
  Floats sum{};
  unroll<kSample / kLanes<float>>([&](int i) {
    if (i > 0 && (i + 1) * kLanes<float> > count) return;
    const Floats x = load<Floats>(values + i * kLanes<float>);
    sum = fma(x, fma(x, splat<Floats>(-kShare), shuffle<next_in_block>(x, x)), sum);
  });
  return sum;
}

// What paired products need to know of a row, from its vectors of int16.
struct PairedRow {
  Ints terms{}, raised{};

  void add(Vec<int16_t> values) {
    const auto units = bits_as<Ints>(values);
    const auto partners = bits_as<Ints>(bits_as<Vec<uint64_t>>(values) >> 32);
    terms = dot_pairs(terms, units, partners);
    raised |= bits_as<Ints>(values + int16_t{Rounded::kLargestPaired});
  }
  int32_t fits() const { return any(raised & static_cast<int32_t>(0x8000'8000)) ? 0 : -1; }
};

template <int Rows, bool Paired>
inline bool round_some_rows(const RoundRowsJob& job, int64_t first) {
  constexpr int64_t kWidth = kLanes<float>;
  const float* rows[Rows];
  unroll<Rows>([&](int row) { rows[row] = job.input + job.input_rows[first + row]; });
  Floats squares[Rows] = {};
  along(job.length, [&](auto access, int64_t k) {
    const Floats balance = read(access, job.balance + k);
    unroll<Rows>([&](int row) {
      const Floats x = read(access, rows[row] + k) * balance;
      squares[row] = fma(x, x, squares[row]);
    });
  });
  const Floats totals = lane_sums(squares);
  Ints suspects{};
  if (!job.are_probabilities && job.length >= kWidth) {
    unroll<Rows>([&](int row) { squares[row] = likeness(rows[row], job.length); });
    suspects = lane_sums(squares) > 0.0F;
  }
  Floats steps = root_from_above(max(totals, splat<Floats>(kLeastSquares))) * (1 / kRowNorm);
  const Floats scales = 1.0F / steps;

  int16_t* const output = job.output + first * job.output_stride;
  const int64_t ahead = job.input_rows[smaller(first + Rows, job.rows - 1)] - job.input_rows[first];
  PairedRow paired[Rows];
  const auto write = [&](int64_t k, auto low, auto high) {
    const Floats balance[2] = {read(low, job.balance + k), read(high, job.balance + k + kWidth)};
    unroll<Rows>([&](int row) {
      const float* from = rows[row] + k;
      unroll<kVectorBytes / 32>([&](int line) { prefetch(from, ahead * int64_t{sizeof(float)} + line * 64); });
      const Floats scale = splat<Floats>(scales[row]);
      const Vec<int16_t> values = low_halves(scaled(read(low, from) * balance[0], scale),
                                             scaled(read(high, from + kWidth) * balance[1], scale));
      store(output + row * job.output_stride + k, values);
      if constexpr (Paired) paired[row].add(values);
    });
  };
  int64_t k = 0;
  for (; k + 2 * kWidth <= job.length; k += 2 * kWidth) write(k, WholeVector{}, WholeVector{});
  for (; k < job.padded; k += 2 * kWidth) {
    write(k, PartialVector{bounded(job.length - k, 0, kWidth)},
          PartialVector{bounded(job.length - k - kWidth, 0, kWidth)});
  }

  if constexpr (Paired) {
    Ints terms[Rows];
    unroll<Rows>([&](int row) { terms[row] = paired[row].terms & (lane_indices<Ints>() % kPairPeriod == 0); });
    const Ints negated = -lane_sums(terms);
    unroll<Rows>([&](int row) {
      store<int32_t>(output + row * job.output_stride + Rounded::kTerm, negated[row]);
      store<int32_t>(output + row * job.output_stride + Rounded::kFits, paired[row].fits());
    });
  }

  bool ordinary = true;
  if (any(~((totals >= kLeastSquares) & (totals <= kMostSquares)) | suspects)) [[unlikely]] {
    for (int row = 0; row < Rows; ++row) {
      const float* values = job.input + job.input_rows[first + row];
      if (totals[row] < kLeastSquares
              ? job.are_probabilities || is_zero(values, job.length)
              : totals[row] <= kMostSquares && !(suspects[row] && has_offset(values, job.length)))
        continue;
      steps[row] = __builtin_nanf("");
      ordinary = false;
    }
  }
  unroll<Rows>([&](int row) { store<float>(output + row * job.output_stride + Rounded::kStep, steps[row]); });
  return ordinary;
}

template <bool Paired>
[[gnu::flatten, gnu::noinline]] bool round_all_rows(const RoundRowsJob& shared) {
  constexpr int kRows = smaller(8, kLanes<float>);  // share the sums across lanes, the root and the division
  const RoundRowsJob job = shared;
  bool ordinary = true;
  int64_t first = 0;
  for (; first + kRows <= job.rows; first += kRows) ordinary &= round_some_rows<kRows, Paired>(job, first);
  for (; first + 2 <= job.rows; first += 2) ordinary &= round_some_rows<2, Paired>(job, first);
  return (first == job.rows || round_some_rows<1, Paired>(job, first)) && ordinary;
}

// False if any row's step is NaN.
inline bool round_rows(const RoundRowsJob& job) {
  if constexpr (kLanes<float> == 16) {
    if (job.paired) return round_all_rows<true>(job);
  }
  return round_all_rows<false>(job);
}

[[gnu::flatten]] inline void round_columns(const RoundColumnsJob& shared) {
  const RoundColumnsJob job = shared;
  const auto [weights, depth, width] = job.panel;
  const float largest = job.paired ? Rounded::kLargestPaired - 1 : kRowNorm;
  for (int64_t c = 0; c < width; c += kLanes<float>) {
    const auto weight = [&](int64_t k) {
      return k < job.panel.depth ? load<Floats>(job.panel.weights + k * job.panel.width + c) * job.balance[k]
                                 : Floats{};
    };
    Floats squares[2] = {};
    Floats peak{};
    for (int64_t k = 0; k < depth; k += 2) {
      const Floats pair[2] = {weight(k), weight(k + 1)};
      unroll<2>([&](int i) { squares[i] = fma(pair[i], pair[i], squares[i]); });
      peak = max(peak, max(magnitude(pair[0]), magnitude(pair[1])));
    }
    const Floats total = squares[0] + squares[1];
    const Floats norm = ((total >= kLeastSquares) & (total <= kMostSquares))
                            ? root_from_above(total)
                            : peak * root_from_above(splat<Floats>(static_cast<float>(depth)));
    const Floats step = max(max(norm * (1 / kColumnNorm), peak * (1 / largest)), splat<Floats>(__FLT_MIN__));
    const Floats scale = 1.0F / step;
    int16_t* output = job.output + c * Rounded::kUnit;
    store(output, step);
    Ints term{}, before{};
    for (int64_t k = 0; k < job.padded; k += 2) {
      const Ints unit = (scaled(weight(k), scale) & 0xffff) | (scaled(weight(k + 1), scale) << 16);
      store(output + (k + Rounded::kLeadingUnits * Rounded::kUnit) * width, unit);
      if (job.paired && k / 2 % kPairPeriod == 1) term = dot_pairs(term, before, unit);
      before = unit;
    }
    store(output + Rounded::kUnit * width, -term);
  }
}

// Adds to shares[k] what row k holds of each column's sum of magnitudes. It is NaN if a weight is huge or not finite.
[[gnu::flatten]] inline void weigh_rows(const FloatPanel& shared, float* shares) {
  constexpr float kLargestSum = 1e20F;  // so that a column's step, times any int32, stays finite
  const FloatPanel panel = shared;
  with_constant<kPanelVectors>(panel.width / kLanes<float>, [&](auto vectors) {
    constexpr int kCols = decltype(vectors)::value;
    const auto at = [&](int64_t k, int col) {
      return magnitude(load<Floats>(panel.weights + k * panel.width + col * kLanes<float>));
    };
    Floats inverses[kCols] = {};
    for (int64_t k = 0; k < panel.depth; ++k) unroll<kCols>([&](int col) { inverses[col] += at(k, col); });
    for (Floats& sum : inverses)
      sum = sum <= kLargestSum ? 1.0F / max(sum, splat<Floats>(__FLT_MIN__)) : splat<Floats>(__builtin_nanf(""));
    for (int64_t k = 0; k < panel.depth; ++k) {
      Floats sum{};
      unroll<kCols>([&](int col) { sum = fma(at(k, col), inverses[col], sum); });
      shares[k] += lane_sum(sum)[0];
    }
  });
}

}  // namespace torch_ext::TORCH_EXT_TARGET
