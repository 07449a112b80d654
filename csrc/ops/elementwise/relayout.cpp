#include "ops/elementwise/relayout.h"

#include "ops/copy.h"

namespace torch_ext {
namespace {

template <class T>
Prepared prepare(const Context& context, const Relayout& problem) {
  const int64_t height = problem.extents[kHeight];
  const auto copy_rows = [context, problem, height](Range rows, const Buffers& buffers) {
    for (int64_t row = rows.begin; row < rows.end;) {
      const Extents at{row / height / problem.extents[kDepth], row / height % problem.extents[kDepth], row % height, 0};
      const int64_t count = smaller(rows.end - row, height - at[kHeight]);
      copy_pixels(context, static_cast<const T*>(buffers.inputs[0]) + offset_of(at, problem.from.strides), problem.from,
                  static_cast<T*>(buffers.output) + offset_of(at, problem.to.strides), problem.to,
                  {1, 1, count, problem.extents[kWidth]}, problem.channels);
      row += count;
    }
  };
  const double work = static_cast<double>(volume(problem.extents) * problem.channels) / 2;
  return split_layer(context, "copy", problem.extents[kBatch] * problem.extents[kDepth] * height, work, copy_rows);
}

}  // namespace

Prepared prepare_relayout(const Context& context, const Relayout& problem) {
  if (problem.element_bytes == 1) return prepare<uint8_t>(context, problem);
  return problem.element_bytes == 4 ? prepare<float>(context, problem) : prepare<double>(context, problem);
}

}  // namespace torch_ext
