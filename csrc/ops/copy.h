#pragma once

#include <cstdlib>
#include <cstring>
#include <utility>

#include "ops/context.h"

namespace torch_ext {

template <class T>
struct Strided {
  T* data;
  int64_t row_stride;
  int64_t column_stride;

  Strided transposed() const { return {data, column_stride, row_stride}; }
};

template <class T>
void transpose(const Context& context, const TransposeJob& job) {
  const CommonKernels& kernels = *context.target->common;
  (sizeof(T) == 1 ? kernels.transpose_1 : sizeof(T) == 4 ? kernels.transpose_4 : kernels.transpose_8)(job);
}

// A call of memcpy costs more than a short row does.
inline void copy_rows(const std::byte* from, int64_t from_stride, std::byte* to, int64_t to_stride, int64_t rows,
                      int64_t bytes) {
  constexpr int64_t kPiece = 16, kLongestShortRow = 128;
  for (int64_t r = 0; r < rows; ++r, from += from_stride, to += to_stride) {
    if (bytes < kPiece || bytes > kLongestShortRow) {
      std::memcpy(to, from, bytes);
      continue;
    }
    for (int64_t at = 0; at < bytes; at += kPiece) {
      const int64_t start = smaller(at, bytes - kPiece);
      std::memcpy(to + start, from + start, kPiece);
    }
  }
}

// Copies a matrix between any two layouts, with vectors wherever each side has adjacent elements.
template <class T>
void copy_matrix(const Context& context, Strided<const T> from, Strided<T> to, int64_t rows, int64_t columns) {
  if (rows <= 0 || columns <= 0) return;
  if (columns == 1 || (rows > 1 && from.column_stride != 1 && from.row_stride == 1)) {
    from = from.transposed();
    to = to.transposed();
    std::swap(rows, columns);
  }
  if (from.column_stride == 1 && to.column_stride == 1) {
    if (from.row_stride == columns && to.row_stride == columns) columns *= std::exchange(rows, 1);
    copy_rows(reinterpret_cast<const std::byte*>(from.data), from.row_stride * int64_t{sizeof(T)},
              reinterpret_cast<std::byte*>(to.data), to.row_stride * int64_t{sizeof(T)}, rows,
              columns * int64_t{sizeof(T)});
  } else if (sizeof(T) != 2 && from.column_stride == 1 && to.row_stride == 1 && rows > 1) {
    transpose<T>(context, {from.data, from.row_stride, to.data, to.column_stride, rows, columns});
  } else {
    // The inner loop takes the shorter steps.
    const auto step = [](int64_t a, int64_t b) { return larger(std::abs(a), std::abs(b)); };
    if (rows > 1 && step(from.row_stride, to.row_stride) < step(from.column_stride, to.column_stride)) {
      from = from.transposed();
      to = to.transposed();
      std::swap(rows, columns);
    }
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t c = 0; c < columns; ++c) {
        std::memcpy(to.data + r * to.row_stride + c * to.column_stride,
                    from.data + r * from.row_stride + c * from.column_stride, sizeof(T));
      }
    }
  }
}

// Copies a block of pixels between any two layouts.
template <class T>
void copy_pixels(const Context& context, const T* from, const Layout& from_layout, T* to, const Layout& to_layout,
                 Extents extents, int64_t channels) {
  // Rows that follow each other on both sides are one long row, which fills more vectors.
  const auto rows_adjoin = [&](const Layout& layout) {
    return layout.strides[kHeight] == extents[kWidth] * layout.strides[kWidth];
  };
  if (rows_adjoin(from_layout) && rows_adjoin(to_layout)) extents[kWidth] *= std::exchange(extents[kHeight], 1);
  for_each_row(extents, [&](const Extents& row) {
    copy_matrix<T>(
        context, {from + offset_of(row, from_layout.strides), from_layout.strides[kWidth], from_layout.channel_stride},
        {to + offset_of(row, to_layout.strides), to_layout.strides[kWidth], to_layout.channel_stride}, extents[kWidth],
        channels);
  });
}

}  // namespace torch_ext
