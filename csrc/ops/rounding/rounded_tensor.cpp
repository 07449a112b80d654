#include "ops/rounding/rounded_tensor.h"

#include <algorithm>

namespace torch_ext {

Prepared prepare_rounding(const Context& context, const RoundedTensor& tensor, int64_t input_stride,
                          const float* balance) {
  constexpr int64_t kRowsAtOnce = 32;  // each section reads them anew
  constexpr double kOperationsPerElement = 0.5;
  const auto round = [=](Range range, const Buffers& buffers) {
    const auto* const input = static_cast<const float*>(buffers.inputs[0]);
    const Scratch<int64_t> offsets(kRowsAtOnce);
    for (int64_t first = range.begin; first < range.end; first += kRowsAtOnce) {
      const int64_t count = smaller(kRowsAtOnce, range.end - first);
      for (int64_t row = 0; row < count; ++row) offsets[row] = (first + row) * input_stride;
      const RoundedRows rounded = tensor.rounded(context, buffers.output, {first, first + count});
      if (rounded.fill({0, count}, 0, input, offsets.data(), balance)) continue;
      for (int64_t row = 0; row < count; ++row) {
        if (rounded.is_spoiled(row))
          std::copy_n(input + offsets[row], tensor.row_length(), tensor.floats(buffers.output, first + row));
      }
    }
  };
  const double work = static_cast<double>(tensor.rows() * tensor.row_length()) * kOperationsPerElement;
  return split_layer(context, "rounding", tensor.rows(), work, round);
}

}  // namespace torch_ext
