// A convolution of contiguous images is the product of its weights with each image's planes. A single call that
// multiplies them so has no weights to pack, and nothing to transpose.
#pragma once

#include <algorithm>

#include "ops/context.h"
#include "ops/conv/patch.h"
#include "ops/conv/plan.h"
#include "ops/matmul/matmul.h"

namespace torch_ext {

// True if the pixels of each channel follow each other.
inline bool has_planes(const Layout& layout, const Extents& extents) {
  const Extents dense = dense_strides(extents, 1);
  return std::ranges::all_of(std::array{kDepth, kHeight, kWidth},
                             [&](int axis) { return extents[axis] == 1 || layout.strides[axis] == dense[axis]; });
}

// `planes` has a row for each weight of an output.
template <class T>
void multiply_weights(const Context& context, const ConvProblem<FloatFormat<T>>& problem, int64_t weight_stride,
                      const T* planes, int64_t image_stride, int64_t plane_stride) {
  const ConvShape& shape = problem.shape;
  const int64_t batch = shape.axes[kBatch].input;
  latest_algorithm() = "matmul";
  matmul<T>(context,
            {.a = {static_cast<const T*>(problem.filter.data), 0, problem.filter.layout.strides[kBatch], weight_stride},
             .b = {planes, image_stride, plane_stride, 1},
             .c = {problem.epilogue.output, problem.output.strides[kBatch], problem.output.channel_stride, 1},
             .batch = batch,
             .rows = shape.out_channels,
             .depth = shape.in_channels * shape.taps(),
             .columns = volume(shape.outputs()) / batch,
             .row_bias = problem.epilogue.bias});
}

// A 1x1 filter takes the planes as they lie.
template <class T>
bool multiply_pointwise(const Context& context, const ConvProblem<FloatFormat<T>>& problem, bool weights_kept) {
  constexpr int64_t kMostKeptWeights = 32 << 10;  // more gain from being packed, by skipping zeros and by pairs
  const ConvShape& shape = problem.shape;
  const Layout& input = problem.input.layout;
  if (weights_kept && shape.in_channels * shape.out_channels > kMostKeptWeights) return false;
  // The last vector of each plane is partly empty, where a layer would join the images.
  const int64_t batch = shape.axes[kBatch].input;
  const int64_t fewest_pixels = int64_t{context.floats<T>().product.lanes} * (batch == 1 ? 1 : 4);
  if (volume(shape.outputs()) / batch <= fewest_pixels || !has_planes(input, shape.outputs())) return false;
  multiply_weights<T>(context, problem, problem.filter.layout.channel_stride, problem.input.data, input.strides[kBatch],
                      input.channel_stride);
  return true;
}

// A wider one takes a copy of them for each tap (im2col). On one tiny image, that is far less to copy than the weights.
template <class T>
bool multiply_unfolded(const Context& context, const ConvProblem<FloatFormat<T>>& problem) {
  // More pixels repay the packing of the weights. With 8 lanes, a fourth vector of them already does.
  const int64_t most_pixels = context.floats<T>().product.lanes == 8 ? 24 : 32;
  constexpr int64_t kFewestWeights = 512 << 10;  // fewer are packed from L2, which is cheap
  const ConvShape& shape = problem.shape;
  const int64_t pixels = volume(shape.outputs()), taps = shape.taps();
  const Layout& filter = problem.filter.layout;
  if (shape.groups != 1 || shape.axes[kBatch].input != 1 || !has_planes(filter, shape.filter()) ||
      filter.channel_stride != taps)
    return false;
  if (taps == 1 || pixels > smaller(most_pixels, shape.out_channels)) return false;
  if (shape.out_channels * shape.in_channels * taps < kFewestWeights) return false;
  const Scratch<T> unfolded(shape.in_channels * taps * pixels);
  const Layout layout{dense_strides(shape.outputs(), 1), taps * pixels};
  context.threads.worth(static_cast<double>(shape.in_channels * layout.channel_stride))
      .split(shape.in_channels, [&](Range channels) {
        T* to = &unfolded[channels.begin * layout.channel_stride];
        for_each_row(shape.filter(), [&](Extents tap) {
          for (; tap[kWidth] < shape.axes[kWidth].taps; ++tap[kWidth], to += pixels) {
            Region region;
            for (int axis = 0; axis < kAxes; ++axis) {
              const Window& w = shape.axes[axis];
              region[axis] = {tap[axis] * w.dilation - w.padding, w.output, w.stride};
            }
            gather_patch(context, shape, problem.input, region, channels, to, layout);
          }
        });
      });
  multiply_weights<T>(context, problem, 1, unfolded.data(), 0, pixels);
  return true;
}

// Does nothing, and returns false, where the convolution is faster as a layer.
template <class T>
bool multiply_planes(const Context& context, const ConvProblem<FloatFormat<T>>& problem, bool weights_kept) {
  const FloatEpilogue<T>& epilogue = problem.epilogue;
  if (context.strict || context.forced_algorithm != nullptr || problem.shape.in_channels == 0) return false;
  if (epilogue.residual != nullptr || epilogue.activation.kind != ActivationKind::none) return false;
  if (!has_planes(problem.output, problem.shape.outputs())) return false;
  if (is_pointwise(problem.shape)) return multiply_pointwise<T>(context, problem, weights_kept);
  return !weights_kept && multiply_unfolded<T>(context, problem);
}

}  // namespace torch_ext
