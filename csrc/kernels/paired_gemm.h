// Winograd's inner product (1968): (a0 + w1)(a1 + w0) is a0 w0 + a1 w1, plus a term of the row alone and one of the
// column alone. A CPU whose adders are apart from its multipliers makes such a pair and one plain product in the time
// of two multiplies.
#pragma once

#include "kernels/gemm.h"
#include "simd/shuffle.h"

namespace torch_ext::TORCH_EXT_TARGET {

// Walks one run of a tile's rows, and of packed weights. A step is one unit of depth.
template <class F, int Rows, int Cols>
struct PairedWalk {
  using V = Products<F>;
  static constexpr int kVectorWeights = kLanesOf<V> * F::kUnit;

  Tile<V, Rows, Cols>& tile;
  const typename F::KernelInput* const (&rows)[Rows];
  int64_t k;
  const typename F::Weight*& weights;
  Prefetch& next;

  void single(int step) const {
    V w[Cols];
    unroll<Cols>([&](int col) { w[col] = weight(step, col); });
    unroll<Rows>([&](int row) {
      const V a = input(step, row);
      unroll<Cols>([&](int col) { tile.at[row][col] = add_in_order(tile.at[row][col], a, w[col]); });
    });
  }

  // This step and the next. The negated form, (a0 - w1)(w0 - a1), has terms of the other sign.
  template <bool Negated = false>
  void pair(int step) const {
    using Operands = Vec<typename F::KernelInput>;
    Operands w[2][Cols];
    unroll<2 * Cols>([&](int i) { w[i % 2][i / 2] = bits_as<Operands>(weight(step + i % 2, i / 2)); });
    unroll<Rows>([&](int row) {
      const auto a0 = bits_as<Operands>(input(step, row));
      const auto a1 = bits_as<Operands>(input(step + 1, row));
      unroll<Cols>([&](int col) {
        tile.at[row][col] = add_in_order(tile.at[row][col], bits_as<V>(Negated ? a0 - w[1][col] : a0 + w[1][col]),
                                         bits_as<V>(Negated ? w[0][col] - a1 : a1 + w[0][col]));
      });
    });
  }

  // Calls body() for each Steps steps that lie before `end`.
  template <int Steps>
  void repeat(int64_t end, auto body) {
    for (; k + Steps * F::kUnit <= end; k += Steps * F::kUnit) {
      unroll<Steps>([&](int i) { prefetch<Fetch::far>(bits_as<const void*>(next.address), i * next.step); });
      body();
      weights += Steps * Cols * kVectorWeights;
      next.address += Steps * next.step;
    }
  }

 private:
  V input(int step, int row) const { return in_register(load_unit<V>(rows[row] + k + step * F::kUnit)); }
  V weight(int step, int col) const {
    constexpr int kAhead = 12;  // steps; pairs use up weights faster than the hardware fetches them from L2
    prefetch(weights, ((step + kAhead) * Cols + col) * kVectorBytes);
    return in_register(load<V>(weights + (step * Cols + col) * kVectorWeights));
  }
};

// In the place of PlainProducts.
struct PairedProducts {
  // A pair takes two rows of weights, two inputs and two factors.
  static constexpr int rows(int vectors) { return vectors <= 2 ? tile_rows(vectors) : (kRegisters - 4) / vectors - 2; }

  template <class F, int Rows, int Cols>
  static void start(Tile<Sums<F>, Rows, Cols>& tile, const GemmJob<F>& job, int64_t first) {
    tile.clear();
    if (F::kInteger && !job.add_sums) {
      tile.each([&](Sums<F>& sum, int row, int col) {
        sum = -load<Sums<F>>(job.column_terms + col * kLanes<float>) - job.row_terms[first + row];
      });
    }
  }

  // The signs alternate, so that an offset of the inputs does not pile up in the sums.
  template <int Rows, int Cols>
  static void add_run(Tile<Floats, Rows, Cols>& tile, const GemmJob<Float32>& job, const float* const (&rows)[Rows],
                      int64_t k, const float*& weights, Prefetch& next) {
    const int64_t end = k + job.run_length;
    PairedWalk<Float32, Rows, Cols> walk{tile, rows, k, weights, next};
    walk.template repeat<FloatPairs::kPeriod>(end, [&] {
      walk.pair(0);
      walk.single(2);
      walk.template pair<true>(3);
      walk.single(5);
    });
    walk.template repeat<1>(end, [&] { walk.single(0); });
    if (job.epilogue != nullptr) {
      tile.each([&](Floats& sum, int row, int col) {
        sum -= load<Floats>(job.column_terms + col * kLanes<float>) + rows[row][FloatPairs::kTerm - job.depth_before];
      });
    }
    tile.each([&](Floats& sum, int row, int) { sum *= rows[row][FloatPairs::kStep - job.depth_before]; });
  }

  // Sums may wrap around, and the terms wrap them back. So the result is the plain one, bit for bit.
  template <int Rows, int Cols>
  static void add_run(Tile<Ints, Rows, Cols>& tile, const GemmJob<Rounded>& job, const int16_t* const (&rows)[Rows],
                      int64_t k, const int16_t*& weights, Prefetch& next) {
    const int64_t end = k + job.run_length;
    PairedWalk<Rounded, Rows, Cols> walk{tile, rows, k, weights, next};
    // A mask, since GCC spills accumulators around a branch.
    int32_t pairs = -1;
    unroll<Rows>([&](int row) { pairs &= load<int32_t>(rows[row] + k + Rounded::kFits); });
    tile.each([&](Ints& sum, int row, int col) {
      sum = (load<Ints>(weights + (col - Cols) * kLanes<int16_t>) & pairs) +
            (load<int32_t>(rows[row] + k + Rounded::kTerm) & pairs);
    });
    const int64_t pairs_end = pairs != 0 ? end : k;
    add_periods(walk, pairs_end);
    walk.template repeat<2>(pairs_end, [&] { walk.pair(0); });
    walk.template repeat<1>(end, [&] { walk.single(0); });
  }

  // Likewise. The caller knows that the sum of an input and a weight fits int16.
  template <int Rows, int Cols>
  static void add_run(Tile<Ints, Rows, Cols>& tile, const GemmJob<Int16Pairs>& job, const int16_t* const (&rows)[Rows],
                      int64_t k, const int16_t*& weights, Prefetch& next) {
    PairedWalk<Int16Pairs, Rows, Cols> walk{tile, rows, k, weights, next};
    add_periods(walk, k + job.run_length);
    walk.template repeat<1>(k + job.run_length, [&] { walk.single(0); });
  }

 private:
  static void add_periods(auto& walk, int64_t end) {
    walk.template repeat<kPairPeriod>(end, [&] {
      walk.pair(0);
      walk.single(2);
      walk.single(3);
    });
  }
};

// The term of each row of a job that has one run. It writes whole vectors.
[[gnu::flatten]] inline void paired_row_terms(const GemmJob<Int16Pairs>& job, int32_t* terms) {
  constexpr int kRows = smaller(8, kLanes<int32_t>);  // share the sums across lanes
  const int64_t units = job.run_length / Int16Pairs::kUnit / kPairPeriod * kPairPeriod;
  for (int64_t first = 0; first < job.rows; first += kRows) {
    const int16_t* rows[kRows];
    unroll<kRows>([&](int row) { rows[row] = job.input + job.input_rows[smaller(first + row, job.rows - 1)]; });
    Ints sums[kRows] = {};
    along(units, [&](auto access, int64_t unit) {
      unroll<kRows>([&](int row) {
        const Ints own = access.template read<Ints>(rows[row] + unit * Int16Pairs::kUnit);
        sums[row] = dot_pairs(sums[row], own, bits_as<Ints>(bits_as<Vec<uint64_t>>(own) >> 32));
      });
    });
    unroll<kRows>([&](int row) { sums[row] &= lane_indices<Ints>() % kPairPeriod == 0; });
    store(terms + first, lane_sums(sums));
  }
}

}  // namespace torch_ext::TORCH_EXT_TARGET
