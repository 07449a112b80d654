// How Winograd's tiles cover a convolution. A dilated one is an undilated one on each phase of the image.
// A strided one is an unstrided one on cells of stride x stride pixels, whose channels are laid side by side.
// Along the depth of a volume, each tap is a piece of its own, so planes share their transforms.
#pragma once

#include <optional>

#include "ops/conv/patch.h"

namespace torch_ext {

// A box of tiles, and the panels of weights that one task takes it through.
struct WinogradBlock {
  Extents phase{};
  Box box;
  Range slice;
  Region region;
  Extents grid{};  // piece p of tile t reads the transformed input of tile t + p, so this is larger than the box
  Extents pixels{};
  Layout layout;
  int64_t first_pixel = 0;
};

// The input under a block, channels-last, in a patch or where it lies.
template <class T>
struct WinogradPixels {
  const T* data;
  Extents strides;
  int64_t channels;
};

struct WinogradTiling {
  WinogradTiling(const ConvShape& convolution, WinogradTile kind)
      : shape(convolution),
        tile(kind),
        axes{WinogradAxis{1, 1}, WinogradAxis{1, 1}, tile.vertical, tile.horizontal},
        cell(extents_of(shape.axes, &Window::stride)) {
    for (int axis = 0; axis < kAxes; ++axis) {
      const Window& window = shape.axes[axis];
      pieces[axis] = ceil_div(window.taps, axes[axis].taps * cell[axis]);
      phases[axis] = smaller(window.dilation, window.output);
      tiles[axis] = ceil_div(ceil_div(window.output, window.dilation), axes[axis].outputs);
    }
  }

  // The pixels of a cell whose weights at a point are not zero. An axis's last point is its last tap, which at a stride
  // may lie beyond the filter for some of them.
  Extents live_pixels(int point) const {
    constexpr int64_t kLeastRun = 32;  // channels that pay for a product of their own
    Extents live = cell;
    const int points = tile.horizontal.points();
    const auto shorten = [&](int axis) {
      live[axis] = bounded(shape.axes[axis].taps - (axes[axis].taps - 1) * cell[axis], 1, cell[axis]);
    };
    if (volume(pieces) > 1) return live;
    if (point / points + 1 == tile.vertical.points()) shorten(kHeight);
    if (point % points + 1 == points && shape.group_inputs() >= kLeastRun) shorten(kWidth);
    return live;
  }

  double live_share() const {
    int64_t live = 0;
    for (int point = 0; point < tile.points(); ++point) live += volume(live_pixels(point));
    return static_cast<double>(live) / static_cast<double>(tile.points() * volume(cell));
  }

  // None if the box lies beyond the outputs of its phase.
  std::optional<WinogradBlock> block(int64_t phase, const Box& box, Range slice, const Layout& output) const {
    WinogradBlock block{.phase = {0, 0, phase / phases[kWidth], phase % phases[kWidth]},
                        .box = box,
                        .slice = slice,
                        .region = {},
                        .layout = output};
    for (int axis = 0; axis < kAxes; ++axis) {
      const Window& window = shape.axes[axis];
      const int64_t size = axes[axis].outputs;
      Range& range = block.box[axis];
      const int64_t first = block.phase[axis] + range.begin * size * window.dilation;
      if (first >= window.output) return std::nullopt;
      block.pixels[axis] = smaller(range.size() * size, ceil_div(window.output - first, window.dilation));
      range.end = range.begin + ceil_div(block.pixels[axis], size);
      block.grid[axis] = range.size() + pieces[axis] - 1;
      const int64_t cells = block.grid[axis] * size + axes[axis].taps - 1;
      block.region[axis] = {first * cell[axis] - window.padding, cells * cell[axis], window.dilation};
      block.first_pixel += first * block.layout.strides[axis];
      block.layout.strides[axis] *= window.dilation;
    }
    return block;
  }

  // The tiles of a row of a block whose input holds no padding, for a filter of one piece.
  Range tiles_inside(const WinogradBlock& block, const Extents& row) const {
    const Region first = strip(block, row, 1).region;
    for (const int axis : {kDepth, kHeight}) {
      if (!is_inside(first[axis], shape.axes[axis])) return {};
    }
    const PatchAxis& across = first[kWidth];
    return indices_inside(across.origin, axes[kWidth].outputs * cell[kWidth] * across.step, block.grid[kWidth],
                          shape.axes[kWidth].input - (across.length - 1) * across.step);
  }

  // Some tiles of such a row. It describes only their input.
  WinogradBlock strip(WinogradBlock block, const Extents& first, int64_t count) const {
    block.grid = {1, 1, 1, count};
    block.box = box_of(block.grid);
    for (int axis = 0; axis < kAxes; ++axis) {
      const int64_t size = axes[axis].outputs;
      block.pixels[axis] = smaller(block.grid[axis] * size, block.pixels[axis] - first[axis] * size);
      block.region[axis].origin += first[axis] * size * cell[axis] * block.region[axis].step;
      block.region[axis].length = (block.grid[axis] * size + axes[axis].taps - 1) * cell[axis];
    }
    return block;
  }

  const ConvShape& shape;
  WinogradTile tile;
  std::array<WinogradAxis, kAxes> axes;
  Extents cell;
  Extents pieces{};  // of the filter
  Extents phases{};  // of the dilation
  Extents tiles{};   // in one phase
};

}  // namespace torch_ext
