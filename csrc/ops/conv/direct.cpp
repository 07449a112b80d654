#include <optional>

#include "ops/conv/algorithms.h"
#include "ops/conv/output_block.h"
#include "ops/conv/panel_weights.h"
#include "ops/conv/patch.h"

namespace torch_ext {
namespace {

constexpr int64_t kPatchBytes = 192 << 10;  // of input for one box; it shares L2 with a chunk of weights
constexpr int64_t kFewestPixels = 64;       // in a box; with fewer, weights cannot arrive from L3 in time
constexpr int64_t kMostPixels = 256;        // keeps the tables of rows in L1

// Adjacent taps of a row are one run of memory, which matters where channels are few.
int64_t taps_per_run(const ConvShape& shape) {
  const Window& across = shape.axes[kWidth];
  return shape.groups == 1 && across.dilation == 1 && across.stride <= across.taps ? across.taps : 1;
}

// A 1x1 filter does not care where rows end, so rows that adjoin become one, and boxes can be cut anywhere.
template <class Problem>
Problem with_rows_joined(Problem problem) {
  const auto pointwise = [](const Window& w) {
    return w.taps == 1 && w.stride == 1 && w.padding == 0 && w.input == w.output;
  };
  Window& across = problem.shape.axes[kWidth];
  for (const int axis : {kHeight, kDepth, kBatch}) {
    Window& outer = problem.shape.axes[axis];
    const auto adjoins = [&](const Layout& layout) {
      return outer.input == 1 || layout.strides[axis] == across.input * layout.strides[kWidth];
    };
    if (!pointwise(across) || !pointwise(outer) || !adjoins(problem.input.layout) || !adjoins(problem.output)) break;
    across.input = across.output = across.input * outer.input;
    outer = {};
  }
  return problem;
}

template <class F>
class Direct {
  using Operand = typename F::Operand;
  using Weight = typename F::Weight;

 public:
  Direct(const Context& context, const ConvProblem<F>& problem)
      : context_(context),
        problem_(with_rows_joined(problem)),
        shape_(problem_.shape),
        kernels_(context.products<F>()),
        panels_(kernels_, shape_),
        run_taps_(taps_per_run(shape_)),
        depth_(packed_depth<F>(shape_, run_taps_)) {}

  void run() const {
    const double vectors = static_cast<double>(panels_.padded_columns()) / kernels_.lanes;
    const Threads threads = context_.threads.worth(vectors * static_cast<double>(depth_) / F::kUnit *
                                                   static_cast<double>(volume(shape_.outputs()) + kLoadCost));
    const Blocks blocks(block_request(), threads.count);
    const auto pack = [&](FilterColumns columns, Weight* to) {
      pack_runs<F>(context_, shape_, problem_.filter, columns, run_taps_, to);
    };
    const PanelWeights<Weight, decltype(pack)> weights(
        context_, problem_.filter, {&kernels_.gemm, shape_.groups, run_taps_}, panels_, depth_,
        blocks.boxes() <= smaller(threads.count, kPrivatePackings), pack);
    threads.share(blocks.tasks(), [&](int64_t task) { compute(blocks.box(task), blocks.slice(task), weights); });
  }

 private:
  // Fetching a vector of weights from memory takes about as long as this many multiplies.
  static constexpr int64_t kLoadCost = 8;

  BlockRequest block_request() const {
    int64_t pixel_bytes = shape_.in_channels * sizeof(Operand);
    for (const Window& window : shape_.axes) pixel_bytes *= smaller(window.stride, window.taps);
    const Extents outputs = shape_.outputs();
    const bool heavy = shape_.group_outputs() * shape_.taps() > volume(outputs);
    return {.extents = outputs,
            // Weights that outweigh a small image are better read once than the image is kept in L2.
            .size = heavy && volume(outputs) <= kMostPixels
                        ? kMostPixels
                        : bounded(kPatchBytes / pixel_bytes, kFewestPixels, kMostPixels),
            .rows = smaller(shape_.axes[kHeight].taps, 4),
            .columns = panels_.count(),
            .heavy_weights = heavy};
  }

  // True if the box reads no padding, and the kernel can take the input as it is.
  bool reads_in_place(const Box& box) const {
    const Layout& layout = problem_.input.layout;
    if (!std::is_same_v<Operand, typename F::Input> || problem_.input.is_signed || layout.channel_stride != 1)
      return false;
    if (run_taps_ > 1 && layout.strides[kWidth] != shape_.in_channels) return false;
    if (run_taps_ * shape_.group_inputs() % F::kUnit != 0) return false;
    for (int axis = 0; axis < kAxes; ++axis) {
      const Window& w = shape_.axes[axis];
      if (box[axis].begin * w.stride < w.padding) return false;
      if ((box[axis].end - 1) * w.stride + (w.taps - 1) * w.dilation - w.padding >= w.input) return false;
    }
    return true;
  }

  template <class Weights>
  void compute(const Box& box, Range slice, const Weights& weights) const {
    const Extents extents = extents_of(box);
    const int64_t pixels = volume(extents);
    const Range inputs = panels_.inputs(slice);
    Extents run_extents = shape_.filter();
    run_extents[kWidth] /= run_taps_;
    const Scratch<int64_t> offsets(2 * pixels + volume(run_extents));
    int64_t* const input_rows = offsets.data();
    int64_t* const output_rows = input_rows + pixels;
    int64_t* const runs = output_rows + pixels;

    Region region = region_under(shape_, box);
    std::optional<Patch<Operand>> patch;
    const Operand* input = nullptr;
    Extents strides = problem_.input.layout.strides;
    if (reads_in_place(box)) {
      input = reinterpret_cast<const Operand*>(problem_.input.data) + inputs.begin;
      for (int axis = 0; axis < kAxes; ++axis) {
        input += region[axis].origin * strides[axis];
        region[axis].output_step = extents[axis] > 1 ? shape_.axes[axis].stride : 0;
        region[axis].tap_step = run_extents[axis] > 1 ? shape_.axes[axis].dilation : 0;
      }
    } else {
      input = patch.emplace(context_, shape_, problem_.input, region, inputs, inputs.size()).data();
      strides = patch->strides();
    }
    list_offsets(extents, stepped(strides, region, &PatchAxis::output_step), 0, input_rows);
    list_offsets(run_extents, stepped(strides, region, &PatchAxis::tap_step), 0, runs);

    const Scratch<typename F::Sum> sums(pixels * panels_.widest());
    const Scratch<Weight> fresh_weights(weights.scratch_size());
    for (int64_t panel = slice.begin; panel < slice.end; ++panel) {
      const auto [channels, width] = panels_.columns(panel);
      const OutputBlock<F> output(problem_.epilogue, problem_.output,
                                  offset_of(corner_of(box), problem_.output.strides), extents, channels);
      if (panel == slice.begin || problem_.output.channel_stride != 1) {
        list_offsets(extents, output.strides(), output.origin(), output_rows);
      }
      multiply_panel<F>(kernels_, {.input = input + panels_.group(panel) * shape_.group_inputs() - inputs.begin,
                                   .input_rows = input_rows,
                                   .rows = pixels,
                                   .runs = runs,
                                   .run_count = volume(run_extents),
                                   .run_length = round_up(run_taps_ * shape_.group_inputs(), F::kUnit),
                                   .weights = weights.get(panel, fresh_weights),
                                   .weight_stride = width * F::kUnit,
                                   .columns = channels.size(),
                                   .upcoming = weights.after(panel, slice),
                                   .sums = sums.data(),
                                   .sums_stride = width,
                                   .epilogue = output.epilogue(),
                                   .output_rows = output_rows,
                                   .channel = channels.begin,
                                   .cold_input = panel == slice.begin && !patch});
      output.flush(context_);
    }
  }

  const Context& context_;
  const ConvProblem<F> problem_;
  const ConvShape& shape_;
  const ProductKernels<F>& kernels_;
  const FilterPanels panels_;
  const int64_t run_taps_;
  const int64_t depth_;
};

}  // namespace

template <class F>
void direct_conv(const Context& context, const ConvProblem<F>& problem) {
  Direct<F>(context, problem).run();
}

template void direct_conv<Float32>(const Context&, const ConvProblem<Float32>&);
template void direct_conv<Float64>(const Context&, const ConvProblem<Float64>&);
template void direct_conv<Pairs>(const Context&, const ConvProblem<Pairs>&);
template void direct_conv<Quads>(const Context&, const ConvProblem<Quads>&);

}  // namespace torch_ext
