// Batches of products whose rows fit one vector. The batch loop is inside, as a call would cost more than a product.
#pragma once

#include "kernels/jobs.h"
#include "kernels/tile.h"

namespace torch_ext::TORCH_EXT_TARGET {

inline constexpr int kNarrowRows = 8;  // enough independent sums to hide the multiply's latency

template <class V, int Rows, bool Whole>
[[gnu::flatten, gnu::noinline]] void narrow_tiles(const Product<Element<V>>& shared, int64_t first_row,
                                                  int64_t end_row) {
  using T = Element<V>;
  const Product<T> p = shared;
  const auto read = [&](const T* from) { return Whole ? load<V>(from) : load_first<V>(from, p.columns); };
  for (int64_t item = 0; item < p.batch; ++item) {
    for (int64_t top = first_row; top < end_row; top += Rows) {
      const T* a = p.a.data + item * p.a.batch_stride + top * p.a.row_stride;
      const T* b = p.b.data + item * p.b.batch_stride;
      T* c = p.c.data + item * p.c.batch_stride + top * p.c.row_stride;
      Tile<V, Rows, 1> tile;
      tile.clear();
      for (int64_t k = 0; k < p.depth; ++k, a += p.a.column_stride, b += p.b.row_stride) {
        const V b_row = read(b);
        tile.each([&](V& sum, auto row, auto) { sum = fma(splat<V>(a[row * p.a.row_stride]), b_row, sum); });
      }
      if (p.alpha != 1) tile.each([&](V& sum, auto, auto) { sum *= p.alpha; });
      if (p.beta != 0) tile.each([&](V& sum, auto row, auto) { sum += read(c + row * p.c.row_stride) * p.beta; });
      tile.each([&](V& sum, auto row, auto) {
        if constexpr (Whole) {
          store(c + row * p.c.row_stride, sum);
        } else {
          store_first(c + row * p.c.row_stride, sum, p.columns);
        }
      });
    }
  }
}

template <class T, int Bytes = kVectorBytes>
void narrow_products(const Product<T>& product) {
  using V = VecOf<T, Bytes / sizeof(T)>;
  if constexpr (Bytes > 16) {
    if (2 * product.columns <= kLanesOf<V>) return narrow_products<T, Bytes / 2>(product);
  }
  const auto run = [&](auto rows, int64_t begin, int64_t end) {
    constexpr int kRows = decltype(rows)::value;
    if (product.columns == kLanesOf<V>) return narrow_tiles<V, kRows, true>(product, begin, end);
    narrow_tiles<V, kRows, false>(product, begin, end);
  };
  int64_t done = product.rows / kNarrowRows * kNarrowRows;
  if (done > 0) run(std::integral_constant<int, kNarrowRows>{}, 0, done);
  while (done < product.rows) {
    with_constant<kNarrowRows / 2>(product.rows - done, [&](auto rows) {
      run(rows, done, done + rows);
      done += rows;
    });
  }
}

}  // namespace torch_ext::TORCH_EXT_TARGET
