// A panel is the columns of a weight matrix that one register tile covers.
#pragma once

#include "ops/context.h"

namespace torch_ext {

// Cuts columns into panels of nearly equal width, in whole vectors.
class Panels {
 public:
  // With `even`, two threads can take as many each, if that leaves a panel two vectors. It changes no bit.
  template <class F>
  Panels(const ProductKernels<F>& kernels, int64_t columns, bool even = false)
      : columns_(columns),
        lanes_(kernels.lanes),
        vectors_(ceil_div(columns, lanes_)),
        count_(count_for(ceil_div(vectors_, kernels.panel_vectors), even)),
        narrow_(vectors_ / larger(count_, 1)),
        wide_panels_(vectors_ - narrow_ * count_) {}

  int64_t count() const { return count_; }
  int64_t padded_columns() const { return vectors_ * lanes_; }
  int64_t widest() const { return width(0); }
  int64_t width(int64_t panel) const { return (narrow_ + (panel < wide_panels_ ? 1 : 0)) * lanes_; }
  Range columns(int64_t panel) const {
    const int64_t begin = (panel * narrow_ + smaller(panel, wide_panels_)) * lanes_;
    return {begin, smaller(columns_, begin + width(panel))};
  }

 private:
  int64_t count_for(int64_t fewest, bool even) const {
    return even && 2 * round_up(fewest, 2) <= vectors_ ? round_up(fewest, 2) : fewest;
  }

  int64_t columns_, lanes_, vectors_, count_;
  int64_t narrow_, wide_panels_;  // the first panels have one vector more than `narrow_`
};

// Units of depth that are summed at a time. It keeps a chunk of weights near the core while all rows
// pass over it, and bounds the rounding error of long sums. It is fixed for a CPU, so blocking changes no bit.
inline constexpr int64_t kChunkDepth = 256;

// Pairs need their weights in L1, and a Xeon gains 2 to 3% from that. AVX2's narrow panels fit it with a longer chunk.
inline int64_t chunk_depth(const Context& context, bool paired = false) {
  if (paired || context.runs_on_xeon()) return kChunkDepth / 2;
  return context.products<Float32>().lanes == 8 ? 3 * kChunkDepth / 2 : kChunkDepth;
}

// Runs a job of any depth in chunks. job.sums must have room for partial sums.
template <class F, class Kernel>
void multiply_in_chunks(const Context& context, const GemmJob<F>& job, const Kernel& kernel, bool paired = false) {
  constexpr bool kRounded = std::is_same_v<F, Rounded>;  // its runs are never cut
  const int64_t longest = chunk_depth(context, paired);
  const int64_t run_depth = job.run_length / F::kUnit;
  if (job.run_count * run_depth <= longest) return kernel(job);

  const int64_t run_groups = ceil_div(job.run_count, larger(1, longest / run_depth));
  const int64_t run_parts = kRounded ? 1 : ceil_div(run_depth, longest);
  GemmJob<F> chunk = job;
  for (int64_t group = 0; group < run_groups; ++group) {
    const Range runs = even_part(job.run_count, run_groups, group);
    for (int64_t part = 0; part < run_parts; ++part) {
      Range depth = even_part(run_depth, run_parts, part);
      constexpr int64_t kPeriod = F::kUnit == 1 ? FloatPairs::kPeriod : kPairPeriod;
      if (paired) depth = {round_up(depth.begin, kPeriod), smaller(run_depth, round_up(depth.end, kPeriod))};
      const bool last = group + 1 == run_groups && part + 1 == run_parts;
      const int64_t units = depth.size() + (kRounded ? Rounded::kLeadingUnits : 0);
      const auto* next = last ? nullptr : chunk.weights + runs.size() * units * job.weight_stride;
      chunk.input = job.input + depth.begin * F::kUnit;
      chunk.depth_before = depth.begin;
      chunk.runs = job.runs + runs.begin;
      chunk.run_count = runs.size();
      chunk.run_length = depth.size() * F::kUnit;
      chunk.upcoming = last ? job.upcoming : next;
      if (job.upcoming_bytes != 0)  // each chunk fetches its share of them
        chunk.upcoming =
            static_cast<const std::byte*>(job.upcoming) + (chunk.weights - job.weights) * job.upcoming_bytes;
      chunk.epilogue = last ? job.epilogue : nullptr;
      chunk.cold_output = last && job.cold_output;
      kernel(chunk);
      chunk.weights = next;
      chunk.add_sums = true;
    }
  }
}

// The same, on the best kernel for the job. Integer sums are exact, so the choice changes no bit.
template <class F>
void multiply_panel(const Context& context, const GemmJob<F>& job) {
  if constexpr (std::is_same_v<F, Bfloat16Pairs>) {
    context.products<F>().gemm(job);
  } else {
    if constexpr (std::is_same_v<F, ByteQuads>) {
      constexpr int64_t kFewestRows = 8, kLeastDepth = 64;  // less leaves a matrix register mostly empty
      const MatrixKernels* const matrix = context.target->matrix;
      if (matrix != nullptr && job.rows >= kFewestRows && job.run_count * job.run_length >= kLeastDepth)
        return matrix->quads(job);
    }
    multiply_in_chunks(context, job, context.products<F>().gemm);
  }
}

}  // namespace torch_ext
