#include "ops/norm/softmax.h"

namespace torch_ext {

Prepared prepare_softmax(const Context& context, const Softmax& softmax) {
  constexpr double kOperationsPerElement = 3;
  constexpr int64_t kColumns = 64;  // of one item: whole vectors on any target
  const int64_t pieces = ceil_div(softmax.inner, kColumns);
  const auto run = [softmax, pieces, &kernels = context.rows()](Range items, const Buffers& buffers) {
    const auto& [outer, length, inner, input_stride, output_stride] = softmax;
    const auto* input = static_cast<const float*>(buffers.inputs[0]);
    auto* output = static_cast<float*>(buffers.output);
    if (inner == 1) {
      return kernels.softmax_rows({input + items.begin * input_stride, input_stride,
                                   output + items.begin * output_stride, output_stride, items.size(), length});
    }
    for (int64_t item = items.begin; item < items.end; ++item) {
      const int64_t first = item % pieces * kColumns;
      kernels.softmax_columns({input + item / pieces * input_stride + first, inner,
                               output + item / pieces * output_stride + first, inner, length,
                               smaller(kColumns, inner - first)});
    }
  };
  const double work = static_cast<double>(softmax.outer * softmax.length * softmax.inner) * kOperationsPerElement;
  return split_layer(context, "softmax", softmax.outer * pieces, work, run);
}

}  // namespace torch_ext
