// At stride s, every s-th output of a transposed convolution is an ordinary convolution of the input
// with every s-th tap, reversed. No zero is inserted, and none is multiplied.
#include <numeric>
#include <utility>

#include "ops/conv/conv.h"
#include "ops/conv/parts.h"

namespace torch_ext {
namespace {

// The convolution that makes the outputs from `phase` on. Where no tap reaches them, it has no input channels.
template <class Weight, class Problem>
Problem phase_of(Problem part, const Extents& phase) {
  for (const int axis : {kDepth, kHeight, kWidth}) {
    const Window whole = part.shape.axes[axis];
    const int64_t tap_step = whole.stride / std::gcd(whole.stride, whole.dilation);
    int64_t first_tap = 0;
    const auto reach = [&](int64_t tap) { return phase[axis] + whole.padding - tap * whole.dilation; };
    while (first_tap < whole.taps && reach(first_tap) % whole.stride != 0) ++first_tap;
    if (first_tap == whole.taps) part.shape.in_channels = 0;
    const int64_t taps = larger(1, ceil_div(whole.taps - first_tap, tap_step));
    const int64_t last_tap = smaller(first_tap + (taps - 1) * tap_step, whole.taps - 1);
    part.shape.axes[axis] = {.input = whole.input,
                             .output = ceil_div(whole.output - phase[axis], whole.stride),
                             .taps = taps,
                             .dilation = taps == 1 ? 1 : tap_step * whole.dilation / whole.stride,
                             .padding = -reach(last_tap) / whole.stride};
    part.filter.template skip<Weight>(last_tap * part.filter.layout.strides[axis]);
    part.filter.layout.strides[axis] *= -tap_step;
    part.output.strides[axis] *= whole.stride;
    part.filter.part = part.filter.part * whole.taps + last_tap;
  }
  return part;
}

// A group's filters do not follow those of the one before, unless each group has only one.
ConvProblem<Float32> group_of(ConvProblem<Float32> part, int64_t group) {
  const ConvShape whole = part.shape;
  const int64_t group_stride = whole.group_inputs() * part.filter.layout.channel_stride;
  if (whole.group_outputs() == 1) {
    part.filter.layout.strides[kBatch] = group_stride;
    return part;
  }
  part.shape = {whole.axes, whole.group_inputs(), whole.group_outputs()};
  part.filter.skip<float>(group * group_stride);
  part.filter.part = group;
  skip_channels(part.epilogue, group * whole.group_outputs());
  return part;
}

template <class Visit>
void each_phase(const ConvShape& shape, Visit visit) {
  Extents phases{shape.group_outputs() == 1 ? 1 : shape.groups};
  for (const int axis : {kDepth, kHeight, kWidth})
    phases[axis] = smaller(shape.axes[axis].stride, shape.axes[axis].output);
  for_each_row(phases, [&](Extents phase) {
    const int64_t group = std::exchange(phase[kBatch], 0);
    for (; phase[kWidth] < phases[kWidth]; ++phase[kWidth]) visit(group, phase);
  });
}

}  // namespace

Prepared prepare_transposed_conv(const Context& context, const ConvProblem<Float32>& problem) {
  const ConvShape& shape = problem.shape;
  auto whole = std::make_unique<Parts>();
  each_phase(shape, [&](int64_t group, const Extents& phase) {
    whole->add(
        prepare_float_conv<float>(context, phase_of<float>(group_of(problem, group), phase)),
        group * shape.group_inputs() * problem.input.layout.channel_stride,
        offset_of(phase, problem.output.strides) + group * shape.group_outputs() * problem.output.channel_stride);
  });
  return whole;
}

Prepared prepare_quantized_transposed(const Context& context, const QuantizedConv& layer) {
  auto whole = std::make_unique<Parts>(1, layer.output_range ? 1 : sizeof(float));
  each_phase(layer.shape, [&](int64_t, const Extents& phase) {
    whole->add(prepare_quantized_conv(context, phase_of<int8_t>(layer, phase)), 0,
               offset_of(phase, layer.output.strides));
  });
  return whole;
}

std::string transposed_use(const ConvShape& shape) {
  std::string use = "transposed " + std::to_string(shape.groups);
  for (const Window& window : shape.axes)
    use += " " + std::to_string(window.stride / std::gcd(window.stride, window.dilation));
  return use;
}

}  // namespace torch_ext
