// The matrix product under direct convolution, Winograd and bmm.
#pragma once

#include "kernels/epilogue.h"
#include "kernels/narrow_tile.h"
#include "kernels/short_sums.h"

namespace torch_ext::TORCH_EXT_TARGET {

// Narrower tiles are taller, to hide the multiply's latency. Eight row pointers fill the scalar registers.
constexpr int tile_rows(int vectors) { return vectors == kPanelVectors ? 6 : 8; }

// With 16 registers, counting is a fifth of a step's instructions. That shows where two threads share a core's
// decoder, as the virtual cores of a cloud do. Only the common tiles pay for the longer code.
constexpr int unrolled_steps(int rows, int vectors) {
  return kRegisters == 16 && rows + 2 > tile_rows(vectors) ? 4 : 1;
}

// Cache lines of upcoming weights that a step fetches. With one, three tiles would leave a quarter of a wide panel out.
constexpr int fetched_lines(int vectors) { return vectors * kVectorBytes > 3 * 64 ? 2 : 1; }

struct Prefetch {
  uintptr_t address;  // an integer, as it may pass the end of the weights
  int64_t step;
};

// Fetches the start of the next tile's rows. The hardware's prefetcher takes over from there.
template <class F>
inline void prefetch_rows(const GemmJob<F>& job, Range rows) {
  constexpr int64_t kLine = 64 / sizeof(typename F::KernelInput);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int64_t k = 0; k < smaller(job.run_length, 8 * kLine); k += kLine)
      prefetch(job.input + job.input_rows[row] + k);
  }
}

template <class F, class V, int Rows, int Cols>
inline void add_sums(Tile<V, Rows, Cols>& tile, const GemmJob<F>& job, int64_t first) {
  tile.each([sums = job.sums, stride = job.sums_stride, first](V& sum, int row, int col) {
    sum += load<V>(sums + (first + row) * stride + col * kLanesOf<V>);
  });
}

template <class F, class V, int Rows, int Cols>
inline void store_sums(Tile<V, Rows, Cols>& tile, const GemmJob<F>& job, int64_t first) {
  tile.each([sums = job.sums, stride = job.sums_stride, first](V& sum, int row, int col) {
    store(sums + (first + row) * stride + col * kLanesOf<V>, sum);
  });
}

// Adds the product of one run, which starts at `k` in each row, to the tile. `weights` moves past it.
template <class F, int Rows, int Cols>
inline void accumulate_run(Tile<Products<F>, Rows, Cols>& tile, const GemmJob<F>& job,
                           const typename F::KernelInput* const (&rows)[Rows], int64_t k,
                           const typename F::Weight*& weights, Prefetch& next) {
  using V = Products<F>;
  constexpr int kVectorWeights = kLanesOf<V> * F::kUnit;
  const auto step = [&](int64_t at, const typename F::Weight* from) {
    V panel_row[Cols];
    unroll<Cols>([&](int col) { panel_row[col] = load_for_units<F>(from + col * kVectorWeights); });
    unroll<Rows>([&](int row) {
      const V x = load_unit<V>(rows[row] + at);
      if constexpr (F::kUnit == 2 && Cols == 2 && kQuadDot == QuadDot::saturating) {
        V first = tile.at[row][0], second = tile.at[row][1];  // references into the tile would keep it in memory
        add_pair_to_both(first, second, x, panel_row[0], panel_row[1]);
        tile.at[row][0] = first;
        tile.at[row][1] = second;
      } else {
        unroll<Cols>([&](int col) { tile.at[row][col] = accumulate_unit<F>(tile.at[row][col], x, panel_row[col]); });
      }
    });
  };

  // The unrolled loop needs packed weights, and fetches a line at every other step.
  constexpr int kSteps = unrolled_steps(Rows, Cols);
  const bool unrolled = kSteps > 1 && job.weight_stride == Cols * kVectorWeights && 2 * next.step <= 64;
  const int64_t run_end = k + job.run_length;
  for (const int64_t end = k + (unrolled ? job.run_length & -(kSteps * F::kUnit) : 0); k != end;
       k += kSteps * F::kUnit) {
    unroll<kSteps>([&](int i) {
      if (i % 2 == 0) prefetch<Fetch::far>(bits_as<const void*>(next.address), i * next.step);
      step(k + i * F::kUnit, weights + i * Cols * kVectorWeights);
    });
    weights += kSteps * Cols * kVectorWeights;
    next.address += kSteps * next.step;
  }
  for (; k != run_end; k += F::kUnit) {
    unroll<fetched_lines(Cols)>([&](int i) { prefetch<Fetch::far>(bits_as<const void*>(next.address), i * 64); });
    step(k, weights);
    weights += job.weight_stride;
    next.address += next.step;
  }
}

// How a tile multiplies. paired_gemm.h has the other way.
struct PlainProducts {
  static constexpr int rows(int vectors) { return tile_rows(vectors); }
  static void start(auto& tile, const auto&, int64_t) { tile.clear(); }
  static void add_run(auto&... operands) { accumulate_run(operands...); }
};

// Makes the tile the product of Rows rows, from `first` on, plus the job's earlier sums if it has any.
template <class Method, class F, int Rows, int Cols>
inline void multiply_rows(Tile<Sums<F>, Rows, Cols>& tile, const GemmJob<F>& job, int64_t first, Prefetch& next) {
  const typename F::KernelInput* rows[Rows];
  unroll<Rows>([&](int row) { rows[row] = job.input + job.input_rows[first + row]; });
  const typename F::Weight* weights = job.weights;
  const int64_t* run = job.runs;
  constexpr bool kTakesTwoUnits = std::is_same_v<Method, PlainProducts> && kBroadcastsTwoUnits<F, Cols>;
  if constexpr (std::is_same_v<F, Rounded>) {
    while (true) {
      const int16_t* const column_steps = weights;
      weights += F::kLeadingUnits * job.weight_stride;
      Tile<Ints, Rows, Cols> whole;
      if constexpr (kTakesTwoUnits) {
        multiply_two_units(whole, job, rows, run, 1, weights);
      } else {
        whole.clear();
        Method::add_run(whole, job, rows, *run, weights, next);
      }
      // One step after the other, since their product may leave float32's range.
      tile.each([&](Floats& sum, int row, int col) {
        sum = convert<Floats>(whole.at[row][col]) * load<Floats>(column_steps + col * kLanes<int16_t>) *
              load<float>(rows[row] + *run + F::kStep);
      });
      if (job.add_sums || run != job.runs) add_sums(tile, job, first);
      if (++run == job.runs + job.run_count) return;
      store_sums(tile, job, first);
    }
  } else if constexpr (std::is_same_v<F, ByteGroups>) {
    multiply_groups(tile, job, rows, next);
  } else if constexpr (kTakesTwoUnits) {
    multiply_two_units(tile, job, rows, run, job.run_count, weights);
    if (job.add_sums) add_sums(tile, job, first);
  } else {
    Method::start(tile, job, first);
    do {
      Method::add_run(tile, job, rows, *run, weights, next);
    } while (++run != job.runs + job.run_count);
    if (job.add_sums) add_sums(tile, job, first);
  }
}

// Takes `rows` through tiles of one shape.
template <class F, class Method, int Rows, int Cols>
[[gnu::flatten, gnu::noinline]] void gemm_tiles(const GemmJob<F>& job, Range rows, Prefetch& upcoming) {
  Prefetch next = upcoming;
  for (int64_t first = rows.begin; first < rows.end; first += Rows) {
    if (job.cold_input) prefetch_rows(job, {first + Rows, smaller(job.rows, first + int64_t{2} * Rows)});
    if (job.cold_output) prefetch_place(*job.epilogue, {job.output_rows + first, Rows, job.channel, job.columns});
    Tile<Sums<F>, Rows, Cols> tile;
    multiply_rows<Method>(tile, job, first, next);
    if (job.epilogue == nullptr) {
      store_sums(tile, job, first);
    } else {
      finish(tile, *job.epilogue, {job.output_rows + first, Rows, job.channel, job.columns});
    }
  }
  upcoming = next;
}

template <class F, class Method = PlainProducts>
void gemm(const GemmJob<F>& job) {
  with_constant<kPanelVectors>(ceil_div(job.columns, kLanes<typename F::Sum>), [&](auto vectors) {
    constexpr int kCols = decltype(vectors)::value;
    constexpr int kRows = Method::rows(kCols);
    // Tiles of nearly equal height: a last tile of one row would wait on every multiply.
    const int64_t tiles = ceil_div(job.rows, kRows);
    const int64_t height = job.rows / tiles;
    const int64_t taller_rows = job.rows % tiles * (height + 1);
    // The tiles share the fetching of the next weights.
    Prefetch upcoming{bits_as<uintptr_t>(job.weights), 0};
    if (job.upcoming != nullptr) {
      upcoming = {bits_as<uintptr_t>(job.upcoming),
                  smaller(64 * fetched_lines(kCols), ceil_div(kCols * kVectorBytes, tiles))};
    }
    const auto run = [&](int64_t tile_height, Range rows) {
      with_constant<kRows>(
          tile_height, [&](auto count) { gemm_tiles<F, Method, decltype(count)::value, kCols>(job, rows, upcoming); });
    };
    if (taller_rows > 0) run(height + 1, {0, taller_rows});
    run(height, {taller_rows, job.rows});
  });
}

}  // namespace torch_ext::TORCH_EXT_TARGET
