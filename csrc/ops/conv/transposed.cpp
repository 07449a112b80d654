// At stride s, every s-th output of a transposed convolution is an ordinary convolution of the input
// with every s-th tap, reversed. No zero is inserted, and none is multiplied.
#include "ops/conv/conv.h"

namespace torch_ext {

void transposed_conv(const Context& context, const ConvProblem<Float32>& problem) {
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
      part.epilogue.output += phase[axis] * problem.output.strides[axis];
      part.output.strides[axis] *= whole.stride;
      part.filter.part = (part.filter.part * whole.taps + first_tap) * whole.taps + whole.stride;
    }
    part.filter.data = weights;
    float_conv<float>(context, part);
  }
}

}  // namespace torch_ext
