// Makes a product of SaturatingQuads exact. Two inputs can saturate the sum of their products only if they add up to
// more than 256, which is rare after a ReLU. What the tile loses on those is put into its sums beforehand.
#pragma once

#include "kernels/access.h"
#include "kernels/jobs.h"
#include "kernels/tile.h"

namespace torch_ext::TORCH_EXT_TARGET {

// Bit i stands for unit i, of at most 64.
template <class V>
inline uint64_t large_units(const int32_t* units, int64_t count) {
  uint64_t bits = 0;
  const auto add = [&](auto access, int64_t i) { bits |= may_saturate(access.template read<V>(units + i)) << i; };
  if (count == 64) {
    unroll<64 / kLanesOf<V>>([&](int i) { add(WholeVector{}, i * kLanesOf<V>); });
  } else {
    along<int32_t>(count, add);
  }
  return bits;
}

// Returns their number. `found` needs room for every unit, and one more.
template <class F>
[[gnu::flatten]] int64_t find_large_quads(const GemmJob<F>& shared, LargeQuad* found) {
  const GemmJob<F> job = shared;
  const int64_t run_units = job.run_length / F::kUnit;
  int64_t count = 0;
  for (int64_t row = 0; row < job.rows; ++row) {
    for (int64_t run = 0; run < job.run_count; ++run) {
      for (int64_t first = 0; first < run_units; first += 64) {
        const auto* const units = bits_as<const int32_t*>(job.input + job.input_rows[row] + job.runs[run]) + first;
        uint64_t bits = large_units<Sums<F>>(units, smaller(64, run_units - first));
        // The first two are taken without a branch, since nothing predicts how many there are.
        const auto take = [&] {
          const int64_t unit = bits != 0 ? __builtin_ctzll(bits) : 0;
          found[count] = {static_cast<int32_t>(row), static_cast<int32_t>(run * run_units + first + unit),
                          load<int32_t>(units + unit)};
          count += bits != 0 ? 1 : 0;
          return bits & (bits - 1);
        };
        bits = take();
        do bits = take();
        while (bits != 0);
      }
    }
  }
  return count;
}

// Makes the job's sums what saturation will take from them.
template <class F>
[[gnu::flatten]] void start_with_losses(const GemmJob<F>& shared, const LargeQuad* quads, int64_t count) {
  using V = Sums<F>;
  constexpr int kWidth = kLanesOf<V>;
  const GemmJob<F> job = shared;
  with_constant<kPanelVectors>(ceil_div(job.columns, kWidth), [&](auto vectors) {
    constexpr int kCols = decltype(vectors)::value;
    for (int64_t row = 0; row < job.rows; ++row)
      unroll<kCols>([&](int col) { store(job.sums + row * job.sums_stride + col * kWidth, in_register(V{})); });
    for (const LargeQuad* quad = quads; quad != quads + count; ++quad) {
      int32_t* const sums = job.sums + quad->row * job.sums_stride;
      const int8_t* const weights = job.weights + quad->unit * job.weight_stride;
      const V x = load_unit<V>(&quad->bytes);
      unroll<kCols>([&](int col) {
        store(sums + col * kWidth,
              load<V>(sums + col * kWidth) + saturation_loss(x, load<V>(weights + col * kVectorBytes)));
      });
    }
  });
}

}  // namespace torch_ext::TORCH_EXT_TARGET
