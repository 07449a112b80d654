// The matrix product under direct convolution, Winograd and bmm.
#pragma once

#include "kernels/epilogue.h"

namespace torch_ext::TORCH_EXT_TARGET {

// Six rows of this many vectors leave registers for one row of weights and a broadcast.
inline constexpr int kPanelVectors = kRegisters / 8;

// Narrower tiles are taller, to hide the multiply's latency. Eight row pointers fill the scalar registers.
constexpr int tile_rows(int vectors) { return vectors == kPanelVectors ? 6 : 8; }

struct Prefetch {
  uintptr_t address;  // an integer, as it may pass the end of the weights
  int64_t step;
};

// Fetches the start of the next tile's rows. The hardware's prefetcher takes over from there.
template <class F>
inline void prefetch_rows(const GemmJob<F>& job, Range rows) {
  constexpr int64_t kLine = 64 / sizeof(typename F::Operand);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int64_t k = 0; k < smaller(job.run_length, 8 * kLine); k += kLine)
      prefetch(job.input + job.input_rows[row] + k);
  }
}

template <class F, int Rows, int Cols>
[[gnu::flatten, gnu::noinline]] void gemm_tile(const GemmJob<F>& job, int64_t first_row, Prefetch& upcoming) {
  using V = Sums<F>;
  constexpr int kWidth = kLanesOf<V>;
  const typename F::Operand* rows[Rows];
  unroll<Rows>([&](auto row) { rows[row] = job.input + job.input_rows[first_row + row]; });

  if (job.cold_input) prefetch_rows(job, {first_row + Rows, smaller(job.rows, first_row + int64_t{2} * Rows)});

  Tile<V, Rows, Cols> tile;
  tile.clear();
  const typename F::Weight* weights = job.weights;
  Prefetch next = upcoming;
  const int64_t* run = job.runs;
  do {
    int64_t k = *run;
    const int64_t end = k + job.run_length;
    do {
      V panel_row[Cols];
      unroll<Cols>([&](auto col) { panel_row[col] = load<V>(weights + col * kWidth * F::kUnit); });
      prefetch<Fetch::far>(bits_as<const void*>(next.address));
      unroll<Rows>([&](auto row) {
        const V x = broadcast_unit<F>(rows[row] + k);
        unroll<Cols>([&](auto col) { tile.at[row][col] = accumulate<F>(tile.at[row][col], x, panel_row[col]); });
      });
      weights += job.weight_stride;
      next.address += next.step;
      k += F::kUnit;
    } while (k != end);
  } while (++run != job.runs + job.run_count);
  upcoming.address = next.address;

  const auto sums_at = [sums = job.sums, stride = job.sums_stride, first_row](int row, int col) {
    return sums + (first_row + row) * stride + col * kWidth;
  };
  if (job.add_sums) tile.each([&](V& sum, auto row, auto col) { sum += load<V>(sums_at(row, col)); });
  if (job.epilogue == nullptr) return tile.each([&](V& sum, auto row, auto col) { store(sums_at(row, col), sum); });
  finish(tile, *job.epilogue, {job.output_rows + first_row, Rows, job.channel, job.columns});
}

template <class F>
void gemm(const GemmJob<F>& job) {
  with_constant<kPanelVectors>(ceil_div(job.columns, kLanes<typename F::Sum>), [&](auto vectors) {
    constexpr int kCols = decltype(vectors)::value;
    constexpr int kRows = tile_rows(kCols);
    // Tiles of nearly equal height: a last tile of one row would wait on every multiply.
    const int64_t tiles = ceil_div(job.rows, kRows);
    const int64_t height = job.rows / tiles;
    const int64_t taller = job.rows % tiles;
    // The tiles share the fetching of the next weights, a cache line per step at most.
    Prefetch upcoming{bits_as<uintptr_t>(job.weights), 0};
    if (job.upcoming != nullptr) {
      upcoming = {bits_as<uintptr_t>(job.upcoming), smaller(64, ceil_div(kCols * kVectorBytes, tiles))};
    }
    for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
      const int64_t rows = height + (tile < taller ? 1 : 0);
      with_constant<kRows>(rows, [&](auto count) { gemm_tile<F, decltype(count)::value, kCols>(job, row, upcoming); });
      row += rows;
    }
  });
}

}  // namespace torch_ext::TORCH_EXT_TARGET
