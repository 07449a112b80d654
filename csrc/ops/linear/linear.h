// Linear layers that read the model's own weights, in any floating dtype, and keep no packed copy of them.
#pragma once

#include "ops/half_floats.h"
#include "ops/layer.h"
#include "ops/pairing/pairing.h"

namespace torch_ext {

// Each size is 1 or more. The residual lies like the output.
struct Linear {
  int64_t rows = 0, depth = 0, columns = 0;
  int64_t input_stride = 0, output_stride = 0;
  FloatMatrix weight;  // depth x columns
  FloatEpilogue<float> epilogue;
};

inline constexpr int64_t kMostMatvecRows = 8;
inline constexpr int64_t kMatvecUnit = 16;  // columns: whole vectors, and whole cache lines of the output

// For the rows of one call from element `first` of the output on.
inline FloatEpilogue<float> epilogue_at(FloatEpilogue<float> epilogue, const Buffers& buffers, int64_t first = 0) {
  epilogue.output = static_cast<float*>(buffers.output) + first;
  epilogue.residual = buffers.residual != nullptr ? static_cast<const float*>(buffers.residual) + first : nullptr;
  return epilogue;
}

// A layer whose tasks each read the weights of some columns: work(columns, buffers).
template <class Work>
Prepared matvec_layer(const Context& context, const char* name, int64_t columns, int64_t column_bytes, Work work,
                      int64_t task_bytes = 512 << 10) {  // long streams, and 20 µs that a thread may wait
  constexpr double kByteCost = 0.25;                     // in vector operations
  const int64_t units = ceil_div(columns, kMatvecUnit);
  Prepared layer = split_layer(context, name, units, static_cast<double>(columns * column_bytes) * kByteCost,
                               [columns, work](Range own, const Buffers& buffers) {
                                 work({own.begin * kMatvecUnit, smaller(columns, own.end * kMatvecUnit)}, buffers);
                               });
  layer->tasks = smaller(units, round_up(larger(1, columns * column_bytes / task_bytes), layer->threads));
  return layer;
}

// The time of a few rows is that of reading the weights. For more, each thread widens a block of them at a time,
// straight into its own cache.
Prepared prepare_unpacked_linear(const Context& context, const Linear& linear);

// With paired products. The first layer pairs the rows, and the second takes those for its second input.
struct PairedLinear {
  Prepared pairing, product;  // null if the weights do not suit it
  int64_t floats = 0;         // that the first writes and the second reads
};
bool suits_paired_linear(const Context& context, const Linear& linear);
PairedLinear prepare_paired_linear(const Context& context, const Linear& linear, PackedWeights& kept);

// On matrix registers. The first layer rounds the rows to bfloat16, and the second takes those for its input.
bool suits_bfloat16_gemm(const Context& context, const Linear& linear);
int64_t bfloat16_row_stride(const Linear& linear);
Prepared prepare_bfloat16_rounding(const Context& context, const Linear& linear);
Prepared prepare_bfloat16_gemm(const Context& context, Linear linear);

// Where each input's weights are adjacent, threads that took columns would each read short runs of memory. Instead
// they take inputs, in parts that depend on the shape alone, and a second layer adds up those parts' sums.
struct SplitSums {
  Prepared parts, total;  // null if the layer is not of this kind
  int64_t floats = 0;     // that the first writes and the second reads
};
SplitSums prepare_split_sums(const Context& context, const Linear& linear);

}  // namespace torch_ext
