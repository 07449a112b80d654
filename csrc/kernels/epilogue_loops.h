// What the float and the quantized epilogue share: how they reach the vectors of a tile, or of rows in memory.
#pragma once

#include "kernels/access.h"
#include "kernels/activation.h"
#include "kernels/jobs.h"
#include "kernels/tile.h"

namespace torch_ext::TORCH_EXT_TARGET {

template <class T>
inline int64_t output_row(const RowsJob<T>& job, int64_t row) {
  return job.output_rows != nullptr ? job.output_rows[row] : row * job.output_stride;
}

// Bytes are widened to int32.
template <class T>
inline auto read_input(auto access, const T* input) {
  if constexpr (sizeof(T) == 1) {
    return widen(access.template read<LaneBytes>(input));
  } else {
    return access.template read<Vec<T>>(input);
  }
}

// Calls visit(access, vector, output offset, channel) for each vector of the job.
template <class T, class Visit>
inline void each_vector(const RowsJob<T> job, Visit&& visit) {
  for (int64_t row = 0; row < job.rows; ++row) {
    const T* input = job.input + row * job.input_stride;
    const int64_t origin = output_row(job, row) + job.channel;
    along<T>(job.columns, [&](auto access, int64_t c) {
      visit(access, read_input(access, input + c), origin + c, job.channel + c);
    });
  }
}

template <Rounding R, class V, int Rows, int Cols>
inline void activate_spilled(Tile<V, Rows, Cols>& tile, const Activation& activation) {
  V spilled[Rows * Cols];
  tile.each([&](V& y, int row, int col) { spilled[row * Cols + col] = y; });
  activate_vectors<R>(spilled, Rows * Cols, activation);
  tile.each([&](V& y, int row, int col) { y = spilled[row * Cols + col]; });
}

}  // namespace torch_ext::TORCH_EXT_TARGET
