// A few rows times a matrix of weights, which is read once, where it lies, and widened in registers. Memory bandwidth
// binds. No sum depends on how many rows or columns a job has.
#pragma once

#include "kernels/access.h"
#include "kernels/row_jobs.h"
#include "kernels/tile.h"
#include "simd/shuffle.h"

namespace torch_ext::TORCH_EXT_TARGET {

// Rows of weights that are read side by side. They lie far apart, so that each is a long stream of its own for the
// hardware's prefetcher: on Zen 3, that reads twice as fast as adjacent rows do.
inline constexpr int kMatvecStreams = 4;
inline constexpr int64_t kMatvecLookAhead = 256;  // bytes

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
      const auto* input = static_cast<const typename Stored::Element*>(job.input) + row * job.input_stride;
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

template <class V, int Rows, int Columns>
inline void store_lane_sums(Tile<V, Rows, Columns>& tile, Element<V>* sums, int64_t row_stride, int64_t apart) {
  unroll<Rows>([&](int r) {
    // Shuffles inside 16 bytes come first, since they cost least. The order does not depend on Columns.
    V four[4];
    unroll<4>([&](int c) { four[c] = tile.at[r][c % Columns]; });
    transpose_chunks<4, 1, 1>(four);
    V own = (four[0] + four[1]) + (four[2] + four[3]);
    each_constant<__builtin_ctz(kLanesOf<V> / 4)>(
        [&](auto i) { own += shuffle<partner<4 << decltype(i)::value>>(own, own); });
    unroll<Columns>([&](int c) { sums[r * row_stride + c * apart] = own[c]; });
  });
}

// Calls visit(a tile's rows, its columns, its first row, the range of its first column, the distance to its next).
inline void each_dots_tile(int64_t rows, int64_t columns, auto visit) {
  constexpr int kMostRows = 4;
  const int64_t apart = ceil_div(columns, kMatvecStreams);
  const int64_t block = rows <= 2 ? apart : 4;  // columns of each stream, which later rows find in the cache
  for (int64_t column = 0; column < apart; column += block) {
    const int64_t end = smaller(apart, column + block);
    for (int64_t row = 0; row < rows; row += kMostRows) {
      with_constant<kMostRows>(rows - row, [&](auto height) {
        constexpr int kColumns =
            (decltype(height)::value + 1) * kMatvecStreams < kRegisters ? kMatvecStreams : kMatvecStreams / 2;
        for (int part = 0; part < kMatvecStreams; part += kColumns)
          visit(height, std::integral_constant<int, kColumns>{}, row, Range{column + part * apart, end + part * apart},
                apart);
      });
    }
  }
}

template <class Stored, int Rows, int Columns>
[[gnu::flatten, gnu::noinline]] void dots_tiles(const MatvecJob& shared, int64_t row, Range columns, int64_t apart) {
  using Weight = typename Stored::Element;
  const MatvecJob job = shared;
  const float* inputs[Rows];
  unroll<Rows>([&](int r) { inputs[r] = job.input + (row + r) * job.input_stride; });
  for (int64_t column = columns.begin; column < columns.end; ++column) {
    const Weight* weights[Columns];
    unroll<Columns>([&](int c) {
      const int64_t own = smaller(column + c * apart, job.columns - 1);
      weights[c] = static_cast<const Weight*>(job.weights) + own * job.weight_stride;
    });
    Tile<Floats, Rows, Columns> tile;
    tile.clear();
    along_weights<Stored>(
        job.depth, [&](int64_t k) { unroll<Columns>([&](int c) { prefetch(weights[c] + k, kMatvecLookAhead); }); },
        [&](auto access, int64_t k) {
          Floats widened[Columns];
          unroll<Columns>([&](int c) { widened[c] = Stored::read(access, weights[c] + k); });
          unroll<Rows>([&](int r) {
            const Floats x = read(access, inputs[r] + k);
            unroll<Columns>([&](int c) { tile.at[r][c] = add_product(tile.at[r][c], x, widened[c]); });
          });
        });
    store_lane_sums(tile, job.sums + row * job.sums_stride + column, job.sums_stride, apart);
  }
}

inline void matvec_by_dots(const MatvecJob& job) {
  with_stored_floats(job.type, [&]<class Stored>(Stored) {
    each_dots_tile(job.rows, job.columns, [&](auto rows, auto columns, int64_t row, Range range, int64_t apart) {
      dots_tiles<Stored, decltype(rows)::value, decltype(columns)::value>(job, row, range, apart);
    });
  });
}

// Adds the products of `Steps` inputs, from `k` on and `apart` from each other, to one row of sums in L1.
template <class Stored, int Steps>
inline void add_scaled_weights(const MatvecJob& job, int64_t row, int64_t k, int64_t apart) {
  using Weight = typename Stored::Element;
  const Weight* weights[Steps];
  Floats inputs[Steps];
  unroll<Steps>([&](int i) {
    weights[i] = static_cast<const Weight*>(job.weights) + (k + i * apart) * job.weight_stride;
    inputs[i] = splat<Floats>(job.input[row * job.input_stride + k + i * apart]);
  });
  float* const sums = job.sums + row * job.sums_stride;
  const int64_t ahead = job.weight_stride * int64_t{sizeof(Weight)};  // a stream ends with its row
  along_weights<Stored>(
      job.columns, [&](int64_t c) { unroll<Steps>([&](int i) { prefetch(weights[i] + c, ahead); }); },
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
    const int64_t apart = job.depth / kMatvecStreams;
    for (int64_t k = 0; k < apart; ++k) {
      for (int64_t row = 0; row < job.rows; ++row) add_scaled_weights<Stored, kMatvecStreams>(job, row, k, apart);
    }
    for (int64_t k = apart * kMatvecStreams; k < job.depth; ++k) {
      for (int64_t row = 0; row < job.rows; ++row) add_scaled_weights<Stored, 1>(job, row, k, 0);
    }
  });
}

}  // namespace torch_ext::TORCH_EXT_TARGET
