// Linear layers that read the model's own weights, in any floating dtype, and keep no packed copy of them.
#pragma once

#include "ops/half_floats.h"
#include "ops/layer.h"

namespace torch_ext {

// Each size is 1 or more. The residual lies like the output.
struct Linear {
  int64_t rows = 0, depth = 0, columns = 0;
  int64_t input_stride = 0, output_stride = 0;
  FloatMatrix weight;  // depth x columns
  FloatEpilogue<float> epilogue;

  bool has_adjacent_weights() const { return weight.row_stride == 1 || weight.column_stride == 1; }
};

// For a few rows, whose time is that of reading the weights. It needs adjacent weights.
Prepared prepare_matvec(const Context& context, const Linear& linear);

// For more. Each thread widens a block of weights at a time, straight into its own cache.
Prepared prepare_widening_gemm(const Context& context, const Linear& linear);

}  // namespace torch_ext
