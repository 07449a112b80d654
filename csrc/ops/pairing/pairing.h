// Decides which rows and columns of a float32 product take kernels/paired_gemm.h, and prepares its operands.
//
// A pair's rounding error goes with the square of its larger operand. So each row is scaled to the size of the weights,
// and plain products serve every row and column whose result could be much smaller than those sizes suggest.
#pragma once

#include <functional>

#include "base/memory.h"
#include "ops/conv/packed_weights.h"
#include "ops/panels.h"
#include "ops/row_subset.h"

namespace torch_ext {

// In the time of a plain vector multiply: that of a paired one, and that of preparing a row of so many vectors.
inline constexpr double kPairedProductCost = 0.77;
inline double pairing_cost(double vectors) { return 12 * vectors + 40; }

// How many the calling thread has run, for tests.
inline thread_local int64_t paired_products = 0;

// All that is derived from the weights. They themselves are packed as for plain products.
class PairedColumns {
 public:
  // pack(panel, to) writes `depth` rows of a panel. The result is filed under `key` in `kept`.
  PairedColumns(const Context& context, const Panels& panels, int64_t depth, PackedWeights& kept, PackingKey key,
                const std::function<void(int64_t, float*)>& pack);

  bool suit_pairs() const { return weight_size() > 0; }
  int64_t depth() const { return depth_; }
  int64_t row_stride() const;  // of paired rows

  // A row whose share of nonzeros is below `least_density` stays plain.
  void pair(const Context& context, const GemmJob<Float32>& rows, float* to, float least_density = 0) const;

  // Null if the panel that starts there takes plain products.
  const float* terms(int64_t column) const;

 private:
  float weight_size() const { return packing_.weights<float>()[2 * padded_depth_ + padded_columns_]; }

  const int64_t depth_, padded_depth_, padded_columns_;
  Packing packing_;  // PairRowsJob's shares and signs, the columns' terms, and the weights' size
};

// The rows of a job, as PairedColumns::pair has written them.
class PairedRows {
 public:
  PairedRows(const Context& context, const PairedColumns& columns, const float* data, int64_t rows);

  const RowSubset& plain() const { return plain_; }

  // Does the job, which has one panel and an epilogue, for all rows but the plain ones.
  void multiply(const GemmJob<Float32>& job) const;

 private:
  const Context& context_;
  const PairedColumns& columns_;
  const float* const data_;
  RowSubset paired_, plain_;
  const Scratch<int64_t> offsets_;  // of the paired rows
};

}  // namespace torch_ext
