// The register tile, and the multiply that each format feeds it with.
#pragma once

#include "kernels/formats.h"
#include "simd/math.h"

namespace torch_ext::TORCH_EXT_TARGET {

// Six rows of this many vectors leave registers for one row of weights and a broadcast.
inline constexpr int kPanelVectors = kRegisters / 8;

template <class V, int Rows, int Cols>
struct Tile {
  V at[Rows][Cols];

  // Calls visit(vector, row, column) for the whole tile.
  template <class Visit>
  void each(Visit&& visit) {
    unroll<Rows>([&](auto row) { unroll<Cols>([&](auto col) { visit(at[row][col], row, col); }); });
  }

  void clear() {
    each([](V& value, auto, auto) { value = V{}; });
  }
};

template <class F>
using Sums = Vec<typename F::Sum>;

// What the multiplies add to.
template <class F>
using Products = std::conditional_t<F::kUnit == 1, Sums<F>, Ints>;

// One unit of operands or weights, in every lane.
template <class F>
inline Products<F> broadcast_unit(const void* unit) {
  return splat<Products<F>>(load<Element<Products<F>>>(unit));
}

template <class F>
inline Products<F> accumulate(Products<F> sum, Products<F> operands, Products<F> weights) {
  if constexpr (F::kUnit == 4) {
    return dot_quads(sum, operands, weights);
  } else if constexpr (F::kUnit == 2) {
    return dot_pairs(sum, operands, weights);
  } else {
    return add_product(sum, operands, weights);
  }
}

// The same, for operands from load_unit and weights from load_for_units.
template <class F>
inline Products<F> accumulate_unit(Products<F> sum, Products<F> unit, Products<F> weights) {
  if constexpr (std::is_same_v<F, SaturatingQuads>) {
    return dot_saturating(sum, unit, weights);
  } else if constexpr (F::kUnit == 4) {
    return add_quad(sum, unit, weights);
  } else if constexpr (F::kUnit == 2) {
    return add_pair(sum, unit, weights);
  } else {
    return add_unit(sum, unit, weights);
  }
}

template <class F>
inline Products<F> load_for_units(const typename F::Weight* weights) {
  if constexpr (F::kUnit == 2) {
    return pairs_for_broadcast(load<Ints>(weights));
  } else {
    return load<Products<F>>(weights);
  }
}

// Calls run(N) with `count`, from 1 to Largest, as a compile-time constant.
template <int Largest, class Run>
inline void with_constant(int64_t count, Run&& run) {
  if constexpr (Largest > 1) {
    if (count < Largest) return with_constant<Largest - 1>(count, run);
  }
  run(std::integral_constant<int, Largest>{});
}

}  // namespace torch_ext::TORCH_EXT_TARGET
