// Batches of products of one row with a matrix, which is read once, where it lies.
#pragma once

#include "kernels/access.h"
#include "kernels/jobs.h"
#include "kernels/tile.h"

namespace torch_ext::TORCH_EXT_TARGET {

inline constexpr int kRowVectors = 8;  // enough independent sums to hide the multiply's latency

template <class T, int Cols>
[[gnu::flatten, gnu::noinline]] void row_tile(const Product<T>& shared, int64_t item, Range columns) {
  using V = Vec<T>;
  constexpr int64_t kChunk = 256;  // bounds the rounding error of a long sum
  const Product<T> p = shared;
  const RowAccess<Cols, PartialVector> access{{columns.size() - (Cols - 1) * kLanes<T>}};
  const T* const a = p.a.data + item * p.a.batch_stride;
  const T* const b = p.b.data + item * p.b.batch_stride + columns.begin;
  T* const c = p.c.data + item * p.c.batch_stride + columns.begin;
  V totals[Cols] = {};
  for (int64_t k = 0; k < p.depth;) {
    V sums[Cols] = {};
    for (const int64_t end = smaller(p.depth, k + kChunk); k < end; ++k) {
      const V x = splat<V>(a[k * p.a.column_stride]);
      unroll<Cols>(
          [&](int col) { sums[col] = fma(x, access.template read<V>(b + k * p.b.row_stride, col), sums[col]); });
    }
    unroll<Cols>([&](int col) { totals[col] += sums[col]; });
  }
  unroll<Cols>([&](int col) {
    const V y = totals[col] * p.alpha;
    access.write(c, col, p.beta != 0 ? y + access.template read<V>(c, col) * p.beta : y);
  });
}

template <class T>
void row_products(const Product<T>& product) {
  for (int64_t item = 0; item < product.batch; ++item) {
    for (int64_t first = 0; first < product.columns; first += kRowVectors * kLanes<T>) {
      const Range columns{first, smaller(product.columns, first + kRowVectors * kLanes<T>)};
      with_constant<kRowVectors>(ceil_div(columns.size(), kLanes<T>),
                                 [&](auto vectors) { row_tile<T, decltype(vectors)::value>(product, item, columns); });
    }
  }
}

}  // namespace torch_ext::TORCH_EXT_TARGET
