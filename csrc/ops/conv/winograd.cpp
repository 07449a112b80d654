// Winograd convolution, one box of tiles at a time: transform its input, multiply at each point of the
// tile, and transform back. A dilated convolution is an undilated one on each phase of the image.
// A strided one is an unstrided one on cells of stride x stride pixels, whose channels are laid side by side.
// Along the depth of a volume, each tap is a piece of its own, so planes share their transforms.
#include "ops/conv/algorithms.h"
#include "ops/conv/direct.h"
#include "ops/conv/output_block.h"
#include "ops/conv/panel_weights.h"
#include "ops/conv/patch.h"
#include "ops/conv/plan.h"

namespace torch_ext {
namespace {

constexpr double kSmallWeightsShare = 5.0 / 8;  // of L2; larger weights stream through it for each box
constexpr int64_t kFewTiles = 24;               // in a box, whose input and sums then fit L2 beside small weights
constexpr int64_t kManyTiles = 50;              // enough multiplies for each streamed weight to hide its fetch
constexpr int64_t kPackedInputs = 16;           // channels whose filters are transformed at a time, inside L1 or L2

template <class F>
class WinogradConv final : public ConvLayer<F> {
  using Base = ConvLayer<F>;
  using Base::context_, Base::problem_, Base::shape_;
  using Input = typename Base::Input;
  using Epilogue = typename F::Epilogue;
  using Operand = typename F::Operand;
  using Weight = typename F::Weight;
  using Real = typename F::Real;

 public:
  WinogradConv(const Context& context, const ConvProblem<F>& problem, int tile)
      : Base(context, problem),
        products_(context.products<F>()),
        kernels_(products_.winograd[tile]),
        tile_(kWinogradTiles[tile]),
        axes_{WinogradAxis{1, 1}, WinogradAxis{1, 1}, tile_.vertical, tile_.horizontal},
        panels_(products_, shape_),
        cell_(extents_of(shape_.axes, &Window::stride)),
        run_length_(round_up(shape_.group_inputs() * volume(cell_), F::kUnit)) {
    for (int axis = 0; axis < kAxes; ++axis) {
      const Window& window = shape_.axes[axis];
      pieces_[axis] = ceil_div(window.taps, axes_[axis].taps * cell_[axis]);
      phases_[axis] = smaller(window.dilation, window.output);
      tiles_[axis] = ceil_div(ceil_div(window.output, window.dilation), axes_[axis].outputs);
    }
    // One spare row keeps the points of a panel out of each other's cache sets.
    point_depth_ = volume(pieces_) * run_length_ + F::kUnit;

    const int64_t depth = tile_.points() * point_depth_;
    const int64_t weight_count = checked_product(depth, panels_.padded_columns());
    const int64_t phases = volume(phases_);
    const Threads threads = context_.threads.worth(static_cast<double>(weight_count) / F::kUnit / products_.lanes *
                                                   static_cast<double>(volume(tiles_) * phases));
    const bool streamed = weight_count * static_cast<int64_t>(sizeof(Weight)) > share_of_l2(kSmallWeightsShare);
    blocks_ = Blocks(
        {.extents = tiles_,
         .size = (streamed ? kManyTiles : kFewTiles) * products_.panel_vectors * products_.lanes / panels_.widest(),
         .rows = pieces_[kHeight],
         .planes = pieces_[kDepth] > 1 ? kWinogradPlanes : 1,
         .columns = panels_.count(),
         .heavy_weights = streamed && shape_.group_outputs() > volume(tiles_)},
        phases % threads.count == 0 ? 1 : threads.count);
    this->threads = threads.count;
    this->tasks = blocks_.tasks() * phases;
    weights_.emplace(context_, problem_.filter, PackingKey{.kernel = &kernels_, .groups = shape_.groups, .cell = cell_},
                     panels_, depth, blocks_.boxes() * phases <= smaller(threads.count, kPrivatePackings), Pack{*this});
  }

 private:
  struct Pack {
    const WinogradConv& layer;
    void operator()(FilterColumns columns, Weight* to) const { layer.pack_panel(columns, to); }
  };

  // The taps of a piece that meet one pixel of each cell, of which `plain` holds `count` weights each. Null is zero.
  void list_taps(int64_t piece, int64_t pixel, const Real* plain, int64_t count, const Real** taps) const {
    const Extents filter = shape_.filter();
    plain += piece / (pieces_[kHeight] * pieces_[kWidth]) * filter[kHeight] * filter[kWidth] * count;
    for (int down = 0; down < tile_.vertical.taps; ++down) {
      for (int across = 0; across < tile_.horizontal.taps; ++across) {
        const int64_t cell_y = piece / pieces_[kWidth] % pieces_[kHeight] * tile_.vertical.taps + down;
        const int64_t cell_x = piece % pieces_[kWidth] * tile_.horizontal.taps + across;
        const int64_t y = cell_y * cell_[kHeight] + pixel / cell_[kWidth];
        const int64_t x = cell_x * cell_[kWidth] + pixel % cell_[kWidth];
        *taps++ = y < filter[kHeight] && x < filter[kWidth] ? plain + (y * filter[kWidth] + x) * count : nullptr;
      }
    }
  }

  // Writes [point][piece][unit of depth][width][kUnit].
  void pack_panel(FilterColumns columns, Weight* to) const {
    const int64_t width = columns.width;
    const Scratch<Real> plain(shape_.taps() * kPackedInputs * width);
    const Scratch<Real> transformed(F::kInteger ? tile_.points() * kPackedInputs * width : 0);
    const Scratch<const Real*> taps(int64_t{tile_.vertical.taps} * tile_.horizontal.taps);
    for (int64_t c = 0; c < shape_.group_inputs(); c += kPackedInputs) {
      const Range inputs{c, smaller(c + kPackedInputs, shape_.group_inputs())};
      const int64_t count = inputs.size() * width;
      read_filter<F>(context_, shape_, problem_.filter, columns, inputs, plain.data());
      for (int64_t part = 0; part < volume(pieces_) * volume(cell_); ++part) {
        const int64_t piece = part / volume(cell_);
        const int64_t pixel = part % volume(cell_);
        list_taps(piece, pixel, plain.data(), count, taps.data());
        Weight* first = to + (piece * run_length_ + pixel * shape_.group_inputs() + c) * width;
        if constexpr (F::kInteger) {
          // The transform halves twice, so four times the filter stays whole.
          std::for_each(plain.data(), plain.data() + shape_.taps() * count, [](float& weight) { weight *= 4; });
          kernels_.filter({taps.data(), count, transformed.data(), count});
          for (int point = 0; point < tile_.points(); ++point) {
            interleave_units<F>(&transformed[point * count], inputs.size(), width,
                                first + point * point_depth_ * width);
          }
        } else {
          kernels_.filter({taps.data(), count, first, point_depth_ * width});
        }
      }
    }
  }

  void compute(int64_t task, const Input& input, const Epilogue& epilogue) const override {
    const int64_t index = task / blocks_.tasks();
    const Extents phase{0, 0, index / phases_[kWidth], index % phases_[kWidth]};
    Box box = blocks_.box(task % blocks_.tasks());
    const Range slice = blocks_.slice(task % blocks_.tasks());
    const auto& weights = *weights_;
    // Piece p of tile t reads the transformed input of tile t + p, so the grid of those is a little larger.
    Region region;
    Extents grid{};
    Extents pixels{};
    Layout layout = problem_.output;
    int64_t first_pixel = 0;
    for (int axis = 0; axis < kAxes; ++axis) {
      const Window& window = shape_.axes[axis];
      const int64_t size = axes_[axis].outputs;
      const int64_t first = phase[axis] + box[axis].begin * size * window.dilation;
      if (first >= window.output) return;
      pixels[axis] = smaller(box[axis].size() * size, ceil_div(window.output - first, window.dilation));
      box[axis].end = box[axis].begin + ceil_div(pixels[axis], size);
      grid[axis] = box[axis].size() + pieces_[axis] - 1;
      const int64_t cells = grid[axis] * size + axes_[axis].taps - 1;
      region[axis] = {first * cell_[axis] - window.padding, cells * cell_[axis], window.dilation};
      first_pixel += first * layout.strides[axis];
      layout.strides[axis] *= window.dilation;
    }
    const Extents extents = extents_of(box);
    const int64_t tiles = volume(extents);
    const Range inputs = panels_.inputs(slice);

    // A tile's points lie together. Odd counts of cache lines keep points and tiles out of each other's cache sets.
    constexpr int64_t kLine = kCacheLine / sizeof(Operand);
    const int64_t cell_row = inputs.size() * cell_[kWidth];
    const int64_t written = (cell_[kHeight] - 1) * cell_row + round_up(cell_row + F::kUnit - 1, products_.lanes);
    const int64_t point_stride = (ceil_div(written, kLine) | 1) * kLine;
    const Extents grid_strides = dense_strides(grid, (tile_.points() | 1) * point_stride);
    const Scratch<Operand> transformed(volume(grid) * grid_strides[kWidth]);
    const int64_t first_group = panels_.group(slice.begin);
    const Scratch<bool> uneven(tiles * (panels_.group(slice.end - 1) + 1 - first_group));
    {
      const Patch<Operand> patch(context_, shape_, input, region, inputs, inputs.size());
      if constexpr (!F::kInteger) judge(patch, extents, pixels, uneven.data());
      for_each_row(grid, [&](Extents row) {
        Operand* output = &transformed[offset_of(row, grid_strides)];
        row[kHeight] *= tile_.vertical.outputs * cell_[kHeight];
        // Each row of a cell overwrites what the last vector of the one before it wrote in excess.
        for (int64_t y = 0; y < cell_[kHeight]; ++y, ++row[kHeight], output += cell_row) {
          kernels_.input({patch.data() + offset_of(row, patch.strides()), patch.strides()[kHeight] * cell_[kHeight],
                          cell_row, grid[kWidth], cell_row, output, grid_strides[kWidth], point_stride});
        }
      });
    }

    const Scratch<int64_t> offsets(tiles + volume(pieces_));
    list_offsets(extents, grid_strides, 0, offsets.data());
    list_offsets(pieces_, grid_strides, 0, &offsets[tiles]);
    const int64_t sums_stride = tiles * panels_.widest() + kCacheLine / sizeof(typename F::Sum);
    const Scratch<typename F::Sum> sums(tile_.points() * sums_stride);
    const Scratch<Weight> fresh_weights(weights.scratch_size());
    const Scratch<int64_t> output_pixels(volume(pixels));
    list_offsets(pixels, layout.strides, first_pixel, output_pixels.data());
    const Scratch<bool> spoiled(tiles);
    for (int64_t panel = slice.begin; panel < slice.end; ++panel) {
      const FilterColumns columns = panels_.columns(panel);
      const int64_t width = columns.width;
      GemmJob<F> job{.input_rows = offsets.data(),
                     .rows = tiles,
                     .runs = &offsets[tiles],
                     .run_count = volume(pieces_),
                     .run_length = run_length_,
                     .weights = weights.get(panel, fresh_weights),
                     .weight_stride = width * F::kUnit,
                     .columns = columns.channels.size(),
                     .sums_stride = width};
      const int64_t group_start = panels_.group(panel) * shape_.group_inputs() - inputs.begin;
      const OutputBlock<F> output(epilogue, layout, first_pixel, pixels, columns.channels);
      for (int point = 0; point < tile_.points(); ++point) {
        if (const Range part = even_part(volume(pixels), tile_.points(), point); !output.staged()) {
          products_.prefetch(epilogue, {&output_pixels[part.begin], part.size(), columns.channels.begin, job.columns});
        }
        const Weight* next = job.weights + point_depth_ * width;
        job.input = &transformed[point * point_stride + group_start];
        job.upcoming = point + 1 < tile_.points() ? next : weights.after(panel, slice);
        job.sums = &sums[point * sums_stride];
        multiply_in_chunks(job, products_.gemm);
        job.weights = next;
      }

      if constexpr (!F::kInteger)
        std::copy_n(&uneven[(panels_.group(panel) - first_group) * tiles], tiles, spoiled.data());
      for_each_row(extents, [&](Extents row) {
        const int64_t first_tile = offset_of(row, dense_strides(extents, 1));
        row[kHeight] *= tile_.vertical.outputs;
        kernels_.output({&sums[first_tile * width], width, sums_stride, pixels[kHeight] - row[kHeight], pixels[kWidth],
                         columns.channels.size(), output.epilogue(), output.origin() + offset_of(row, output.strides()),
                         output.strides()[kHeight], output.strides()[kWidth], columns.channels.begin,
                         &spoiled[first_tile]});
      });
      output.flush(context_);
      if constexpr (!F::kInteger) {
        if (std::count(spoiled.data(), spoiled.data() + tiles, true) > 0)
          recompute(input, epilogue, box, phase, panel, spoiled.data());
      }
    }
  }

  // Marks, for each group of the patch in turn, the tiles whose input holds an outlier.
  void judge(const Patch<Operand>& patch, const Extents& tiles, const Extents& pixels, bool* uneven) const {
    const auto tile_window = [&](int axis, int64_t outputs) {
      const int64_t cells = pieces_[axis] * axes_[axis].taps + axes_[axis].outputs - 1;
      return Window{cells * cell_[axis], outputs, shape_.axes[axis].taps, cell_[axis]};
    };
    const Extents& strides = patch.strides();
    Extents planes = tiles;
    planes[kDepth] += pieces_[kDepth] - 1;
    const Extents plane_strides = dense_strides(planes, 1);
    const Scratch<bool> in_plane(volume(planes));
    for (int64_t channel = 0; channel < strides[kWidth]; channel += shape_.group_inputs()) {
      for_each_row(planes, [&](Extents row) {
        bool* const flags = &in_plane[offset_of(row, plane_strides)];
        const int64_t top = row[kHeight] * tile_.vertical.outputs;
        row[kHeight] = top * cell_[kHeight];
        context_.template floats<Real>().find_outliers(
            {patch.data() + offset_of(row, strides) + channel, strides[kHeight], strides[kWidth], shape_.group_inputs(),
             tile_window(kHeight, smaller(tile_.vertical.outputs, pixels[kHeight] - top)),
             tile_window(kWidth, tile_.horizontal.outputs), pixels[kWidth], flags});
      });
      for_each_row(tiles, [&](const Extents& row) {
        const bool* flags = &in_plane[offset_of(row, plane_strides)];
        std::copy_n(flags, tiles[kWidth], uneven);
        for (int64_t z = 1; z < pieces_[kDepth]; ++z) {
          for (int64_t x = 0; x < tiles[kWidth]; ++x) uneven[x] |= flags[z * plane_strides[kDepth] + x];
        }
        uneven += tiles[kWidth];
      });
    }
  }

  // Computes one panel of the box's spoiled tiles again, directly, so that each output sees only its own window.
  void recompute(const Input& input, const Epilogue& epilogue, const Box& box, const Extents& phase, int64_t panel,
                 const bool* spoiled) const {
    ConvProblem<F> part = problem_;
    for (int axis = 0; axis < kAxes; ++axis) {
      Window& window = part.shape.axes[axis];
      window.output = ceil_div(window.output - phase[axis], window.dilation);
      window.padding -= phase[axis];
      window.stride *= window.dilation;
      part.output.strides[axis] *= window.dilation;
    }
    Context alone = context_;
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
          pixels[axis] = {(box[axis].begin + tile[axis]) * axes_[axis].outputs,
                          smaller((box[axis].begin + last) * axes_[axis].outputs, part.shape.axes[axis].output)};
        }
        const int64_t origin =
            offset_of(phase, problem_.output.strides) + offset_of(corner_of(pixels), part.output.strides);
        direct.compute(pixels, {panel, panel + 1}, weights, input, {epilogue, part.output, origin});
      }
    });
  }

  const ProductKernels<F>& products_;
  const WinogradKernels<F>& kernels_;
  const WinogradTile tile_;
  const std::array<WinogradAxis, kAxes> axes_;
  const FilterPanels panels_;
  const Extents cell_;
  const int64_t run_length_;
  Extents pieces_{};  // of the filter
  Extents phases_{};  // of the dilation
  Extents tiles_{};   // in one phase
  int64_t point_depth_ = 0;
  Blocks blocks_;
  std::optional<PanelWeights<Weight, Pack>> weights_;
};

}  // namespace

template <class F>
Prepared prepare_winograd(const Context& context, const ConvProblem<F>& problem, int tile) {
  return std::make_unique<WinogradConv<F>>(context, problem, tile);
}

template Prepared prepare_winograd<Float32>(const Context&, const ConvProblem<Float32>&, int);
template Prepared prepare_winograd<Float64>(const Context&, const ConvProblem<Float64>&, int);
template Prepared prepare_winograd<Pairs>(const Context&, const ConvProblem<Pairs>&, int);

}  // namespace torch_ext
