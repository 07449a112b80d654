// Decides where a product had better skip the zeros of its input. The choice changes no value.
#pragma once

#include <algorithm>

#include "base/memory.h"
#include "ops/panels.h"

namespace torch_ext {

// The time of one nonzero input in the sparse kernel, in vector multiplies of the dense one. It is bound by
// the multiply's latency, and so is the same for any number of vectors.
struct SparseStepCost {
  double many_rows;
  double one_row;  // both kernels wait for memory, where short gaps save little
};

inline SparseStepCost sparse_step_cost(const Context& context) {
  // With 8 lanes a multiply is quicker, and one row reads four panels at once, which memory serves faster than one.
  if (context.products<Float32>().lanes == 8) return {13, 7};
  return {context.multiplies_wide() ? 15.0 : 11.0, 14};
}

inline constexpr double kSparseFetchCost = 80;      // more, shared by the rows, to bring the weights into L1
inline constexpr int64_t kShortestSparseRun = 32;   // elements; each run of a row ends in a mispredicted branch
inline constexpr int64_t kFewestSparseVectors = 4;  // with fewer, finding the zeros costs more than it saves
inline constexpr int64_t kFewestSparseRows = 16;    // with fewer, either kernel waits for nearly all the weights

// Above this share of nonzeros, paired products are faster than skipping.
inline constexpr float kLeastPairedDensity = 0.5F;

// The share of a product's input that is not zero, from pieces of rows that are spread over all of it.
inline double sampled_density(const GemmJob<Float32>& job) {
  constexpr int64_t kPieces = 12;
  int64_t nonzero = 0;
  for (int64_t piece = 0; piece < kPieces; ++piece) {
    const int64_t row = (2 * piece + 1) * job.rows / (2 * kPieces);
    const int64_t start = piece * 5 % kPieces * (job.run_length - kShortestSparseRun) / (kPieces - 1);
    const float* first = job.input + job.input_rows[row] + job.runs[piece % job.run_count] + start;
    nonzero += std::count_if(first, first + kShortestSparseRun, [](float value) { return value != 0; });
  }
  return static_cast<double>(nonzero) / (kPieces * kShortestSparseRun);
}

// The fewest vectors of columns that the sparse kernel must take at once to be the faster one. Above
// kSparseVectors if it cannot be, or must not: zero times an infinite weight is a NaN. The dense kernel
// takes `dense_share` of its usual time, where it leaves out the padding.
template <class F, class Weights>
int64_t fewest_sparse_vectors(const Context& context, const GemmJob<F>& job, int64_t vectors, const Weights& weights,
                              double dense_share) {
  if constexpr (std::is_same_v<F, Float32>) {
    if (context.target->common->sparse_gemm != nullptr && weights.known_finite() &&
        (job.rows >= kFewestSparseRows || job.rows == 1) && job.run_length >= kShortestSparseRun &&
        vectors >= kFewestSparseVectors) {
      const SparseStepCost cost = sparse_step_cost(context);
      const double step_cost =
          job.rows == 1 ? cost.one_row : cost.many_rows + kSparseFetchCost / static_cast<double>(job.rows);
      const int64_t fewest =
          larger(kFewestSparseVectors, static_cast<int64_t>(sampled_density(job) * step_cost / dense_share) + 1);
      if (fewest <= smaller(vectors, kSparseVectors)) return fewest;
    }
  }
  return kSparseVectors + 1;
}

// How many the calling thread has run. They change no value, so only this can tell a test that they do run.
inline thread_local int64_t sparse_products = 0;

inline void multiply_sparse(const Context& context, const GemmJob<Float32>& job, int64_t panels, int64_t panel_stride) {
  ++sparse_products;
  const Scratch<float> partial_sums(job.rows * job.sums_stride);
  multiply_in_chunks(context, job, [&](const GemmJob<Float32>& chunk) {
    context.target->common->sparse_gemm({chunk, panels, panel_stride, partial_sums.data()});
  });
}

}  // namespace torch_ext
