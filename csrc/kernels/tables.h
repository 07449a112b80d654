// Instantiates the kernels for the ISA whose simd header came first.
#pragma once

#include "kernels/attention_scores.h"
#include "kernels/average_pool.h"
#include "kernels/cell.h"
#include "kernels/dots.h"
#include "kernels/elementwise.h"
#include "kernels/gemm.h"
#include "kernels/matvec.h"
#include "kernels/max_pool.h"
#include "kernels/narrow_products.h"
#include "kernels/norm.h"
#include "kernels/outliers.h"
#include "kernels/pair_rows.h"
#include "kernels/paired_gemm.h"
#include "kernels/peak.h"
#include "kernels/planar.h"
#include "kernels/resize.h"
#include "kernels/rotated.h"
#include "kernels/rounding.h"
#include "kernels/row_products.h"
#include "kernels/saturation.h"
#include "kernels/softmax.h"
#include "kernels/sparse_gemm.h"
#include "kernels/square_depthwise.h"
#include "kernels/target.h"
#include "kernels/three_body.h"
#include "kernels/transpose.h"
#include "kernels/window_dots.h"
#include "kernels/winograd.h"

namespace torch_ext::TORCH_EXT_TARGET {

template <class F, int... WinogradTiles>
constexpr ProductKernels<F> product_kernels(std::integer_sequence<int, WinogradTiles...>) {
  ProductKernels<F> kernels{kLanes<typename F::Sum>,
                            kPanelVectors,
                            gemm<F>,
                            any_depthwise<F>,
                            planar<F>,
                            finish_rows<typename F::Sum>,
                            prefetch_place<typename F::Epilogue>};
  ((kernels.winograd[WinogradTiles] = {Winograd<WinogradTiles, F::kInteger>::template filter<typename F::Real>,
                                       Winograd<WinogradTiles, F::kInteger>::template input<F>,
                                       Winograd<WinogradTiles, F::kInteger>::template output<F>}),
   ...);
  return kernels;
}

template <class T>
constexpr PoolKernels<T> pool_kernels() {
  return {max_pool_pixels<T>, max_pool_planes<T>};
}

template <class T>
constexpr FloatKernels<T> float_kernels() {
  return {product_kernels<FloatFormat<T>>(std::make_integer_sequence<int, kWinogradTileCount>{}),
          narrow_products<T>,
          row_products<T>,
          row_dots<T>,
          find_outliers<T>,
          pool_kernels<T>(),
          three_body<T, int32_t>,
          three_body<T, int64_t>,
          peak_loop<T>};
}

template <class Float>
constexpr PairedKernels paired_kernels() {
  if constexpr (kLanes<Float> == 16) {
    return {pair_rows, gemm<FloatFormat<Float>, PairedProducts>};
  } else {
    return {};
  }
}

// A template, so that a VNNI target, which borrows these from its base, compiles none of them.
template <class Float = float, class Double = double, class Byte = uint8_t>
constexpr CommonKernels common_kernels() {
  return {
      float_kernels<Float>(),
      float_kernels<Double>(),
      {normalize_rows, channel_moments, centre_channels, softmax_rows,      softmax_columns,  weigh_scores, elementwise,
       activate_rows,  widen_rows,      matvec_by_dots,  matvec_by_columns, rotate_and_round, scale_sums,   stretch_row,
       blend_rows,     recurrent_cell,  round_rows,      round_columns,     weigh_rows,       are_finite},
      paired_kernels<Float>(),
      pool_kernels<std::make_signed_t<Byte>>(),
      pool_kernels<Byte>(),
      kLanes<Float> >= 8 ? sparse_gemm<kPanelVectors, Float> : nullptr,
      window_dots,
      average_pool<Float>,
      average_pool<Byte>,
      finish_rows<Float>,
      finish_rows<Byte>,
      transpose_matrix<Byte>,
      transpose_matrix<Float>,
      transpose_matrix<Double>};
}

template <class Packed = ByteQuads, class Scaled = Rounded, class Widened = Int16Pairs,
          class Saturating = SaturatingQuads, class Grouped = ByteGroups>
constexpr IntegerKernels integer_kernels() {
  IntegerKernels kernels{product_kernels<Int16Pairs>(std::integer_sequence<int, kSmallTile, kLargeIntegerTile>{}),
                         {},
                         {},
                         gemm<Rounded>,
                         {},
                         int8_matvec,
                         kQuadDot == QuadDot::signed_bytes};
  if constexpr (kQuadDot == QuadDot::saturating) {
    kernels.saturating = {{kLanes<int32_t>, kPanelVectors, gemm<Saturating>},
                          find_large_quads<Saturating>,
                          start_with_losses<Saturating>,
                          {kLanes<int32_t>, kPanelVectors, gemm<Grouped>},
                          fit_short_sums<Sums<Saturating>>};
  }
  if constexpr (is_exact(kQuadDot)) kernels.quads = product_kernels<Packed>(std::integer_sequence<int>{});
  if constexpr (is_exact(kQuadDot) && kLanes<float> == 16)
    kernels.paired = {gemm<Scaled, PairedProducts>, gemm<Widened, PairedProducts>, paired_row_terms};
  return kernels;
}

}  // namespace torch_ext::TORCH_EXT_TARGET
