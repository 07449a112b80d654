#pragma once

#include <algorithm>

#include "base/memory.h"
#include "ops/half_floats.h"

namespace torch_ext {

// As RoundedMatrix, for matrix registers.
class Bfloat16Matrix {
 public:
  Bfloat16Matrix(const Context& context, int64_t most_depth, int64_t most_columns)
      : context_(context), weights_(round_up(most_depth, 2) * most_columns) {}

  // From float32 or bfloat16.
  void fill(const Panels& panels, const FloatMatrix& from, int64_t depth) {
    depth_ = round_up(depth, 2);
    const bool by_columns = from.row_stride == 1;
    const Scratch<uint16_t> memory(depth_ * panels.widest());
    for (int64_t panel = 0; panel < panels.count(); ++panel) {
      const Range columns = panels.columns(panel);
      const int64_t width = panels.width(panel);
      if (depth != depth_ || columns.size() != width) std::fill_n(memory.data(), depth_ * width, 0);
      const FloatMatrix own = from.from(0, columns.begin);
      by_columns ? copy(own.transposed(), memory.data(), depth_, columns.size(), depth)
                 : copy(own, memory.data(), width, depth, columns.size());
      pack_pairs(context_, {memory.data(), Dtype::bfloat16, by_columns ? 1 : width, by_columns ? depth_ : 1},
                 &weights_[columns.begin * depth_], width, depth_, width);
    }
  }

  // Does the job for each panel that starts before job.columns. Its rows lie `stride` apart, and its one run may be
  // shorter than the depth.
  void multiply(const Panels& panels, const GemmJob<Float32>& job, int64_t stride) const {
    const int64_t length = round_up(job.run_length, 2);
    const int64_t rounded_stride = round_up(length, kCacheLine / sizeof(uint16_t));
    const Scratch<uint16_t> rounded(job.rows * rounded_stride);
    const Scratch<int64_t> offsets(job.rows);
    for (int64_t row = 0; row < job.rows; ++row) {
      offsets[row] = row * rounded_stride;
      rounded[offsets[row] + length - 1] = 0;
    }
    round_to_bfloat16(context_, {job.input, stride, 1}, rounded.data(), rounded_stride, job.rows, job.run_length);
    for (int64_t panel = 0; panel < panels.count() && panels.columns(panel).begin < job.columns; ++panel) {
      const Range columns = panels.columns(panel);
      multiply_panel<Bfloat16Pairs>(context_, {.input = rounded.data(),
                                               .input_rows = offsets.data(),
                                               .rows = job.rows,
                                               .runs = job.runs,
                                               .run_count = 1,
                                               .run_length = length,
                                               .weights = &weights_[columns.begin * depth_],
                                               .weight_stride = 2 * panels.width(panel),
                                               .columns = columns.size(),
                                               .sums = job.sums + columns.begin,
                                               .sums_stride = job.sums_stride,
                                               .add_sums = job.add_sums});
    }
  }

 private:
  void copy(const FloatMatrix& from, uint16_t* to, int64_t to_stride, int64_t rows, int64_t columns) const {
    if (from.dtype == Dtype::float32) {
      return round_to_bfloat16(context_, {static_cast<const float*>(from.data), from.row_stride, from.column_stride},
                               to, to_stride, rows, columns);
    }
    copy_matrix<uint16_t>(context_, {static_cast<const uint16_t*>(from.data), from.row_stride, from.column_stride},
                          {to, to_stride, 1}, rows, columns);
  }

  const Context& context_;
  int64_t depth_ = 0;  // even
  const Scratch<uint16_t> weights_;
};

}  // namespace torch_ext
