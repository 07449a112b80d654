// Softmax block by block, for attention. A NaN passes the maximum, and spoils the sum.
#pragma once

#include "kernels/softmax.h"

namespace torch_ext::TORCH_EXT_TARGET {

template <Mask Kind>
inline Floats masked(const ScoresJob& job, Floats scores, auto access, int64_t row, int64_t key) {
  const int64_t at = row * job.mask_stride + key;
  if constexpr (Kind == Mask::booleans) {
    const Ints is_set = widen(access.template read<LaneBytes>(static_cast<const uint8_t*>(job.mask) + at)) != 0;
    const Floats hidden = splat<Floats>(kHidden);
    return job.booleans_hide ? (is_set ? hidden : scores) : (is_set ? scores : scores + hidden);
  } else if constexpr (Kind == Mask::floats) {
    return scores + read(access, static_cast<const float*>(job.mask) + at);
  } else {
    return scores;
  }
}

// Several rows share their reductions across lanes, and hide the latency of each other's.
template <Mask Kind, int Rows>
inline void weigh_some_scores(const ScoresJob& job, int64_t first) {
  constexpr int64_t kWidth = kLanes<float>;
  const Floats hidden = splat<Floats>(kHidden);
  const auto scores = [&](int row) { return job.scores + (first + row) * job.stride; };
  const auto visible = [&](int row) { return bounded(job.visible + first + row, 0, job.keys); };

  Floats peaks[Rows];
  unroll<Rows>([&](int row) { peaks[row] = splat<Floats>(job.peaks[first + row]); });
  const auto note = [&]<class Access>(Access access, int row, int64_t key) {
    const Floats score =
        access.inside(masked<Kind>(job, load<Floats>(scores(row) + key), access, first + row, key), hidden);
    if (Kind != Mask::none || std::is_same_v<Access, PartialVector>) store(scores(row) + key, score);
    peaks[row] = max(score, peaks[row]);
  };
  const int64_t whole = visible(0) / kWidth * kWidth, end = round_up(visible(Rows - 1), kWidth);
  for (int64_t key = 0; key < whole; key += kWidth) unroll<Rows>([&](int row) { note(WholeVector{}, row, key); });
  for (int64_t key = whole; key < end; key += kWidth)
    unroll<Rows>([&](int row) { note(PartialVector{bounded(visible(row) - key, 0, kWidth)}, row, key); });
  const Floats peak = lane_maxima(peaks);
  const Floats origin = peak == hidden ? Floats{} : peak;

  Floats totals[Rows] = {};
  for (int64_t key = 0; key < end; key += kWidth) {
    unroll<Rows>([&](int row) {
      const Floats weight = exp_of_negative(load<Floats>(scores(row) + key) - origin[row]);
      store(scores(row) + key, weight);
      totals[row] += weight;
    });
  }
  for (int64_t key = end; key < job.keys; key += kWidth)
    unroll<Rows>([&](int row) { store(scores(row) + key, Floats{}); });

  const PartialVector own{Rows};
  const Floats fading = exp_of_negative(own.inside(read(own, job.peaks + first) - origin, Floats{}));
  own.write(job.totals + first, read(own, job.totals + first) * fading + lane_sums(totals));
  own.write(job.peaks + first, peak);
  for (int64_t c = 0; c < job.sums_stride; c += kWidth) {
    unroll<Rows>([&](int row) {
      float* const sums = job.sums + (first + row) * job.sums_stride + c;
      store(sums, load<Floats>(sums) * fading[row]);
    });
  }
}

template <Mask Kind>
[[gnu::flatten, gnu::noinline]] void weigh_all_scores(const ScoresJob& shared) {
  constexpr int kRows = 4;
  const ScoresJob job = shared;
  int64_t first = 0;
  for (; first + kRows <= job.rows; first += kRows) weigh_some_scores<Kind, kRows>(job, first);
  for (; first < job.rows; ++first) weigh_some_scores<Kind, 1>(job, first);
}

inline void weigh_scores(const ScoresJob& job) {
  if (job.mask_type == Mask::booleans) return weigh_all_scores<Mask::booleans>(job);
  job.mask_type == Mask::floats ? weigh_all_scores<Mask::floats>(job) : weigh_all_scores<Mask::none>(job);
}

}  // namespace torch_ext::TORCH_EXT_TARGET
