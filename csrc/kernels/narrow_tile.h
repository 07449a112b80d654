// A tile that is one vector wide loads a broadcast for each multiply, and with 16 lanes those loads bind it. This one
// broadcasts two units at once. Neighbouring lanes then sum the even and the odd units of one column, so leaving out
// zeros at either end of a run still changes no bit.
#pragma once

#include "kernels/jobs.h"
#include "kernels/tile.h"
#include "simd/shuffle.h"

namespace torch_ext::TORCH_EXT_TARGET {

template <class F, int Cols>
inline constexpr bool kBroadcastsTwoUnits = Cols == 1 && kLanesOf<Products<F>> == 16;

// Each of the Halves is half of the tile's columns.
template <int Halves, class F, int Rows>
inline void multiply_halves(Tile<Products<F>, Rows, 1>& tile, const GemmJob<F>& job,
                            const typename F::KernelInput* const (&rows)[Rows], const int64_t* runs, int64_t count,
                            const typename F::Weight*& weights) {
  using V = Products<F>;
  using Pairs = Vec<uint64_t>;
  constexpr int kWidth = kLanesOf<V>;
  Tile<V, Rows, 2> halves;
  halves.clear();
  const auto step = [&](V even, V odd, auto read_pair) {
    const V columns[2] = {shuffle<zipped<kWidth, kWidth, 1, 0>>(even, odd),
                          shuffle<zipped<kWidth, kWidth, 1, 1>>(even, odd)};
    unroll<Rows>([&](int row) {
      const V x = in_register(bits_as<V>(read_pair(rows[row])));
      unroll<Halves>([&](int half) { halves.at[row][half] = accumulate<F>(halves.at[row][half], x, columns[half]); });
    });
  };
  const int64_t stride = job.weight_stride;
  const int64_t paired_length = job.run_length & -(2 * F::kUnit);
  for (const int64_t* run = runs; run != runs + count; ++run) {
    int64_t k = *run;
    for (const int64_t end = k + paired_length; k != end; k += 2 * F::kUnit, weights += 2 * stride) {
      step(load<V>(weights), load<V>(weights + stride),
           [&](const auto* row) { return splat<Pairs>(load<uint64_t>(row + k)); });
    }
    if (paired_length == job.run_length) continue;
    step(load<V>(weights), V{}, [&](const auto* row) { return bits_as<Pairs>(broadcast_unit<F>(row + k)) >> 32; });
    weights += stride;
  }
  unroll<Rows>([&](int row) {
    const auto& [low, high] = halves.at[row];
    tile.at[row][0] = even_lanes(low, high) + odd_lanes(low, high);
  });
}

// Makes the tile the product of `count` runs. `weights` moves past them.
template <class F, int Rows>
inline void multiply_two_units(Tile<Products<F>, Rows, 1>& tile, const GemmJob<F>& job,
                               const typename F::KernelInput* const (&rows)[Rows], const int64_t* runs, int64_t count,
                               const typename F::Weight*& weights) {
  if (2 * job.columns <= kLanesOf<Products<F>>) return multiply_halves<1>(tile, job, rows, runs, count, weights);
  multiply_halves<2>(tile, job, rows, runs, count, weights);
}

}  // namespace torch_ext::TORCH_EXT_TARGET
