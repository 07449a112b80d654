// Convolution with few output channels: each lane is a pixel, and weights are broadcast.
#pragma once

#include "kernels/jobs.h"
#include "kernels/tile.h"

namespace torch_ext::TORCH_EXT_TARGET {

inline constexpr int kPlanarPlanes = 4;                // per tile; each load of input serves them all
inline constexpr int kPlanarVectors = kRegisters / 8;  // per plane; leaves half the registers for operands

template <class F, int Planes, int Cols>
[[gnu::flatten, gnu::noinline]] void planar_tile(const PlanarJob<F>& job, int64_t plane, int64_t x) {
  using V = Sums<F>;
  Tile<V, Planes, Cols> tile;
  tile.clear();
  const typename F::Weight* weights = job.weights + plane * F::kUnit;
  for (int64_t step = 0; step < job.step_count; ++step, weights += job.planes * F::kUnit) {
    V pixels[Cols];
    unroll<Cols>([&](auto col) { pixels[col] = load<V>(job.input + x + job.steps[step] + col * kLanesOf<V>); });
    unroll<Planes>([&](auto row) {
      const V weight = broadcast_unit<F>(weights + row * F::kUnit);
      unroll<Cols>([&](auto col) { tile.at[row][col] = accumulate<F>(tile.at[row][col], pixels[col], weight); });
    });
  }
  tile.each([sums = job.sums + x, stride = job.sums_stride, plane](V& sum, auto row, auto col) {
    store(sums + (plane + row) * stride + col * kLanesOf<V>, sum);
  });
}

template <class F>
void planar(const PlanarJob<F>& job) {
  constexpr int kWidth = kLanes<typename F::Sum>;
  for (int64_t x = 0; x < job.width; x += kPlanarVectors * kWidth) {
    for (int64_t plane = 0; plane < job.planes; plane += kPlanarPlanes) {
      with_constant<kPlanarPlanes>(job.planes - plane, [&](auto planes) {
        with_constant<kPlanarVectors>(ceil_div(job.width - x, kWidth), [&](auto vectors) {
          planar_tile<F, decltype(planes)::value, decltype(vectors)::value>(job, plane, x);
        });
      });
    }
  }
}

}  // namespace torch_ext::TORCH_EXT_TARGET
