// Transforms the input under a block of Winograd's tiles. Tiles that meet no padding are read where they lie, and the
// others from a patch.
#pragma once

#include "ops/conv/winograd_outliers.h"
#include "ops/rounding/rounding.h"

namespace torch_ext {

template <class F>
class WinogradInput {
  using KernelInput = typename F::KernelInput;
  using Pixels = WinogradPixels<typename F::Input>;

 public:
  // `uneven` gets a flag for each group of `channels` and each tile.
  WinogradInput(const Context& context, const WinogradTiling& tiling, const WinogradKernels<F>& kernels,
                const Source<typename F::Input>& source, const WinogradBlock& block, Range channels, bool* uneven)
      : context_(context),
        tiling_(tiling),
        kernels_(kernels),
        source_(source),
        block_(block),
        channels_(channels),
        uneven_(uneven) {}

  // An odd count of cache lines keeps points out of each other's cache sets.
  int64_t point_stride() const {
    constexpr int64_t kLine = kCacheLine / sizeof(KernelInput);
    const int64_t cell_row = channels_.size() * tiling_.cell[kWidth];
    const int64_t written = (tiling_.cell[kHeight] - 1) * cell_row + round_up(cell_row + F::kUnit - 1, lanes());
    return (ceil_div(written, kLine) | 1) * kLine;
  }

  // A tile's points lie together, and an odd count of them does the same for tiles.
  int64_t tile_stride() const { return (tiling_.tile.points() | 1) * point_stride(); }

  void transform_into(KernelInput* output) const {
    WinogradInputJob<F> job{.output = output, .tile_stride = tile_stride(), .point_stride = point_stride()};
    each_strip([&](const Pixels& pixels, const Extents& first, int64_t tiles) {
      job.tiles = tiles;
      transform(pixels, first, job);
      job.output += tiles * job.tile_stride;
    });
  }

  // Each point of each tile is rounded on its own, while it is still in L1. One that cannot be spoils its tiles.
  void round_into(const RoundedRows& rows, const float* balance) const {
    constexpr int64_t kFloats = 4096;  // transformed at a time
    const int64_t points = tiling_.tile.points();
    const int64_t stride = point_stride();
    const int64_t together = bounded(kFloats / (points * stride), 1, block_.grid[kWidth]);
    const Scratch<float> floats(together * points * stride);
    const Scratch<int64_t> offsets(together * points);
    list_offsets({1, 1, 1, together * points}, {0, 0, 0, stride}, 0, offsets.data());
    int64_t done = 0;
    each_strip([&](const Pixels& pixels, Extents at, int64_t count) {
      for (; at[kWidth] < count; at[kWidth] += together) {
        const int64_t tiles = smaller(together, count - at[kWidth]);
        transform(pixels, at,
                  {.tiles = tiles, .output = floats.data(), .tile_stride = points * stride, .point_stride = stride});
        rows.fill({done, done + tiles * points}, 0, floats.data(), offsets.data(), balance);
        done += tiles * points;
      }
    });
  }

 private:
  int64_t lanes() const { return context_.products<F>().lanes; }

  // The transform reads whole vectors of channels, and the tiles of a filter in pieces share their input.
  bool may_read_in_place() const {
    const ConvShape& shape = tiling_.shape;
    return source_.layout.channel_stride == 1 && !source_.is_signed && shape.groups == 1 &&
           shape.in_channels % (lanes() * F::kUnit) == 0 && volume(tiling_.cell) == 1 && volume(tiling_.pieces) == 1;
  }

  // Calls use(pixels, first tile in them, count) for the tiles of the grid, in order, and marks the uneven ones.
  void each_strip(auto use) const {
    bool* uneven = uneven_;
    const auto take = [&](const WinogradBlock& part, const Pixels& pixels) {
      if constexpr (!F::kInteger) mark_uneven_tiles(context_, tiling_, part, pixels, uneven);
      uneven += volume(extents_of(part.box));
      for_each_row(part.grid, [&](const Extents& row) { use(pixels, row, part.grid[kWidth]); });
    };
    const auto take_copied = [&](const WinogradBlock& part) {
      const Patch<typename F::Input> patch(context_, tiling_.shape, source_, part.region, channels_, channels_.size());
      take(part, {patch.data(), patch.strides(), channels_.size()});
    };
    if (!may_read_in_place()) return take_copied(block_);
    for_each_row(block_.grid, [&](const Extents& row) {
      const auto strip = [&](Range tiles) {
        return tiling_.strip(block_, {row[kBatch], row[kDepth], row[kHeight], tiles.begin}, tiles.size());
      };
      const Range inside = tiling_.tiles_inside(block_, row);
      if (inside.begin > 0) take_copied(strip({0, inside.begin}));
      if (inside.size() > 0) {
        const WinogradBlock part = strip(inside);
        const Extents& strides = source_.layout.strides;
        take(part, {source_.data + offset_of(corner_of(part.region), strides),
                    stepped(strides, part.region, &PatchAxis::step), channels_.size()});
      }
      if (inside.end < block_.grid[kWidth]) take_copied(strip({inside.end, block_.grid[kWidth]}));
    });
  }

  // Transforms tiles along a row of the grid, from `first` on. The job says how many, and where to.
  void transform(const Pixels& pixels, Extents first, WinogradInputJob<F> job) const {
    for (const int axis : {kHeight, kWidth}) first[axis] *= tiling_.axes[axis].outputs * tiling_.cell[axis];
    job.row_stride = pixels.strides[kHeight] * tiling_.cell[kHeight];
    job.pixel_stride = pixels.strides[kWidth] * tiling_.cell[kWidth];
    job.channels = pixels.channels * tiling_.cell[kWidth];
    // Each row of a cell overwrites what the last vector of the one before it wrote in excess.
    for (int64_t y = 0; y < tiling_.cell[kHeight]; ++y, ++first[kHeight], job.output += job.channels) {
      job.input = pixels.data + offset_of(first, pixels.strides);
      kernels_.input(job);
    }
  }

  const Context& context_;
  const WinogradTiling& tiling_;
  const WinogradKernels<F>& kernels_;
  const Source<typename F::Input>& source_;
  const WinogradBlock& block_;
  const Range channels_;
  bool* const uneven_;
};

}  // namespace torch_ext
