// The table of kernels that each target fills.
#pragma once

#include <cstdint>

#include "base/cpu.h"
#include "kernels/jobs.h"
#include "kernels/row_jobs.h"

namespace torch_ext {

// Winograd's F(outputs, taps) along one axis. A longer filter is cut into pieces of `taps`, which
// share their input transforms, and so need outputs == taps.
struct WinogradAxis {
  int outputs;
  int taps;
  [[gnu::always_inline]] constexpr int points() const { return outputs + taps - 1; }
};

struct WinogradTile {
  const char* name;
  WinogradAxis vertical, horizontal;
  [[gnu::always_inline]] constexpr int points() const { return vertical.points() * horizontal.points(); }
};

inline constexpr WinogradTile kWinogradTiles[] = {
    {"winograd_2x2", {2, 3}, {2, 3}},   {"winograd_3x3", {3, 3}, {3, 3}}, {"winograd_4x4", {4, 3}, {4, 3}},
    {"winograd_large", {4, 4}, {4, 4}}, {"winograd_row", {1, 1}, {4, 4}}, {"winograd_column", {4, 4}, {1, 1}},
    {"winograd_small", {4, 2}, {4, 2}},
};
inline constexpr int kWinogradTileCount = sizeof(kWinogradTiles) / sizeof(WinogradTile);
inline constexpr int kSmallTile = 0, kLargeIntegerTile = 2;  // only these are exact in integers

template <class F>
struct WinogradKernels {
  void (*filter)(const WinogradFilterJob<typename F::Real>&) = nullptr;
  void (*input)(const WinogradInputJob<F>&) = nullptr;
  void (*output)(const WinogradOutputJob<F>&) = nullptr;
};

template <class F>
struct ProductKernels {
  int lanes = 0;          // of Sums
  int panel_vectors = 0;  // the widest register tile
  void (*gemm)(const GemmJob<F>&) = nullptr;
  void (*depthwise)(const DepthwiseJob<F>&) = nullptr;
  void (*planar)(const PlanarJob<F>&) = nullptr;
  void (*finish)(const RowsJob<typename F::Sum>&, const typename F::Epilogue&) = nullptr;
  void (*prefetch)(const typename F::Epilogue&, const TilePlace&) = nullptr;
  WinogradKernels<F> winograd[kWinogradTileCount] = {};
};

template <class T>
struct PoolKernels {
  void (*max_pixels)(const PoolJob<T>&) = nullptr;  // channels-last
  void (*max_planes)(const PoolJob<T>&) = nullptr;  // contiguous
};

template <class T>
struct FloatKernels {
  ProductKernels<FloatFormat<T>> product;
  void (*narrow_products)(const Product<T>&) = nullptr;  // columns fit one vector
  void (*row_products)(const Product<T>&) = nullptr;     // of one row, and adjacent columns
  void (*row_dots)(const DotsJob<T>&) = nullptr;
  void (*find_outliers)(const OutlierJob<T>&) = nullptr;
  PoolKernels<T> pool;
  void (*three_body_32)(const ThreeBodyJob<T, int32_t>&) = nullptr;
  void (*three_body_64)(const ThreeBodyJob<T, int64_t>&) = nullptr;
  // Runs independent multiply-adds for the benchmarks' peak, and returns their number.
  double (*peak_loop)(int64_t iterations) = nullptr;
};

struct RowKernels {
  void (*normalize)(const NormJob&) = nullptr;
  void (*channel_moments)(const MomentsJob&) = nullptr;
  void (*centre_channels)(const CentringJob&) = nullptr;
  void (*softmax_rows)(const SoftmaxJob&) = nullptr;
  void (*softmax_columns)(const SoftmaxJob&) = nullptr;
  void (*weigh_scores)(const ScoresJob&) = nullptr;
  void (*elementwise)(const ElementwiseJob&) = nullptr;
  void (*activate)(const ActivationJob&) = nullptr;
  void (*widen)(const WidenJob&) = nullptr;
  void (*matvec_by_dots)(const MatvecJob&) = nullptr;     // a column's weights are adjacent, as in nn.Linear
  void (*matvec_by_columns)(const MatvecJob&) = nullptr;  // those of one input are, as in x @ W
  float (*rotate_and_round)(const RotateJob&) = nullptr;
  void (*scale_sums)(const ScaleSumsJob&) = nullptr;
  void (*stretch)(const StretchJob&) = nullptr;
  void (*blend)(const BlendJob&) = nullptr;
  void (*cell)(const CellJob&) = nullptr;
  bool (*round_rows)(const RoundRowsJob&) = nullptr;
  void (*round_columns)(const RoundColumnsJob&) = nullptr;
  void (*weigh_rows)(const FloatPanel&, float*) = nullptr;
  bool (*are_finite)(const float* values, int64_t rows, int64_t columns, int64_t stride) = nullptr;
};

// Null with narrower vectors, where they have not been measured to gain.
struct PairedKernels {
  void (*pair_rows)(const PairRowsJob&) = nullptr;
  void (*gemm)(const GemmJob<Float32>&) = nullptr;
};

// Everything that VNNI does not change.
struct CommonKernels {
  FloatKernels<float> float32;
  FloatKernels<double> float64;
  RowKernels rows;
  PairedKernels paired;
  PoolKernels<int8_t> pool_int8;
  PoolKernels<uint8_t> pool_uint8;
  void (*sparse_gemm)(const SparseGemmJob&) = nullptr;  // null where vectors are too short to gain
  void (*window_dots)(const GemmJob<Float32>&) = nullptr;
  void (*average_floats)(const PoolJob<float>&, const Averaging&) = nullptr;
  void (*average_bytes)(const PoolJob<uint8_t>&, const Averaging&) = nullptr;
  void (*requantize_floats)(const RowsJob<float>&, const QuantEpilogue&) = nullptr;
  void (*requantize_bytes)(const RowsJob<uint8_t>&, const QuantEpilogue&) = nullptr;
  void (*transpose_1)(const TransposeJob&) = nullptr;  // by element size
  void (*transpose_4)(const TransposeJob&) = nullptr;
  void (*transpose_8)(const TransposeJob&) = nullptr;
};

// Null where floats have no paired products, or without VNNI.
struct PairedIntegerKernels {
  void (*rounded_gemm)(const GemmJob<Rounded>&) = nullptr;
  void (*gemm)(const GemmJob<Int16Pairs>&) = nullptr;
  void (*row_terms)(const GemmJob<Int16Pairs>&, int32_t* terms) = nullptr;
};

// Null unless the dot product of bytes saturates.
struct SaturatingKernels {
  ProductKernels<SaturatingQuads> product;  // it has only `gemm`
  int64_t (*find_large_quads)(const GemmJob<SaturatingQuads>&, LargeQuad* found) = nullptr;
  void (*start_with_losses)(const GemmJob<SaturatingQuads>&, const LargeQuad* quads, int64_t count) = nullptr;
  ProductKernels<ByteGroups> groups;                                       // it has only `gemm`
  bool (*fit_short_sums)(const int8_t* weights, int64_t count) = nullptr;  // no group passes ByteGroups::kWeightNorm
};

struct IntegerKernels {
  ProductKernels<Int16Pairs> pairs;
  ProductKernels<ByteQuads> quads;  // empty without an exact dot product of bytes
  SaturatingKernels saturating;
  void (*rounded_gemm)(const GemmJob<Rounded>&) = nullptr;
  PairedIntegerKernels paired;
  void (*int8_matvec)(const Int8MatvecJob&) = nullptr;
  bool signed_quads = false;
};

// For a CPU with matrix registers. Their products take any depth, and add no earlier sums.
struct MatrixKernels {
  void (*quads)(const GemmJob<ByteQuads>&) = nullptr;
  ProductKernels<Bfloat16Pairs> bfloat16;  // it has only `gemm`
  void (*round_to_bfloat16)(const Bfloat16Job&) = nullptr;
};

struct Target {
  const char* name;
  Isa isa;
  const CommonKernels* common;
  const IntegerKernels* integer;
  double pair_cost;                  // the time of a multiply of 16-bit pairs, in float32 ones
  const Target* narrower = nullptr;  // with half the lanes, for channels that would leave these half empty
  const MatrixKernels* matrix = nullptr;
};

}  // namespace torch_ext
