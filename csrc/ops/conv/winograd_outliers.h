// Winograd mixes all the inputs of a tile, so a huge or non-finite one would harm outputs whose windows do not hold it.
#pragma once

#include "ops/conv/direct.h"
#include "ops/conv/winograd_tiling.h"

namespace torch_ext {

// Marks, for each group of the patch in turn, the tiles whose input holds an outlier.
template <class T>
void mark_uneven_tiles(const Context& context, const WinogradTiling& tiling, const WinogradBlock& block,
                       const WinogradPixels<T>& patch, bool* uneven) {
  const Extents tiles = extents_of(block.box);
  const Extents& pixels = block.pixels;
  const auto tile_window = [&](int axis, int64_t outputs) {
    const int64_t cells = tiling.pieces[axis] * tiling.axes[axis].taps + tiling.axes[axis].outputs - 1;
    return Window{cells * tiling.cell[axis], outputs, tiling.shape.axes[axis].taps, tiling.cell[axis]};
  };
  const Extents& strides = patch.strides;
  Extents planes = tiles;
  planes[kDepth] += tiling.pieces[kDepth] - 1;
  const Extents plane_strides = dense_strides(planes, 1);
  const Scratch<bool> in_plane(volume(planes));
  for (int64_t channel = 0; channel < patch.channels; channel += tiling.shape.group_inputs()) {
    for_each_row(planes, [&](Extents row) {
      bool* const flags = &in_plane[offset_of(row, plane_strides)];
      const int64_t top = row[kHeight] * tiling.tile.vertical.outputs;
      row[kHeight] = top * tiling.cell[kHeight];
      context.floats<T>().find_outliers(
          {patch.data + offset_of(row, strides) + channel, strides[kHeight], strides[kWidth],
           tiling.shape.group_inputs(),
           tile_window(kHeight, smaller(tiling.tile.vertical.outputs, pixels[kHeight] - top)),
           tile_window(kWidth, tiling.tile.horizontal.outputs), pixels[kWidth], flags});
    });
    for_each_row(tiles, [&](const Extents& row) {
      const bool* flags = &in_plane[offset_of(row, plane_strides)];
      std::copy_n(flags, tiles[kWidth], uneven);
      for (int64_t z = 1; z < tiling.pieces[kDepth]; ++z) {
        for (int64_t x = 0; x < tiles[kWidth]; ++x) uneven[x] |= flags[z * plane_strides[kDepth] + x];
      }
      uneven += tiles[kWidth];
    });
  }
}

// Computes one panel of the box's spoiled tiles again, directly, so that each output sees only its own window.
template <class F>
void recompute_tiles(const Context& context, const ConvProblem<F>& problem, const WinogradTiling& tiling,
                     const WinogradBlock& block, int64_t panel, const bool* spoiled,
                     const Source<typename F::Input>& input, const typename F::Epilogue& epilogue) {
  const Box& box = block.box;
  const Extents& phase = block.phase;
  ConvProblem<F> part = problem;
  part.int16 = false;
  for (int axis = 0; axis < kAxes; ++axis) {
    Window& window = part.shape.axes[axis];
    window.output = ceil_div(window.output - phase[axis], window.dilation);
    window.padding -= phase[axis];
    window.stride *= window.dilation;
    part.output.strides[axis] *= window.dilation;
  }
  Context alone = context;
  alone.threads.count = 1;
  const Direct<F> direct(alone, part);
  const auto weights = direct.weights(true);
  const Extents extents = extents_of(box);
  for_each_row(extents, [&](Extents tile) {
    const bool* const row = spoiled + offset_of(tile, dense_strides(extents, 1));
    const bool* const end = row + extents[kWidth];
    for (const bool* first = std::find(row, end, true); first != end; first = std::find(first, end, true)) {
      tile[kWidth] = first - row;
      first = std::find(first, end, false);
      Box pixels;
      for (int axis = 0; axis < kAxes; ++axis) {
        const int64_t last = axis == kWidth ? first - row : tile[axis] + 1;
        pixels[axis] = {(box[axis].begin + tile[axis]) * tiling.axes[axis].outputs,
                        smaller((box[axis].begin + last) * tiling.axes[axis].outputs, part.shape.axes[axis].output)};
      }
      const int64_t origin =
          offset_of(phase, problem.output.strides) + offset_of(corner_of(pixels), part.output.strides);
      direct.compute(pixels, {panel, panel + 1}, weights, input, {epilogue, part.output, origin});
    }
  });
}

}  // namespace torch_ext
