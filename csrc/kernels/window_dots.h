// A product with so few columns that they would leave most of a vector empty. The lanes are adjacent inputs instead,
// and are added up at the end.
#pragma once

#include "kernels/access.h"
#include "kernels/jobs.h"
#include "kernels/tile.h"
#include "simd/shuffle.h"

namespace torch_ext::TORCH_EXT_TARGET {

// Adds up each Width adjacent lanes of the vectors, and stores the sums one after the other, as whole vectors.
template <int Width, int Count>
inline void store_lane_sums(const Floats (&values)[Count], float* to) {
  if constexpr (Width == 1) {
    unroll<Count>([&](int i) { store(to + i * kLanes<float>, values[i]); });
  } else {
    Floats halved[(Count + 1) / 2];
    unroll<(Count + 1) / 2>([&](int i) {
      const Floats a = values[2 * i];
      const Floats b = values[smaller(2 * i + 1, Count - 1)];
      halved[i] = even_lanes(a, b) + odd_lanes(a, b);
    });
    store_lane_sums<Width / 2>(halved, to);
  }
}

template <int Cols>
[[gnu::flatten, gnu::noinline]] void window_dots_tiles(const GemmJob<Float32>& shared) {
  constexpr int kRows = smaller(kDotsRows, (kRegisters - Cols - 1) / Cols);
  const GemmJob<Float32> job = shared;
  for (int64_t first = 0; first < job.rows; first += kRows) {
    const float* rows[kRows];
    unroll<kRows>([&](int row) { rows[row] = job.input + job.input_rows[smaller(first + row, job.rows - 1)]; });
    Floats sums[kRows * Cols] = {};
    const float* weights = job.weights;
    for (int64_t run = 0; run < job.run_count; ++run) {
      along(job.run_length, [&, start = job.runs[run]](auto access, int64_t k) {
        Floats columns[Cols];
        unroll<Cols>([&](int col) { columns[col] = in_register(load<Floats>(weights + col * kLanes<float>)); });
        unroll<kRows>([&](int row) {
          const Floats x = in_register(read(access, rows[row] + start + k));
          unroll<Cols>([&](int col) { sums[row * Cols + col] = add_product(sums[row * Cols + col], x, columns[col]); });
        });
        weights += Cols * kLanes<float>;
      });
    }
    store_lane_sums<kLanes<float>>(sums, job.sums + first * Cols);
  }
}

// The weights lie as [run][vector of inputs][column][lane]. Rows of sums adjoin, and need room for kDotsRows more and
// a vector. The epilogue is left to the caller.
inline void window_dots(const GemmJob<Float32>& job) {
  with_constant<kDotsColumns>(job.columns, [&](auto columns) { window_dots_tiles<decltype(columns)::value>(job); });
}

}  // namespace torch_ext::TORCH_EXT_TARGET
