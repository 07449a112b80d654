#pragma once

#include "kernels/tile.h"

namespace torch_ext::TORCH_EXT_TARGET {

// Multiply-adds with no loads and no waits: the limit that the benchmarks quote shares of.
template <class T>
[[gnu::flatten]] double peak_loop(int64_t iterations) {
  using V = Vec<T>;
  constexpr int kChains = 12;
  volatile T opaque = 0.5;  // keeps the compiler from folding the loop
  const V half = splat<V>(opaque);
  Tile<V, kChains, 1> tile;
  tile.each([&](V& sum, auto, auto) { sum = splat<V>(opaque); });
  for (int64_t i = 0; i < iterations; ++i) tile.each([&](V& sum, auto, auto) { sum = fma(sum, half, half); });
  tile.each([&](V& sum, auto, auto) { unroll<kLanes<T>>([&](auto lane) { opaque = sum[lane]; }); });
  return static_cast<double>(iterations) * kChains * kLanes<T>;
}

}  // namespace torch_ext::TORCH_EXT_TARGET
