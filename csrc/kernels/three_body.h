// With D, E and S the row's sums of d, exp(d) and sin(d), the sum over pairs factorises: the row's own
// point gains D E, and a neighbour at distance d gains (sin d - exp d) D - d S.
#pragma once

#include "kernels/jobs.h"
#include "simd/math.h"
#include "simd/shuffle.h"

namespace torch_ext::TORCH_EXT_TARGET {

template <class T, class Index>
[[gnu::flatten]] void three_body(const ThreeBodyJob<T, Index>& shared) {
  using V = Vec<T>;
  constexpr int kWidth = kLanes<T>;
  const ThreeBodyJob<T, Index> job = shared;
  for (int64_t row = 0; row < job.rows.size(); ++row) {
    const int64_t count = job.row_starts[row + 1] - job.row_starts[row];
    const Index* neighbors = job.neighbors + job.row_starts[row];
    T* terms = job.entry_terms + (job.row_starts[row] - job.row_starts[0]);
    V distance_sum{};
    V exp_sum{};
    V sin_sum{};
    for (int64_t i = 0; i < count; i += kWidth) {
      const int64_t lanes = smaller(kWidth, count - i);
      const auto used = lane_indices<V>() < static_cast<T>(lanes);
      Index spare[kWidth];  // the last entries, then point 0
      if (lanes < kWidth) {
        for (int lane = 0; lane < kWidth; ++lane) spare[lane] = lane < lanes ? neighbors[i + lane] : 0;
      }
      const V d = used ? job.x[job.rows.begin + row] - gather(job.x, lanes < kWidth ? spare : neighbors + i) : V{};
      const V exp_d = used ? exp(d) : V{};
      const V sin_d = sin(d);
      distance_sum += d;
      exp_sum += exp_d;
      sin_sum += sin_d;
      store(job.distances + i, d);
      store(terms + i, sin_d - exp_d);
    }
    distance_sum = lane_sum(distance_sum);
    sin_sum = lane_sum(sin_sum);
    job.row_terms[row] = distance_sum[0] * lane_sum(exp_sum)[0];
    // The next row overwrites the lanes past this one's end.
    for (int64_t i = 0; i < count; i += kWidth) {
      store(terms + i, load<V>(terms + i) * distance_sum - load<V>(job.distances + i) * sin_sum);
    }
  }
}

}  // namespace torch_ext::TORCH_EXT_TARGET
