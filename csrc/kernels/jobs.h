// The arguments of the kernels. Strides and offsets count elements.
#pragma once

#include <cstdint>

#include "base/arithmetic.h"
#include "base/shape.h"
#include "kernels/formats.h"

namespace torch_ext {

// Where a tile goes: the first `rows` x `columns` of it, to offsets[row] + channel + column.
struct TilePlace {
  const int64_t* offsets;
  int64_t rows;
  int64_t channel;
  int64_t columns;
};

// Multiplies rows of input by one panel of weights. A row is read as `run_count` runs of `run_length`
// elements, which is how a convolution needs no im2col buffer: a run is a tap, or a row of taps.
template <class F>
struct GemmJob {
  const typename F::KernelInput* input = nullptr;
  const int64_t* input_rows = nullptr;
  int64_t rows = 0;
  const int64_t* runs = nullptr;
  int64_t run_count = 0;
  int64_t run_length = 0;  // a multiple of F::kUnit

  const typename F::Weight* weights = nullptr;  // whole vectors are read
  int64_t weight_stride = 0;                    // from one unit of depth to the next
  int64_t columns = 0;
  const void* upcoming = nullptr;  // the next job's weights, fetched while this one computes

  typename F::Sum* sums = nullptr;  // rows of whole vectors
  int64_t sums_stride = 0;
  bool add_sums = false;

  // Column c of row r goes to output_rows[r] + channel + c. With no epilogue, it goes to `sums`.
  const typename F::Epilogue* epilogue = nullptr;
  const int64_t* output_rows = nullptr;
  int64_t channel = 0;
  bool cold_input = false;   // it may lie in another core's cache, or in memory
  bool cold_output = false;  // likewise; only with an epilogue

  int64_t upcoming_bytes = 0;  // of each upcoming weight, if they are yet to be packed and so come in any order
  int64_t depth_before = 0;    // of each run, which earlier chunks took

  // What each column, and each row, adds to a sum of paired products. Rows of floats hold their own.
  const typename F::Sum* column_terms = nullptr;
  const typename F::Sum* row_terms = nullptr;

  const float* column_steps = nullptr;  // what a weight of 1 stands for, in a product of ByteGroups
};

// Four inputs of a product of SaturatingQuads that may saturate. `unit` counts through all runs of the row.
struct LargeQuad {
  int32_t row, unit, bytes;
};

// The largest tile of kernels/window_dots.h.
inline constexpr int kDotsRows = 8, kDotsColumns = 4;

// Copies a product's rows as FloatPairs says. Row r goes to output + r * output_stride.
struct PairRowsJob {
  const GemmJob<Float32>* rows = nullptr;
  const float* shares = nullptr;  // how much each element counts in the result, around 1
  const float* signs =
      nullptr;  // of each element's product with the next in the row's term; whole vectors, and one more float
  float weight_size = 1;
  float least_density = 0;  // of a row that is paired
  float* output = nullptr;
  int64_t output_stride = 0;
};

// One row's accumulators in the sparse kernel: enough to hide the latency of two multiply units.
inline constexpr int kSparseVectors = 8;

// A product with adjacent panels of equal width, whose columns follow each other in the sums.
struct SparseGemmJob {
  GemmJob<Float32> product;
  int64_t panels = 1;
  int64_t panel_stride = 0;
  float* partial_sums = nullptr;  // scratch, as large as product.sums
};

// Puts rows of values through an epilogue. Row r goes to output_rows[r], or else to r * output_stride.
template <class T>
struct RowsJob {
  const T* input = nullptr;
  int64_t input_stride = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  const int64_t* output_rows = nullptr;
  int64_t output_stride = 0;
  int64_t channel = 0;
};

// Output rows of a convolution whose groups fit inside one vector of channels.
template <class F>
struct DepthwiseJob {
  // For each output row, the input row under each filter row; null for padding. Pixels start at channels.begin.
  const typename F::Input* const* input_rows = nullptr;
  int64_t filter_rows = 0;
  int64_t pixel_stride = 0;
  const typename F::Input* padding_pixel = nullptr;
  Window window;
  Range channels;  // at least one vector; the last vector overlaps the one before it
  int64_t group_size = 1;
  const typename F::Weight* weights = nullptr;  // [vector][filter row, or unit of them][tap][step in group][lane]

  const typename F::Epilogue* epilogue = nullptr;
  const int64_t* output_rows = nullptr;
  int64_t rows = 0;
  int64_t output_stride = 0;
  bool cold_output = false;  // it may lie in another core's cache, or in memory
};

// One row of a few output planes: sums[k][x] is the sum over steps of weights[step][k] * input[steps[step] + x].
// Elements are whole units, and whole vectors are read and written.
template <class F>
struct PlanarJob {
  const typename F::Sum* input = nullptr;
  const int64_t* steps = nullptr;
  int64_t step_count = 0;
  const typename F::Weight* weights = nullptr;
  int64_t planes = 0;
  int64_t width = 0;
  typename F::Sum* sums = nullptr;
  int64_t sums_stride = 0;
};

// Transforms a row of Winograd tiles. Whole vectors of channels are read and written.
template <class F>
struct WinogradInputJob {
  const typename F::Input* input = nullptr;
  int64_t row_stride = 0;
  int64_t pixel_stride = 0;
  int64_t tiles = 0;
  int64_t channels = 0;
  typename F::KernelInput* output = nullptr;
  int64_t tile_stride = 0;
  int64_t point_stride = 0;
};

// Judges a row of Winograd tiles, which has `width` outputs, by the input of one group.
template <class T>
struct OutlierJob {
  const T* input = nullptr;
  int64_t row_stride = 0;
  int64_t pixel_stride = 0;
  int64_t channels = 0;
  Window down, across;  // of one tile, with no dilation or padding
  int64_t width = 0;
  bool* spoiled = nullptr;  // for each tile
};

// Transforms `count` pieces of filter, a whole number of vectors. A null tap is zero.
template <class T>
struct WinogradFilterJob {
  const T* const* taps = nullptr;
  int64_t count = 0;
  T* output = nullptr;
  int64_t point_stride = 0;
};

// Transforms a row of tiles back, and finishes its `rows` x `width` pixels.
template <class F>
struct WinogradOutputJob {
  const typename F::Sum* sums = nullptr;
  int64_t tile_stride = 0;
  int64_t point_stride = 0;
  int64_t rows = 0;
  int64_t width = 0;
  int64_t columns = 0;
  const typename F::Epilogue* epilogue = nullptr;
  int64_t origin = 0;
  int64_t row_stride = 0;
  int64_t pixel_stride = 0;
  int64_t channel = 0;
  bool* spoiled = nullptr;  // set for each tile with a float sum that is not finite
};

template <class T>
struct Matrices {
  T* data = nullptr;
  int64_t batch_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 1;
};

// c = alpha * a b + beta * c for a batch of rows x depth by depth x columns products.
template <class T>
struct Product {
  Matrices<const T> a, b;
  Matrices<T> c;  // its columns are adjacent
  int64_t batch = 0, rows = 0, depth = 0, columns = 0;
  T alpha = 1, beta = 0;
  const T* row_bias = nullptr;  // added to each row of a @ b; no kernel reads it
};

// to[c * to_stride + r] = from[r * from_stride + c]. Given to_rows, that replaces c * to_stride with to_rows[c].
struct TransposeJob {
  const void* from = nullptr;
  int64_t from_stride = 0;
  void* to = nullptr;
  int64_t to_stride = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  const int64_t* to_rows = nullptr;
};

// Pools `rows` of a tensor, counted through all of its images or planes.
template <class T>
struct PoolJob {
  const T* input = nullptr;
  T* output = nullptr;
  int64_t images = 0;    // or planes
  int64_t channels = 1;  // of a pixel
  Window vertical, horizontal;
  Range rows;
  int64_t input_stride = channels;  // from one pixel to the next
  int64_t output_stride = channels;
};

// output = (sum - count * zero_point) * scale / divisor. Bytes get their zero point back, and are rounded.
struct Averaging {
  void* output = nullptr;
  bool bytes = false;
  bool count_padding = false;  // in the divisor
  int32_t zero_point = 0;
  float scale = 1;
};

// For some rows of a neighbour list, what each row's own point gains, and what each entry's point gains.
template <class T, class Index>
struct ThreeBodyJob {
  const T* x = nullptr;
  const int64_t* row_starts = nullptr;  // for rows.begin ... rows.end
  const Index* neighbors = nullptr;
  Range rows;
  T* row_terms = nullptr;
  T* entry_terms = nullptr;
  T* distances = nullptr;  // scratch for the longest row, and a vector more
};

}  // namespace torch_ext
