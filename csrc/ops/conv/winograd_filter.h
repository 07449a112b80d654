#pragma once

#include "ops/conv/packing.h"
#include "ops/conv/winograd_tiling.h"

namespace torch_ext {

// Transforms a filter for Winograd's products, a panel at a time.
template <class F>
struct WinogradFilter {
  using Weight = typename F::Weight;
  using Real = typename F::Real;
  static constexpr int64_t kPackedInputs = 16;  // channels whose filters are transformed at a time, inside L1 or L2

  // Writes [point][piece][unit of depth][width][kUnit].
  void operator()(FilterColumns columns, Weight* to) const {
    const int64_t width = columns.width;
    const Scratch<Real> plain(problem.shape.taps() * kPackedInputs * width);
    const Scratch<Real> transformed(F::kInteger ? tiling.tile.points() * kPackedInputs * width : 0);
    const Scratch<const Real*> taps(int64_t{tiling.tile.vertical.taps} * tiling.tile.horizontal.taps);
    for (int64_t c = 0; c < problem.shape.group_inputs(); c += kPackedInputs) {
      const Range inputs{c, smaller(c + kPackedInputs, problem.shape.group_inputs())};
      const int64_t count = inputs.size() * width;
      read_filter<F>(context, problem.shape, problem.filter, columns, inputs, plain.data());
      for (int64_t part = 0; part < volume(tiling.pieces) * volume(tiling.cell); ++part) {
        const int64_t piece = part / volume(tiling.cell);
        const int64_t pixel = part % volume(tiling.cell);
        list_taps(piece, pixel, plain.data(), count, taps.data());
        Weight* first = to + (piece * run_length + pixel * problem.shape.group_inputs() + c) * width;
        if constexpr (F::kInteger) {
          kernels.filter({taps.data(), count, transformed.data(), count});
          for (int point = 0; point < tiling.tile.points(); ++point) {
            interleave_units<F>(&transformed[point * count], inputs.size(), width, first + point * point_depth * width);
          }
        } else {
          kernels.filter({taps.data(), count, first, point_depth * width});
        }
      }
    }
    if constexpr (F::kInteger) {
      for (int point = 0; paired && point < tiling.tile.points(); ++point)
        add_terms(to + point * point_depth * width, width);
    }
  }

  // Each column's term in paired products goes into the spare row behind a point's weights.
  void add_terms(Weight* weights, int64_t width) const {
    const int64_t row = width * F::kUnit;
    const Scratch<uint32_t> terms(width);
    std::fill_n(terms.data(), width, 0);
    for (int64_t unit = 0; unit + kPairPeriod <= run_length / F::kUnit; unit += kPairPeriod) {
      for (int64_t i = 0; i < row; ++i) terms[i / F::kUnit] += weights[unit * row + i] * weights[(unit + 1) * row + i];
    }
    std::memcpy(weights + run_length * width, terms.data(), width * sizeof(uint32_t));
  }

  // The taps of a piece that meet one pixel of each cell, of which `plain` holds `count` weights each. Null is zero.
  void list_taps(int64_t piece, int64_t pixel, const Real* plain, int64_t count, const Real** taps) const {
    const Extents filter = problem.shape.filter();
    plain += piece / (tiling.pieces[kHeight] * tiling.pieces[kWidth]) * filter[kHeight] * filter[kWidth] * count;
    for (int down = 0; down < tiling.tile.vertical.taps; ++down) {
      for (int across = 0; across < tiling.tile.horizontal.taps; ++across) {
        const int64_t cell_y =
            piece / tiling.pieces[kWidth] % tiling.pieces[kHeight] * tiling.tile.vertical.taps + down;
        const int64_t cell_x = piece % tiling.pieces[kWidth] * tiling.tile.horizontal.taps + across;
        const int64_t y = cell_y * tiling.cell[kHeight] + pixel / tiling.cell[kWidth];
        const int64_t x = cell_x * tiling.cell[kWidth] + pixel % tiling.cell[kWidth];
        *taps++ = y < filter[kHeight] && x < filter[kWidth] ? plain + (y * filter[kWidth] + x) * count : nullptr;
      }
    }
  }

  const Context& context;
  const ConvProblem<F>& problem;
  const WinogradTiling& tiling;
  const WinogradKernels<F>& kernels;
  int64_t run_length;   // of one piece
  int64_t point_depth;  // of all pieces
  bool paired;
};

}  // namespace torch_ext
