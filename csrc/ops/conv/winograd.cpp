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
constexpr int64_t kRoundedFloats = 4096;        // transformed before they are rounded, inside L1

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
    point_depth_ = volume(pieces_) * run_length_ + (problem.int16 ? 0 : F::kUnit);

    const int64_t depth = tile_.points() * point_depth_;
    const int64_t weight_count = checked_product(depth, panels_.padded_columns());
    const int64_t phases = volume(phases_);
    const Threads threads = context_.threads.worth(static_cast<double>(weight_count) / F::kUnit / products_.lanes *
                                                   static_cast<double>(volume(tiles_) * phases));
    const int64_t weight_bytes = problem.int16 ? sizeof(int16_t) : sizeof(Weight);
    const bool streamed = weight_count * weight_bytes > share_of_l2(kSmallWeightsShare);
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
    const PackingKey key{.kernel = &kernels_, .groups = shape_.groups, .cell = cell_};
    if (!problem.int16) {
      const bool used_once = blocks_.boxes() * phases <= smaller(threads.count, kPrivatePackings);
      weights_.emplace(context_, problem_.filter, key, panels_, depth, used_once, Pack{*this});
    } else if constexpr (std::is_same_v<F, Float32>) {
      rounded_.emplace(context_, problem_, key, panels_, tile_.points() * volume(pieces_), run_length_, Pack{*this});
    }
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

  // One task's tiles.
  struct Block {
    Extents phase{};
    Box box;
    Range slice;
    Region region;
    Extents grid{};  // piece p of tile t reads the transformed input of tile t + p, so this is larger than the box
    Extents pixels{};
    Layout layout;
    int64_t first_pixel = 0;
  };

  // None if the box lies beyond the outputs of its phase.
  std::optional<Block> block_of(int64_t task) const {
    const int64_t index = task / blocks_.tasks();
    Block block{.phase = {0, 0, index / phases_[kWidth], index % phases_[kWidth]},
                .box = blocks_.box(task % blocks_.tasks()),
                .slice = blocks_.slice(task % blocks_.tasks()),
                .region = {},
                .layout = problem_.output};
    for (int axis = 0; axis < kAxes; ++axis) {
      const Window& window = shape_.axes[axis];
      const int64_t size = axes_[axis].outputs;
      Range& tiles = block.box[axis];
      const int64_t first = block.phase[axis] + tiles.begin * size * window.dilation;
      if (first >= window.output) return std::nullopt;
      block.pixels[axis] = smaller(tiles.size() * size, ceil_div(window.output - first, window.dilation));
      tiles.end = tiles.begin + ceil_div(block.pixels[axis], size);
      block.grid[axis] = tiles.size() + pieces_[axis] - 1;
      const int64_t cells = block.grid[axis] * size + axes_[axis].taps - 1;
      block.region[axis] = {first * cell_[axis] - window.padding, cells * cell_[axis], window.dilation};
      block.first_pixel += first * block.layout.strides[axis];
      block.layout.strides[axis] *= window.dilation;
    }
    return block;
  }

  void compute(int64_t task, const Input& input, const Epilogue& epilogue) const override {
    const std::optional<Block> block = block_of(task);
    if (!block) return;
    const int64_t groups = panels_.group(block->slice.end - 1) + 1 - panels_.group(block->slice.begin);
    const Scratch<bool> uneven(volume(extents_of(block->box)) * groups);
    if constexpr (std::is_same_v<F, Float32>) {
      if (rounded_) return compute_rounded(*block, input, epilogue, uneven.data());
    }
    compute_plain(*block, input, epilogue, uneven.data());
  }

  // A tile's points lie together. Odd counts of cache lines keep points and tiles out of each other's cache sets.
  int64_t point_stride(const Block& block) const {
    constexpr int64_t kLine = kCacheLine / sizeof(Operand);
    const int64_t cell_row = panels_.inputs(block.slice).size() * cell_[kWidth];
    const int64_t written = (cell_[kHeight] - 1) * cell_row + round_up(cell_row + F::kUnit - 1, products_.lanes);
    return (ceil_div(written, kLine) | 1) * kLine;
  }

  void compute_plain(const Block& block, const Input& input, const Epilogue& epilogue, bool* uneven) const {
    const int64_t stride = point_stride(block);
    const Extents grid_strides = dense_strides(block.grid, (tile_.points() | 1) * stride);
    const Scratch<Operand> transformed(volume(block.grid) * grid_strides[kWidth]);
    with_patch(block, input, uneven, [&](const Patch<Operand>& patch) {
      for_each_row(block.grid, [&](const Extents& row) {
        transform(patch, row,
                  {.tiles = block.grid[kWidth],
                   .output = &transformed[offset_of(row, grid_strides)],
                   .tile_stride = grid_strides[kWidth],
                   .point_stride = stride});
      });
    });
    const int64_t tiles = volume(extents_of(block.box));
    const Scratch<int64_t> offsets(tiles + volume(pieces_));
    list_offsets(extents_of(block.box), grid_strides, 0, offsets.data());
    list_offsets(pieces_, grid_strides, 0, &offsets[tiles]);
    const Scratch<Weight> fresh_weights(weights_->scratch_size());
    GemmJob<F> job{.input_rows = offsets.data(),
                   .rows = tiles,
                   .runs = &offsets[tiles],
                   .run_count = volume(pieces_),
                   .run_length = run_length_};
    each_panel(block, input, epilogue, uneven, [&](int64_t panel, int point, typename F::Sum* sums) {
      const int64_t group = panels_.group(panel) - panels_.group(block.slice.begin);
      if (point == 0) aim(job, panel, weights_->get(panel, fresh_weights));
      job.input = &transformed[point * stride + group * shape_.group_inputs()];
      multiply(job, point, sums, point_depth_, weights_->after(panel, block.slice), products_.gemm);
    });
  }

  // Each point of each tile is rounded on its own, while it is still in L1. One that cannot be spoils its tiles.
  void compute_rounded(const Block& block, const Input& input, const Epilogue& epilogue, bool* uneven) const {
    const Sections& sections = rounded_->sections();
    const int64_t points = tile_.points();
    const RoundedRows rows(context_, sections, volume(block.grid) * points);
    with_patch(block, input, uneven, [&](const Patch<Operand>& patch) {
      const int64_t stride = point_stride(block);
      const int64_t together = bounded(kRoundedFloats / (points * stride), 1, block.grid[kWidth]);
      const Scratch<float> floats(together * points * stride);
      const Scratch<int64_t> offsets(together * points);
      list_offsets({1, 1, 1, together * points}, {0, 0, 0, stride}, 0, offsets.data());
      int64_t done = 0;
      for_each_row(block.grid, [&](Extents at) {
        for (; at[kWidth] < block.grid[kWidth]; at[kWidth] += together) {
          const int64_t tiles = smaller(together, block.grid[kWidth] - at[kWidth]);
          transform(patch, at,
                    {.tiles = tiles, .output = floats.data(), .tile_stride = points * stride, .point_stride = stride});
          rows.fill({done, done + tiles * points}, 0, floats.data(), offsets.data(), rounded_->balance());
          done += tiles * points;
        }
      });
    });
    const Extents grid_strides = dense_strides(block.grid, points * rows.row_stride());
    GemmJob<Rounded> job = rows.job({}, nullptr);
    job.rows = volume(extents_of(block.box));
    job.run_count *= volume(pieces_);
    const Scratch<int64_t> offsets(job.rows + job.run_count);
    job.input_rows = offsets.data();
    job.runs = &offsets[job.rows];
    list_offsets(extents_of(block.box), grid_strides, 0, offsets.data());
    list_offsets({pieces_[kDepth], pieces_[kHeight], pieces_[kWidth], sections.count()},
                 {grid_strides[kDepth], grid_strides[kHeight], grid_strides[kWidth], rows.section_stride()}, 0,
                 &offsets[job.rows]);
    const int16_t* const first_point = job.input;
    each_panel(block, input, epilogue, uneven, [&](int64_t panel, int point, float* sums) {
      if (point == 0) aim(job, panel, rounded_->panel(panel));
      job.input = first_point + point * rows.row_stride();
      multiply(job, point, sums, volume(pieces_) * sections.packed_depth(),
               rounded_->panel(panel + 1 < block.slice.end ? panel + 1 : block.slice.begin),
               context_.target->integer->rounded_gemm);
    });
  }

  void with_patch(const Block& block, const Input& input, bool* uneven, auto use) const {
    const Range inputs = panels_.inputs(block.slice);
    const Patch<Operand> patch(context_, shape_, input, block.region, inputs, inputs.size());
    if constexpr (!F::kInteger) judge(patch, extents_of(block.box), block.pixels, uneven);
    use(patch);
  }

  // Transforms tiles along a row of the grid, from `first` on. The job says how many, and where to.
  void transform(const Patch<Operand>& patch, Extents first, WinogradInputJob<Operand> job) const {
    for (const int axis : {kHeight, kWidth}) first[axis] *= axes_[axis].outputs * cell_[axis];
    job.row_stride = patch.strides()[kHeight] * cell_[kHeight];
    job.channels = job.pixel_stride = patch.strides()[kWidth] * cell_[kWidth];
    // Each row of a cell overwrites what the last vector of the one before it wrote in excess.
    for (int64_t y = 0; y < cell_[kHeight]; ++y, ++first[kHeight], job.output += job.channels) {
      job.input = patch.data() + offset_of(first, patch.strides());
      kernels_.input(job);
    }
  }

  template <class P>
  void aim(GemmJob<P>& job, int64_t panel, const typename P::Weight* weights) const {
    const FilterColumns columns = panels_.columns(panel);
    job.weights = weights;
    job.weight_stride = columns.width * P::kUnit;
    job.columns = columns.channels.size();
    job.sums_stride = columns.width;
  }

  // Leaves the job at the next point's weights.
  template <class P>
  void multiply(GemmJob<P>& job, int point, typename P::Sum* sums, int64_t point_depth, const void* next_panel,
                void (*kernel)(const GemmJob<P>&)) const {
    const auto* next = job.weights + point_depth * job.sums_stride;
    job.upcoming = point + 1 < tile_.points() ? next : next_panel;
    job.sums = sums;
    multiply_in_chunks(job, kernel);
    job.weights = next;
  }

  // Calls product(panel, point, sums) for each point in turn, and transforms the sums back.
  void each_panel(const Block& block, const Input& input, const Epilogue& epilogue, const bool* uneven,
                  auto product) const {
    const Extents& pixels = block.pixels;
    const Extents extents = extents_of(block.box);
    const int64_t tiles = volume(extents);
    const int64_t sums_stride = tiles * panels_.widest() + kCacheLine / sizeof(typename F::Sum);
    const Scratch<typename F::Sum> sums(tile_.points() * sums_stride);
    const Scratch<int64_t> output_pixels(volume(pixels));
    list_offsets(pixels, block.layout.strides, block.first_pixel, output_pixels.data());
    const Scratch<bool> spoiled(tiles);
    for (int64_t panel = block.slice.begin; panel < block.slice.end; ++panel) {
      const auto [channels, width] = panels_.columns(panel);
      const OutputBlock<F> output(epilogue, block.layout, block.first_pixel, pixels, channels);
      for (int point = 0; point < tile_.points(); ++point) {
        if (const Range part = even_part(volume(pixels), tile_.points(), point); !output.staged())
          products_.prefetch(epilogue, {&output_pixels[part.begin], part.size(), channels.begin, channels.size()});
        product(panel, point, &sums[point * sums_stride]);
      }

      if constexpr (!F::kInteger)
        std::copy_n(uneven + (panels_.group(panel) - panels_.group(block.slice.begin)) * tiles, tiles, spoiled.data());
      for_each_row(extents, [&, channels = channels, width = width](Extents row) {
        const int64_t first_tile = offset_of(row, dense_strides(extents, 1));
        row[kHeight] *= tile_.vertical.outputs;
        kernels_.output({&sums[first_tile * width], width, sums_stride, pixels[kHeight] - row[kHeight], pixels[kWidth],
                         channels.size(), output.epilogue(), output.origin() + offset_of(row, output.strides()),
                         output.strides()[kHeight], output.strides()[kWidth], channels.begin, &spoiled[first_tile]});
      });
      output.flush(context_);
      if constexpr (!F::kInteger) {
        if (std::count(spoiled.data(), spoiled.data() + tiles, true) > 0)
          recompute(input, epilogue, block.box, block.phase, panel, spoiled.data());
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
    part.int16 = false;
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
  std::optional<RoundedFilter> rounded_;  // in their place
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
