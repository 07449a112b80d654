// A vector times the rows of a matrix, which is read once, where it lies.
#pragma once

#include "kernels/access.h"
#include "kernels/row_jobs.h"
#include "simd/math.h"
#include "simd/shuffle.h"

namespace torch_ext::TORCH_EXT_TARGET {

template <class T>
[[gnu::flatten]] void row_dots(const DotsJob<T>& shared) {
  using V = Vec<T>;
  constexpr int kRows = 8;                     // streams of memory, and chains of multiplies
  constexpr int64_t kBlock = 256 * kLanes<T>;  // bounds the rounding error of a long sum
  const DotsJob<T> job = shared;
  for (int64_t first = 0; first < job.rows; first += kRows) {
    const T* rows[kRows];
    unroll<kRows>([&](int r) { rows[r] = job.matrix + smaller(first + r, job.rows - 1) * job.stride; });
    T totals[kRows] = {};
    for (int64_t k = 0; k < job.depth;) {
      V sums[kRows] = {};
      const auto add = [&](auto access) {
        const V x = access.template read<V>(job.vector + k);
        unroll<kRows>([&](int r) { sums[r] = fma(x, access.template read<V>(rows[r] + k), sums[r]); });
      };
      const int64_t end = smaller(job.depth, k + kBlock);
      for (; k + kLanes<T> <= end; k += kLanes<T>) add(WholeVector{});
      if (k < end) add(PartialVector{end - k});
      k = end;
      unroll<kRows>([&](int r) { totals[r] += lane_sum(sums[r])[0]; });
    }
    unroll<kRows>([&](int r) { job.output[smaller(first + r, job.rows - 1)] = totals[r]; });
  }
}

}  // namespace torch_ext::TORCH_EXT_TARGET
