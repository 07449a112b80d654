// The matrix product for input that is largely zeros, as it is after a ReLU. It leaves their multiplies out,
// and sums the rest in gemm's order, so with finite weights the two give the same values.
#pragma once

#include "kernels/epilogue.h"

namespace torch_ext::TORCH_EXT_TARGET {

// Rows have their zeros in different places, so a tile is one row. Each multiply then loads its own weight,
// from a block of depth that stays in L1 while all rows pass over it.
inline constexpr int64_t kSparseDepth = 64;  // the bits of a word

// Bit k is set unless values[k] is zero, for k below `count`.
inline uint64_t nonzero_bits(const float* values, int64_t count) {
  uint64_t bits = 0;
  if (count == kSparseDepth) [[likely]] {
    unroll<kSparseDepth / kLanes<float>>(
        [&](int i) { bits |= nonzero_lanes(load<Floats>(values + i * kLanes<float>)) << (i * kLanes<float>); });
    return bits;
  }
  int64_t k = 0;
  for (; k + kLanes<float> <= count; k += kLanes<float>) bits |= nonzero_lanes(load<Floats>(values + k)) << k;
  if (k < count) bits |= nonzero_lanes(load_first<Floats>(values + k, count - k)) << k;
  return bits;
}

// `depth` elements of each row, from `offset` on.
struct SparseBlock {
  int64_t offset;
  int64_t depth;
  const float* weights;
  const float* upcoming;  // weights to fetch meanwhile
  bool first, last;
};

template <int Panels, int Cols>
[[gnu::flatten, gnu::noinline]] void sparse_block(const SparseGemmJob& job, const SparseBlock block) {
  constexpr int kWidth = kLanes<float>;
  constexpr int64_t kLine = 64 / sizeof(float);
  constexpr int kRowsAhead = 2;
  const GemmJob<Float32> product = job.product;
  const int64_t panel_stride = job.panel_stride;
  const int64_t block_size = kSparseDepth * Cols * kWidth;
  // One row needs only the weights of its own nonzeros, which spares a linear layer much of its traffic.
  const int64_t fetched_per_row = product.rows == 1 ? 0 : round_up(ceil_div(block_size, product.rows), kLine);
  float* partial = job.partial_sums;
  for (int64_t row = 0; row < product.rows; ++row, partial += Panels * Cols * kWidth) {
    const float* input = product.input + product.input_rows[row] + block.offset;
    const float* ahead = product.input + product.input_rows[smaller(row + kRowsAhead, product.rows - 1)] + block.offset;
    unroll<kSparseDepth / kLine>([&](int line) { prefetch(ahead, line * 64); });
    if (block.last && product.cold_output && row + kRowsAhead < product.rows) {
      prefetch_place(*product.epilogue, {product.output_rows + row + kRowsAhead, 1, product.channel, product.columns});
    }
    for (int64_t i = row * fetched_per_row; i < smaller((row + 1) * fetched_per_row, block_size); i += kLine) {
      unroll<Panels>([&](int panel) { prefetch<Fetch::far>(block.upcoming, (panel * panel_stride + i) * 4); });
    }

    Tile<Floats, 1, Panels * Cols> tile;
    tile.each([&](Floats& sum, int, int col) { sum = block.first ? Floats{} : load<Floats>(partial + col * kWidth); });
    for (uint64_t bits = nonzero_bits(input, block.depth); bits != 0; bits &= bits - 1) {
      const int64_t k = __builtin_ctzll(bits);
      const Floats x = splat<Floats>(input[k]);
      const float* weights = block.weights + k * Cols * kWidth;
      tile.each([&](Floats& sum, int, int col) {
        sum = fma(x, load<Floats>(weights + col / Cols * panel_stride + col % Cols * kWidth), sum);
      });
    }

    float* sums = block.last ? product.sums + row * product.sums_stride : partial;
    if (block.last && product.add_sums)
      tile.each([&](Floats& sum, int, int col) { sum += load<Floats>(sums + col * kWidth); });
    if (block.last && product.epilogue != nullptr) {
      finish(tile, *product.epilogue, {product.output_rows + row, 1, product.channel, product.columns});
    } else {
      tile.each([&](Floats& sum, int, int col) { store(sums + col * kWidth, sum); });
    }
  }
}

template <int PanelVectors, std::same_as<float> Float>
void sparse_gemm(const SparseGemmJob& job) {
  const GemmJob<Float32>& product = job.product;
  const float* weights = product.weights;
  for (int64_t run = 0; run < product.run_count; ++run) {
    for (int64_t k = 0; k < product.run_length; k += kSparseDepth) {
      const int64_t depth = smaller(kSparseDepth, product.run_length - k);
      const bool last = run + 1 == product.run_count && k + depth == product.run_length;
      const float* next = weights + depth * product.weight_stride;
      const SparseBlock block{
          product.runs[run] + k, depth, weights, last ? static_cast<const float*>(product.upcoming) : next,
          run == 0 && k == 0,    last};
      with_constant<kSparseVectors / PanelVectors>(job.panels, [&](auto panels) {
        with_constant<PanelVectors>(product.weight_stride / kLanes<float>, [&](auto vectors) {
          sparse_block<decltype(panels)::value, decltype(vectors)::value>(job, block);
        });
      });
      weights = next;
    }
  }
}

}  // namespace torch_ext::TORCH_EXT_TARGET
