#pragma once

#include "kernels/jobs.h"
#include "simd/shuffle.h"

namespace torch_ext::TORCH_EXT_TARGET {

template <class V, bool Whole>
[[gnu::flatten, gnu::noinline]] void transpose_squares(const TransposeJob& shared) {
  using T = Element<V>;
  constexpr int kSide = kLanesOf<V>;
  const TransposeJob job = shared;
  const int64_t height = Whole ? kSide : smaller(kSide, job.rows);
  const int64_t width = Whole ? kSide : smaller(kSide, job.columns);
  const auto square = [&](int64_t row, int64_t column) {
    // The last square along an axis overlaps the one before it.
    row = smaller(row, job.rows - height);
    column = smaller(column, job.columns - width);
    const T* from = static_cast<const T*>(job.from) + row * job.from_stride + column;

    V block[kSide];
    unroll<kSide>([&](auto i) {
      block[i] = Whole ? load<V>(from) : i < height ? load_first<V>(from, width) : V{};
      from += job.from_stride;
    });
    transpose(block);
    const auto write = [&](auto row_offset) {
      unroll<kSide>([&](int i) {
        if constexpr (Whole) {
          store(static_cast<T*>(job.to) + row + row_offset(column + i), block[i]);
        } else if (i < width) {
          store_first(static_cast<T*>(job.to) + row + row_offset(column + i), block[i], height);
        }
      });
    };
    if (job.to_rows != nullptr) return write([&](int64_t c) { return job.to_rows[c]; });
    write([&](int64_t c) { return c * job.to_stride; });
  };
  // Follow the side whose rows lie farther apart: it is the one that is not in cache.
  if (job.from_stride >= job.to_stride) {
    for (int64_t row = 0; row < job.rows; row += kSide)
      for (int64_t column = 0; column < job.columns; column += kSide) square(row, column);
  } else {
    for (int64_t column = 0; column < job.columns; column += kSide)
      for (int64_t row = 0; row < job.rows; row += kSide) square(row, column);
  }
}

// Three planes of an image become pixels. A vector's last lane is overwritten by the next pixel, so this stops
// short of the end, and gives the number of pixels done.
template <class T>
[[gnu::flatten]] int64_t interleave_three(const TransposeJob job) {
  using V = VecOf<T, 4>;
  int64_t done = 0;
  for (; done + 4 < job.columns; done += 4) {
    V block[4]{};
    unroll<3>([&](int row) { block[row] = load<V>(static_cast<const T*>(job.from) + row * job.from_stride + done); });
    transpose(block);
    unroll<4>([&](int pixel) { store(static_cast<T*>(job.to) + 3 * (done + pixel), block[pixel]); });
  }
  return done;
}

// Takes the widest square that the shorter side fills by more than half.
template <class T, int Bytes = sizeof(T) == 1 ? 16 : kVectorBytes>
void transpose_matrix(const TransposeJob& job) {
  using V = VecOf<T, Bytes / sizeof(T)>;
  const int64_t side = smaller(job.rows, job.columns);
  if (side >= kLanesOf<V>) return transpose_squares<V, true>(job);
  if constexpr (Bytes > 16) {
    if (2 * side <= kLanesOf<V>) return transpose_matrix<T, Bytes / 2>(job);
  }
  TransposeJob rest = job;
  if constexpr (kLanesOf<V> == 4) {
    if (job.rows == 3 && job.to_stride == 3 && job.to_rows == nullptr) {
      const int64_t done = interleave_three<T>(job);
      rest.from = static_cast<const T*>(job.from) + done;
      rest.to = static_cast<T*>(job.to) + 3 * done;
      rest.columns -= done;
    }
  }
  transpose_squares<V, false>(rest);
}

}  // namespace torch_ext::TORCH_EXT_TARGET
