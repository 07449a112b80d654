// A few rows times a matrix of weights, which is read once, where it lies, and widened in registers. Memory bandwidth
// binds. No sum depends on how many rows or columns a job has.
#pragma once

#include "kernels/access.h"
#include "kernels/row_jobs.h"
#include "kernels/tile.h"
#include "simd/shuffle.h"

namespace torch_ext::TORCH_EXT_TARGET {

// The hardware's prefetcher stops at each page, and loses track of rows that are read side by side.
inline constexpr int64_t kMatvecLookAhead = 2;  // groups of rows of weights
inline constexpr int kMatvecGroup = 4;          // rows of weights that are read side by side

template <FloatType Type>
struct StoredFloats {
  using Element = std::conditional_t<Type == FloatType::float32, float, uint16_t>;

  static Floats read(auto access, const Element* from) {
    if constexpr (Type == FloatType::float32) return access.template read<Floats>(from);
    if constexpr (Type == FloatType::bfloat16) return from_bfloat16(access.template read<LaneHalves>(from));
    if constexpr (Type == FloatType::float16) return from_float16(access.template read<LaneHalves>(from));
  }
};

template <class Run>
inline void with_stored_floats(FloatType type, Run&& run) {
  switch (type) {
    case FloatType::float32:
      return run(StoredFloats<FloatType::float32>{});
    case FloatType::bfloat16:
      return run(StoredFloats<FloatType::bfloat16>{});
    case FloatType::float16:
      return run(StoredFloats<FloatType::float16>{});
  }
}

[[gnu::flatten]] inline void widen_rows(const WidenJob& shared) {
  const WidenJob job = shared;
  with_stored_floats(job.type, [&]<class Stored>(Stored) {
    for (int64_t row = 0; row < job.rows; ++row) {
      const auto* input = static_cast<const Stored::Element*>(job.input) + row * job.input_stride;
      float* const output = job.output + row * job.output_stride;
      along(job.columns, [&](auto access, int64_t c) { access.write(output + c, Stored::read(access, input + c)); });
    }
  });
}

// Calls visit(access, index) for each vector of a run of weights, and fetch(index) once for each cache line of them.
template <class Stored>
inline void along_weights(int64_t count, auto fetch, auto visit) {
  constexpr int kLine = 64 / sizeof(typename Stored::Element);
  int64_t index = 0;
  for (; index + kLine <= count; index += kLine) {
    fetch(index);
    unroll<kLine / kLanes<float>>([&](int i) { visit(WholeVector{}, index + i * kLanes<float>); });
  }
  along(count - index, [&](auto access, int64_t at) { visit(access, index + at); });
}

template <class Stored, int Rows, int Columns>
[[gnu::flatten, gnu::noinline]] void dots_tile(const MatvecJob& job, int64_t row, int64_t column) {
  using Weight = Stored::Element;
  const Weight* weights[Columns];
  unroll<Columns>([&](int c) {
    weights[c] = static_cast<const Weight*>(job.weights) + smaller(column + c, job.columns - 1) * job.weight_stride;
  });
  const float* inputs[Rows];
  unroll<Rows>([&](int r) { inputs[r] = job.input + (row + r) * job.input_stride; });
  const int64_t ahead = kMatvecLookAhead * kMatvecGroup * job.weight_stride * int64_t{sizeof(Weight)};
  Tile<Floats, Rows, Columns> tile;
  tile.clear();
  along_weights<Stored>(
      job.depth, [&](int64_t k) { unroll<Columns>([&](int c) { prefetch(weights[c] + k, ahead); }); },
      [&](auto access, int64_t k) {
        Floats widened[Columns];
        unroll<Columns>([&](int c) { widened[c] = Stored::read(access, weights[c] + k); });
        unroll<Rows>([&](int r) {
          const Floats x = read(access, inputs[r] + k);
          unroll<Columns>([&](int c) { tile.at[r][c] = add_product(tile.at[r][c], x, widened[c]); });
        });
      });
  unroll<Rows>([&](int r) {
    const Floats sums = lane_sums(tile.at[r]);
    __builtin_memcpy(job.sums + (row + r) * job.sums_stride + column, &sums, Columns * sizeof(float));
  });
}

inline void matvec_by_dots(const MatvecJob& job) {
  constexpr int kMostRows = 4;
  with_stored_floats(job.type, [&]<class Stored>(Stored) {
    for (int64_t column = 0; column < job.columns; column += kMatvecGroup) {
      for (int64_t row = 0; row < job.rows; row += kMostRows) {
        with_constant<kMostRows>(job.rows - row, [&](auto rows) {
          constexpr int kRows = decltype(rows)::value;
          constexpr int kColumns = (kRows + 1) * kMatvecGroup < kRegisters ? kMatvecGroup : kMatvecGroup / 2;
          for (int part = 0; part < kMatvecGroup; part += kColumns)
            dots_tile<Stored, kRows, kColumns>(job, row, column + part);
        });
      }
    }
  });
}

// Adds the products of `Steps` inputs, from `k` on, to one row of sums in L1.
template <class Stored, int Steps>
inline void add_scaled_weights(const MatvecJob& job, int64_t row, int64_t k) {
  using Weight = Stored::Element;
  const Weight* weights[Steps];
  Floats inputs[Steps];
  unroll<Steps>([&](int i) {
    weights[i] = static_cast<const Weight*>(job.weights) + (k + i) * job.weight_stride;
    inputs[i] = splat<Floats>(job.input[row * job.input_stride + k + i]);
  });
  float* const sums = job.sums + row * job.sums_stride;
  const int64_t ahead = kMatvecLookAhead * kMatvecGroup * job.weight_stride * int64_t{sizeof(Weight)};
  along_weights<Stored>(
      job.columns, [&](int64_t c) { unroll<Steps>([&](int i) { prefetch<Fetch::far>(weights[i] + c, ahead); }); },
      [&](auto access, int64_t c) {
        Floats products = inputs[0] * Stored::read(access, weights[0] + c);
        unroll<Steps - 1>(
            [&](int i) { products = fma(inputs[i + 1], Stored::read(access, weights[i + 1] + c), products); });
        store(sums + c, load<Floats>(sums + c) + products);
      });
}

[[gnu::flatten]] inline void matvec_by_columns(const MatvecJob& shared) {
  const MatvecJob job = shared;
  for (int64_t row = 0; row < job.rows; ++row) {
    for (int64_t c = 0; c < job.columns; c += kLanes<float>) store(job.sums + row * job.sums_stride + c, Floats{});
  }
  with_stored_floats(job.type, [&]<class Stored>(Stored) {
    int64_t k = 0;
    for (; k + kMatvecGroup <= job.depth; k += kMatvecGroup) {
      for (int64_t row = 0; row < job.rows; ++row) add_scaled_weights<Stored, kMatvecGroup>(job, row, k);
    }
    for (; k < job.depth; ++k) {
      for (int64_t row = 0; row < job.rows; ++row) add_scaled_weights<Stored, 1>(job, row, k);
    }
  });
}

}  // namespace torch_ext::TORCH_EXT_TARGET
