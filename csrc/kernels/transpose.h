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

// Of vector `Index` among the three that some pixels fill. The first shuffle takes two planes, and the second adds the
// last.
template <int Lanes, int Index>
constexpr int of_two_planes(int lane) {
  const int element = Index * Lanes + lane;
  return element / 3 + (element % 3 == 1 ? Lanes : 0);
}
template <int Lanes, int Index>
constexpr int with_third_plane(int lane) {
  const int element = Index * Lanes + lane;
  return element % 3 == 2 ? Lanes + element / 3 : lane;
}

// Three planes of an image become pixels. The last vector overlaps the one before it.
template <class V>
[[gnu::flatten, gnu::noinline]] void interleave_three(const TransposeJob& shared) {
  using T = Element<V>;
  constexpr int kWidth = kLanesOf<V>;
  const TransposeJob job = shared;
  for (int64_t done = 0; done < job.columns; done += kWidth) {
    const int64_t first = smaller(done, job.columns - kWidth);
    const auto plane = [&](int row) {
      return load<V>(static_cast<const T*>(job.from) + row * job.from_stride + first);
    };
    const V a = plane(0), b = plane(1), c = plane(2);
    each_constant<3>([&](auto index) {
      constexpr int kIndex = decltype(index)::value;
      store(static_cast<T*>(job.to) + 3 * first + kIndex * kWidth,
            shuffle<with_third_plane<kWidth, kIndex>>(shuffle<of_two_planes<kWidth, kIndex>>(a, b), c));
    });
  }
}

// Takes the widest square that the shorter side fills by more than half.
template <class T, int Bytes = sizeof(T) == 1 ? 16 : kVectorBytes>
void transpose_matrix(const TransposeJob& job) {
  using V = VecOf<T, Bytes / sizeof(T)>;
  if (job.rows == 3 && job.to_stride == 3 && job.to_rows == nullptr && job.columns >= kLanesOf<V>)
    return interleave_three<V>(job);
  const int64_t side = smaller(job.rows, job.columns);
  if (side >= kLanesOf<V>) return transpose_squares<V, true>(job);
  if constexpr (Bytes > 16) {
    if (2 * side <= kLanesOf<V>) return transpose_matrix<T, Bytes / 2>(job);
  }
  transpose_squares<V, false>(job);
}

}  // namespace torch_ext::TORCH_EXT_TARGET
