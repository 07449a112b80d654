// Winograd convolution, one box of tiles at a time: transform its input, multiply at each point of the
// tile, and transform back.
#include "ops/conv/algorithms.h"
#include "ops/conv/conv_rows.h"
#include "ops/conv/output_block.h"
#include "ops/conv/panel_weights.h"
#include "ops/conv/plan.h"
#include "ops/conv/rounded_filter.h"
#include "ops/conv/winograd_filter.h"
#include "ops/conv/winograd_input.h"

namespace torch_ext {
namespace {

constexpr double kSmallWeightsShare = 5.0 / 8;  // of L2; larger weights stream through it for each box
constexpr int64_t kFewTiles = 28;               // in a box, whose input and sums then fit L2 beside small weights
constexpr int64_t kManyTiles = 50;              // enough multiplies for each streamed weight to hide its fetch

// Paired products add an input to a weight in int16. Only this point of the large tile can overflow that: its inputs
// reach 68 times a byte, and its weights 144 times.
constexpr int kLargestPoint = 7;

template <class F>
class WinogradConv final : public ConvLayer<F> {
  using Base = ConvLayer<F>;
  using Base::context_, Base::problem_, Base::shape_;
  using Input = typename Base::Input;
  using Epilogue = typename F::Epilogue;
  using KernelInput = typename F::KernelInput;
  using Weight = typename F::Weight;
  using Block = WinogradBlock;

 public:
  WinogradConv(const Context& context, const ConvProblem<F>& problem, int tile)
      : Base(context, problem),
        products_(context.products<F>()),
        kernels_(products_.winograd[tile]),
        tiling_(shape_, kWinogradTiles[tile]),
        panels_(products_, shape_),
        run_length_(round_up(shape_.group_inputs() * volume(tiling_.cell), F::kUnit)),
        // One spare row keeps the points of a panel out of each other's cache sets.
        point_depth_(volume(tiling_.pieces) * run_length_ + (problem.int16 ? 0 : F::kUnit)),
        paired_(F::kInteger && context.pairs_products() && context.target->integer->paired.gemm != nullptr &&
                problem.filter.kept != nullptr && volume(tiling_.pieces) == 1 && shape_.groups == 1),
        unpaired_point_(tile == kLargeIntegerTile ? kLargestPoint : -1) {
    const int64_t depth = tiling_.tile.points() * point_depth_;
    const int64_t weight_count = checked_product(depth, panels_.padded_columns());
    const int64_t phases = volume(tiling_.phases);
    const Threads threads = context_.threads.worth(static_cast<double>(weight_count) / F::kUnit / products_.lanes *
                                                   static_cast<double>(volume(tiling_.tiles) * phases));
    weight_bytes_ = weight_count * (problem.int16 ? 2 : int64_t{sizeof(Weight)});
    const bool streamed = weight_bytes_ > share_of_l2(kSmallWeightsShare);
    // Weights that far outweigh a small image are better read once, by threads that share the image.
    const int64_t tiles = volume(tiling_.tiles);
    const int64_t many = tiles <= 2 * kManyTiles && shape_.group_outputs() >= 2 * tiles ? 2 * kManyTiles : kManyTiles;
    request_ = {.extents = tiling_.tiles,
                .size = (streamed ? many : kFewTiles) * products_.panel_vectors * products_.lanes / panels_.widest(),
                .rows = tiling_.pieces[kHeight],
                .planes = tiling_.pieces[kDepth] > 1 ? kWinogradPlanes : 1,
                .columns = panels_.count(),
                .heavy_weights = streamed && shape_.group_outputs() > tiles};
    blocks_ = Blocks(request_, phases % threads.count == 0 ? 1 : threads.count);
    this->threads = threads.count;
    this->tasks = blocks_.tasks() * phases;
    const PackingKey key{.kernel = &kernels_, .groups = shape_.groups, .cell = tiling_.cell};
    const WinogradFilter<F> filter{context_, problem_, tiling_, kernels_, run_length_, point_depth_, paired_};
    if (!problem.int16) {
      const bool used_once = blocks_.boxes() * phases <= smaller(threads.count, kPrivatePackings);
      weights_.emplace(context_, problem_.filter, key, panels_, depth, used_once, filter);
    } else if constexpr (std::is_same_v<F, Float32>) {
      rounded_.emplace(context_, problem_, key, panels_, tiling_.tile.points() * volume(tiling_.pieces), run_length_,
                       filter);
    }
  }

  // A tile reads all the taps of its pieces, also those whose weights are zeros.
  RowGeometry row_geometry() const override {
    if (volume(tiling_.phases) > 1 || shape_.axes[row_axis(shape_)].dilation > 1) return {};
    const int axis = row_axis(shape_);
    const WinogradAxis& kind = tiling_.axes[axis];
    RowGeometry rows = conv_geometry<F>(problem_, axis, weight_bytes_);
    if (rows.exists()) {
      rows.tile = kind.outputs;
      rows.window.taps = ((tiling_.pieces[axis] - 1) * kind.outputs + kind.taps) * tiling_.cell[axis];
    }
    return rows;
  }

  void run_rows(Range rows, const Buffers& buffers) const override {
    const int axis = row_axis(shape_);
    const RowGeometry tiled{.window = shape_.axes[axis], .tile = tiling_.axes[axis].outputs, .input_bytes = {}};
    each_block_of_rows(
        request_, axis, {tiled.tile_of(rows.begin), tiled.tile_of(rows.end - 1) + 1}, [&](const Box& box, Range slice) {
          compute(0, box, slice, source_for<F>(problem_, buffers.inputs[0]), epilogue_for<F>(problem_, buffers));
        });
  }

 private:
  void compute(int64_t task, const Input& input, const Epilogue& epilogue) const override {
    const int64_t index = task % blocks_.tasks();
    compute(task / blocks_.tasks(), blocks_.box(index), blocks_.slice(index), input, epilogue);
  }

  void compute(int64_t phase, const Box& box, Range slice, const Input& input, const Epilogue& epilogue) const {
    const std::optional<Block> block = tiling_.block(phase, box, slice, problem_.output);
    if (!block) return;
    const int64_t groups = panels_.group(block->slice.end - 1) + 1 - panels_.group(block->slice.begin);
    const Scratch<bool> uneven(volume(extents_of(block->box)) * groups);
    if constexpr (std::is_same_v<F, Float32>) {
      if (rounded_) return compute_rounded(*block, input, epilogue, uneven.data());
    }
    compute_plain(*block, input, epilogue, uneven.data());
  }

  WinogradInput<F> input_of(const Block& block, const Input& input, bool* uneven) const {
    return {context_, tiling_, kernels_, input, block, panels_.inputs(block.slice), uneven};
  }

  void compute_plain(const Block& block, const Input& input, const Epilogue& epilogue, bool* uneven) const {
    const WinogradInput<F> own = input_of(block, input, uneven);
    const int64_t stride = own.point_stride();
    const Extents grid_strides = dense_strides(block.grid, own.tile_stride());
    const Scratch<KernelInput> transformed(volume(block.grid) * grid_strides[kWidth]);
    own.transform_into(transformed.data());
    const int64_t tiles = volume(extents_of(block.box));
    const Scratch<int64_t> offsets(tiles + volume(tiling_.pieces));
    list_offsets(extents_of(block.box), grid_strides, 0, offsets.data());
    list_offsets(tiling_.pieces, grid_strides, 0, &offsets[tiles]);
    const Scratch<Weight> fresh_weights(weights_->scratch_size());
    GemmJob<F> job{.input_rows = offsets.data(),
                   .rows = tiles,
                   .runs = &offsets[tiles],
                   .run_count = volume(tiling_.pieces),
                   .run_length = run_length_};
    const Scratch<int32_t> row_terms(paired_ ? tiling_.tile.points() * tiles + products_.lanes : 0);
    each_panel(block, input, epilogue, uneven, [&](int64_t panel, int point, typename F::Sum* sums) {
      const int64_t group = panels_.group(panel) - panels_.group(block.slice.begin);
      if (point == 0) aim(job, panel, weights_->get(panel, fresh_weights));
      job.input = &transformed[point * stride + group * shape_.group_inputs()];
      multiply(job, point, sums, point_depth_, weights_->after(panel, block.slice), [&](auto& ready) {
        if constexpr (F::kInteger) {
          if (paired_ && point != unpaired_point_)
            return multiply_paired(ready, &row_terms[point * tiles], panel == block.slice.begin);
        }
        multiply_live_pixels(ready, point);
      });
    });
  }

  void multiply_paired(GemmJob<F>& job, int32_t* row_terms, bool is_first_panel) const {
    const PairedIntegerKernels& kernels = context_.target->integer->paired;
    if (is_first_panel) kernels.row_terms(job, row_terms);
    job.row_terms = row_terms;
    job.column_terms = reinterpret_cast<const int32_t*>(job.weights + run_length_ * job.sums_stride);
    multiply_in_chunks(context_, job, kernels.gemm, true);
  }

  void multiply_live_pixels(const GemmJob<F>& job, int point) const {
    if (volume(tiling_.cell) == 1) return multiply_in_chunks(context_, job, products_.gemm);
    const Extents live = tiling_.live_pixels(point);
    if (live == tiling_.cell) return multiply_in_chunks(context_, job, products_.gemm);
    const int64_t cell_row = tiling_.cell[kWidth] * shape_.group_inputs();
    const int64_t runs = live[kWidth] == tiling_.cell[kWidth] ? 1 : live[kHeight];
    for (int64_t run = 0; run < runs; ++run) {
      GemmJob<F> part = job;
      part.run_length = volume(live) / runs * shape_.group_inputs();
      part.input += run * cell_row;
      part.weights += run * cell_row * job.weight_stride;
      part.add_sums = run > 0;
      if (run + 1 < runs) part.upcoming = part.weights + cell_row * job.weight_stride;
      multiply_in_chunks(context_, part, products_.gemm);
    }
  }

  void compute_rounded(const Block& block, const Input& input, const Epilogue& epilogue, bool* uneven) const {
    const Sections& sections = rounded_->sections();
    const int64_t points = tiling_.tile.points();
    const RoundedRows rows(context_, sections, panels_.outputs(block.slice).size(), volume(block.grid) * points);
    input_of(block, input, uneven).round_into(rows, rounded_->balance());
    const Extents grid_strides = dense_strides(block.grid, points * rows.row_stride());
    GemmJob<Rounded> job = rows.job({}, nullptr);
    job.rows = volume(extents_of(block.box));
    job.run_count *= volume(tiling_.pieces);
    const Scratch<int64_t> offsets(job.rows + job.run_count);
    job.input_rows = offsets.data();
    job.runs = &offsets[job.rows];
    list_offsets(extents_of(block.box), grid_strides, 0, offsets.data());
    list_offsets({tiling_.pieces[kDepth], tiling_.pieces[kHeight], tiling_.pieces[kWidth], sections.count()},
                 {grid_strides[kDepth], grid_strides[kHeight], grid_strides[kWidth], rows.section_stride()}, 0,
                 &offsets[job.rows]);
    const int16_t* const first_point = job.input;
    each_panel(block, input, epilogue, uneven, [&](int64_t panel, int point, float* sums) {
      if (point == 0) aim(job, panel, rounded_->panel(panel));
      job.input = first_point + point * rows.row_stride();
      multiply(job, point, sums, volume(tiling_.pieces) * sections.packed_depth(),
               rounded_->panel(panel_after(panel, block.slice)), [&](const auto& ready) { rows.multiply(ready); });
    });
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
                auto product) const {
    const auto* next = job.weights + point_depth * job.sums_stride;
    job.upcoming = point + 1 < tiling_.tile.points() ? next : next_panel;
    job.sums = sums;
    product(job);
    job.weights = next;
  }

  // Calls product(panel, point, sums) for each point in turn, and transforms the sums back.
  void each_panel(const Block& block, const Input& input, const Epilogue& epilogue, const bool* uneven,
                  auto product) const {
    const Extents& pixels = block.pixels;
    const Extents extents = extents_of(block.box);
    const int64_t tiles = volume(extents);
    const int64_t sums_stride = tiles * panels_.widest() + kCacheLine / sizeof(typename F::Sum);
    const Scratch<typename F::Sum> sums(tiling_.tile.points() * sums_stride);
    const Scratch<int64_t> output_pixels(volume(pixels));
    list_offsets(pixels, block.layout.strides, block.first_pixel, output_pixels.data());
    const Scratch<bool> spoiled(tiles);
    for (int64_t panel = block.slice.begin; panel < block.slice.end; ++panel) {
      const auto [channels, width] = panels_.columns(panel);
      const OutputBlock<F> output(epilogue, block.layout, block.first_pixel, pixels, channels);
      const bool prefetches = !output.staged() && !context_.runs_on_xeon();  // as in direct convolution
      for (int point = 0; point < tiling_.tile.points(); ++point) {
        if (const Range part = even_part(volume(pixels), tiling_.tile.points(), point); prefetches)
          products_.prefetch(epilogue, {&output_pixels[part.begin], part.size(), channels.begin, channels.size()});
        product(panel, point, &sums[point * sums_stride]);
      }

      if constexpr (!F::kInteger)
        std::copy_n(uneven + (panels_.group(panel) - panels_.group(block.slice.begin)) * tiles, tiles, spoiled.data());
      for_each_row(extents, [&, channels = channels, width = width](Extents row) {
        const int64_t first_tile = offset_of(row, dense_strides(extents, 1));
        row[kHeight] *= tiling_.tile.vertical.outputs;
        kernels_.output({&sums[first_tile * width], width, sums_stride, pixels[kHeight] - row[kHeight], pixels[kWidth],
                         channels.size(), output.epilogue(), output.origin() + offset_of(row, output.strides()),
                         output.strides()[kHeight], output.strides()[kWidth], channels.begin, &spoiled[first_tile]});
      });
      output.flush(context_);
      if constexpr (!F::kInteger) {
        if (std::count(spoiled.data(), spoiled.data() + tiles, true) > 0)
          recompute_tiles<F>(context_, problem_, tiling_, block, panel, spoiled.data(), input, epilogue);
      }
    }
  }

  const ProductKernels<F>& products_;
  const WinogradKernels<F>& kernels_;
  const WinogradTiling tiling_;
  const FilterPanels panels_;
  const int64_t run_length_, point_depth_;
  const bool paired_;
  const int unpaired_point_;
  int64_t weight_bytes_ = 0;
  BlockRequest request_;
  Blocks blocks_;
  std::optional<PanelWeights<Weight, WinogradFilter<F>>> weights_;
  std::optional<RoundedFilter> rounded_;  // in their place
};

}  // namespace

template <class F>
Prepared prepare_winograd(const Context& context, const ConvProblem<F>& problem, int tile) {
  return std::make_unique<WinogradConv<F>>(context, problem, tile);
}

template Prepared prepare_winograd<Float32>(const Context&, const ConvProblem<Float32>&, int);
template Prepared prepare_winograd<Float64>(const Context&, const ConvProblem<Float64>&, int);
template Prepared prepare_winograd<Int16Pairs>(const Context&, const ConvProblem<Int16Pairs>&, int);

}  // namespace torch_ext
