// The loops that max and average pooling share.
#pragma once

#include "kernels/epilogue.h"

namespace torch_ext::TORCH_EXT_TARGET {

// The taps of one output that lie inside the image: `count` of them, from input index `first`.
struct Taps {
  int64_t first;
  int64_t count;
};

inline Taps taps_inside(const Window& window, int64_t output) {
  const int64_t origin = output * window.stride - window.padding;
  if (origin >= 0 && origin + (window.taps - 1) * window.dilation < window.input) [[likely]]
    return {origin, window.taps};
  const Range taps = indices_inside(origin, window.dilation, window.taps, window.input);
  return {taps.size() == 0 ? 0 : origin + taps.begin * window.dilation, taps.size()};
}

// Calls visit(first input row, number of input rows, output offset, index in its image) for each row of the job.
template <class T, class Visit>
inline void each_pooled_row(const PoolJob<T>& job, Visit&& visit) {
  int64_t image = job.rows.begin / job.vertical.output;
  int64_t y = job.rows.begin % job.vertical.output;
  for (int64_t row = job.rows.begin; row < job.rows.end; ++row) {
    const Taps taps = taps_inside(job.vertical, y);
    visit(job.input + (image * job.vertical.input + taps.first) * job.horizontal.input * job.input_stride, taps.count,
          row * job.horizontal.output * job.output_stride, y);
    if (++y == job.vertical.output) {
      y = 0;
      ++image;
    }
  }
}

// Calls visit(access, number of vectors, first channel) over a pixel. Four vectors hide each other's latency.
template <int Lanes, class Visit>
inline void each_channel_run(int64_t channels, Visit&& visit) {
  constexpr int64_t kRun = int64_t{4} * Lanes;
  int64_t c = 0;
  for (; c + kRun <= channels; c += kRun) visit(WholeVector{}, std::integral_constant<int, 4>{}, c);
  for (; c + Lanes <= channels; c += Lanes) visit(WholeVector{}, std::integral_constant<int, 1>{}, c);
  if (c < channels) visit(PartialVector{channels - c}, std::integral_constant<int, 1>{}, c);
}

}  // namespace torch_ext::TORCH_EXT_TARGET
