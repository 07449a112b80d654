// At stride s, every s-th output of a transposed convolution is an ordinary convolution of the input
// with every s-th tap, reversed. No zero is inserted, and none is multiplied.
#include "ops/conv/conv.h"

namespace torch_ext {
namespace {

// The phases take turns, so that a thread's share of the tasks reads one part of the input.
struct Phases final : Layer {
  struct Phase {
    Prepared layer;
    int64_t first_output;
  };

  void run(int64_t task, const Buffers& buffers) const override {
    const auto& [layer, first_output] = phases[task % std::ssize(phases)];
    if (task / std::ssize(phases) >= layer->tasks) return;
    layer->run(task / std::ssize(phases),
               {.inputs = buffers.inputs, .output = static_cast<float*>(buffers.output) + first_output});
  }

  std::vector<Phase> phases;
};

}  // namespace

Prepared prepare_transposed_conv(const Context& context, const ConvProblem<Float32>& problem) {
  auto whole_layer = std::make_unique<Phases>();
  const int64_t phases_down = smaller(problem.shape.axes[kHeight].stride, problem.shape.axes[kHeight].output);
  const int64_t phases_across = smaller(problem.shape.axes[kWidth].stride, problem.shape.axes[kWidth].output);
  for (int64_t index = 0; index < phases_down * phases_across; ++index) {
    const Extents phase{0, 0, index / phases_across, index % phases_across};
    ConvProblem<Float32> part = problem;
    const auto* weights = static_cast<const float*>(problem.filter.data);
    for (const int axis : {kHeight, kWidth}) {
      const Window& whole = problem.shape.axes[axis];
      const int64_t first_tap = (phase[axis] + whole.padding) % whole.stride;
      const int64_t taps = ceil_div(whole.taps - first_tap, whole.stride);
      part.shape.axes[axis] = {.input = whole.input,
                               .output = ceil_div(whole.output - phase[axis], whole.stride),
                               .taps = taps,
                               .padding = taps - 1 - (phase[axis] + whole.padding) / whole.stride};
      weights += (first_tap + (taps - 1) * whole.stride) * problem.filter.layout.strides[axis];
      part.filter.layout.strides[axis] *= -whole.stride;
      part.output.strides[axis] *= whole.stride;
      part.filter.part = (part.filter.part * whole.taps + first_tap) * whole.taps + whole.stride;
    }
    part.filter.data = weights;
    Prepared layer = prepare_float_conv<float>(context, part);
    whole_layer->tasks = larger(whole_layer->tasks, layer->tasks * phases_down * phases_across);
    whole_layer->threads = larger(whole_layer->threads, layer->threads);
    whole_layer->algorithm = layer->algorithm;
    whole_layer->phases.push_back({std::move(layer), offset_of(phase, problem.output.strides)});
  }
  return whole_layer;
}

}  // namespace torch_ext
