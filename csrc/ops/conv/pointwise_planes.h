// A 1x1 filter on contiguous images is the product of its weights with each image's planes. A single call that
// multiplies them so has nothing to transpose.
#pragma once

#include <algorithm>

#include "ops/context.h"
#include "ops/conv/blocks.h"
#include "ops/conv/plan.h"
#include "ops/conv/problem.h"
#include "ops/matmul/matmul.h"

namespace torch_ext {

// Does nothing, and returns false, where the convolution is no such product or is faster as a layer.
template <class T>
bool multiply_planes(const Context& context, const ConvProblem<FloatFormat<T>>& problem, bool weights_kept) {
  constexpr int64_t kMostKeptWeights = 32 << 10;  // more gain from being packed, by skipping zeros and by pairs
  const ConvShape& shape = problem.shape;
  const FloatEpilogue<T>& epilogue = problem.epilogue;
  if (context.strict || context.forced_algorithm != nullptr || !is_pointwise(shape)) return false;
  if (epilogue.residual != nullptr || epilogue.activation.kind != ActivationKind::none) return false;
  const int64_t weights = shape.in_channels * shape.out_channels;
  if (weights == 0 || (weights_kept && weights > kMostKeptWeights)) return false;

  const int64_t batch = shape.axes[kBatch].input, pixels = volume(shape.outputs()) / batch;
  const auto has_planes = [&](const Layout& layout) {
    const Extents dense = dense_strides(shape.outputs(), 1);
    return std::ranges::all_of(std::array{kDepth, kHeight, kWidth}, [&](int axis) {
      return shape.axes[axis].input == 1 || layout.strides[axis] == dense[axis];
    });
  };
  // The last vector of each plane is partly empty, where a layer would join the images.
  const int64_t fewest_pixels = int64_t{context.floats<T>().product.lanes} * (batch == 1 ? 1 : 4);
  if (pixels <= fewest_pixels || !has_planes(problem.input.layout) || !has_planes(problem.output)) return false;
  const Layout &filter = problem.filter.layout, &input = problem.input.layout;
  latest_algorithm() = "matmul";
  matmul<T>(context,
            {.a = {static_cast<const T*>(problem.filter.data), 0, filter.strides[kBatch], filter.channel_stride},
             .b = {problem.input.data, input.strides[kBatch], input.channel_stride, 1},
             .c = {epilogue.output, problem.output.strides[kBatch], problem.output.channel_stride, 1},
             .batch = batch,
             .rows = shape.out_channels,
             .depth = shape.in_channels,
             .columns = pixels,
             .row_bias = epilogue.bias});
  return true;
}

}  // namespace torch_ext
