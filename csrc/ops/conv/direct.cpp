#include "ops/conv/direct.h"

#include "ops/conv/algorithms.h"

namespace torch_ext {
namespace {

constexpr int64_t kPatchBytes = 192 << 10;  // of input for one box; it shares L2 with a chunk of weights
constexpr int64_t kFewestPixels = 64;       // in a box; with fewer, weights cannot arrive from L3 in time
constexpr int64_t kMostPixels = 256;        // keeps the tables of rows in L1
constexpr double kTaskWork = 400'000;       // vector multiplies; helping with less only moves data between cores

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

BlockRequest block_request(const ConvShape& shape, int64_t operand_bytes, int64_t panels) {
  const int64_t pixel_bytes = shape.in_channels * operand_bytes * shape.pixels_per_output();
  const Extents outputs = shape.outputs();
  const bool heavy = shape.group_outputs() * shape.taps() > volume(outputs);
  return {.extents = outputs,
          // Weights that outweigh a small image are better read once than the image is kept in L2.
          .size = heavy && volume(outputs) <= kMostPixels
                      ? kMostPixels
                      : bounded(kPatchBytes / pixel_bytes, kFewestPixels, kMostPixels),
          .rows = smaller(shape.axes[kHeight].taps, 4),
          .columns = panels,
          .heavy_weights = heavy};
}

}  // namespace

template <class F>
void direct_conv(const Context& context, const ConvProblem<F>& given) {
  const ConvProblem<F> problem = with_rows_joined(given);
  const Direct<F> direct(context, problem);
  const Threads threads = context.threads.worth(direct.work());
  BlockRequest request = block_request(problem.shape, sizeof(typename F::Operand), direct.panels().count());
  if (direct.reads_in_place(box_of(request.extents))) {  // a patch would be copied again for each task
    request.wanted_tasks = static_cast<int64_t>(std::min(direct.work() / kTaskWork, double{INT32_MAX}));
    request.column_step = direct.most_sparse_panels();
  }
  const Blocks blocks(request, threads.count);
  const auto weights = direct.weights(blocks.boxes() <= smaller(threads.count, kPrivatePackings));
  threads.share(blocks.tasks(), [&](int64_t task) {
    const Box box = blocks.box(task);
    direct.compute(box, blocks.slice(task), weights,
                   {problem.epilogue, problem.output, offset_of(corner_of(box), problem.output.strides)});
  });
}

template void direct_conv<Float32>(const Context&, const ConvProblem<Float32>&);
template void direct_conv<Float64>(const Context&, const ConvProblem<Float64>&);
template void direct_conv<Pairs>(const Context&, const ConvProblem<Pairs>&);
template void direct_conv<Quads>(const Context&, const ConvProblem<Quads>&);

}  // namespace torch_ext
