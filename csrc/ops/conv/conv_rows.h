// A convolution's rows, for running it a few at a time.
#pragma once

#include "ops/conv/blocks.h"
#include "ops/conv/problem.h"
#include "ops/row_geometry.h"

namespace torch_ext {

inline int row_axis(const ConvShape& shape) {
  for (const int axis : {kDepth, kHeight}) {
    if (shape.axes[axis].input > 1 || shape.axes[axis].output > 1) return axis;
  }
  return kWidth;
}

// None where a border reads other rows than those under the filter.
template <class F>
RowGeometry conv_geometry(const ConvProblem<F>& problem, int axis, int64_t weight_bytes) {
  if (problem.input.border != Border::constant) return {};
  const int64_t images = problem.shape.axes[kBatch].output;
  const Window& window = problem.shape.axes[axis];
  const auto row_stride = [&](const Layout& layout, int64_t rows) {
    return images == 1 || layout.strides[kBatch] == rows * layout.strides[axis] ? layout.strides[axis] : 0;
  };
  constexpr int64_t kInputBytes = sizeof(typename F::Input);
  const int64_t output_stride = row_stride(problem.output, window.output);
  int64_t output_bytes = 0;
  with_output(problem.epilogue, [&]<class T>(T*) { output_bytes = output_stride * int64_t{sizeof(T)}; });
  return RowGeometry{.images = images,
                     .window = window,
                     .input_bytes = {row_stride(problem.input.layout, window.input) * kInputBytes},
                     .residual_bytes = output_stride * kInputBytes,
                     .output_bytes = output_bytes,
                     .weight_bytes = weight_bytes};
}

// Cuts some rows of a request's extents, which are counted through the batch, for one thread: visit(box, slice).
template <class Visit>
void each_block_of_rows(BlockRequest request, int axis, Range rows, Visit visit) {
  const int64_t height = request.extents[axis];
  request.extents[kBatch] = 1;
  for (int64_t image = rows.begin / height; image * height < rows.end; ++image) {
    const int64_t top = larger(rows.begin - image * height, 0);
    request.extents[axis] = smaller(rows.end - image * height, height) - top;
    const Blocks blocks(request, 1);
    for (int64_t task = 0; task < blocks.tasks(); ++task) {
      Box box = blocks.box(task);
      box[kBatch] = {image, image + 1};
      box[axis] = {top + box[axis].begin, top + box[axis].end};
      visit(box, blocks.slice(task));
    }
  }
}

}  // namespace torch_ext
