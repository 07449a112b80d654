// Winograd's transforms spread the rounding error of a tile's largest input over all of its outputs.
// This finds the tiles in which that would swamp an output whose own window holds nothing as large.
#pragma once

#include "kernels/jobs.h"
#include "simd/math.h"
#include "simd/shuffle.h"

namespace torch_ext::TORCH_EXT_TARGET {

// How many times larger than a window's largest magnitude the tile's may be. The error grows in proportion.
inline constexpr int kLargestSpread = 32;

// The lanes of the result hold the largest magnitudes of `count` values. A NaN is passed over.
template <class T>
inline Vec<T> run_peaks(const T* values, int64_t count) {
  using V = Vec<T>;
  constexpr int kWidth = kLanes<T>;
  if (count < kWidth) return max(abs(load_first<V>(values, count)), V{});
  V high[2] = {};
  V low[2] = {};
  const auto take = [&](int chain, int64_t index) {
    const V x = in_register(load<V>(values + index));
    high[chain] = max(x, high[chain]);
    low[chain] = min(x, low[chain]);
  };
  int64_t i = 0;
  for (; i + 2 * kWidth <= count; i += 2 * kWidth) unroll<2>([&](int chain) { take(chain, i + chain * kWidth); });
  if (i + kWidth < count) take(0, i);
  if (i < count) take(1, count - kWidth);
  return max(max(high[0], high[1]), -min(low[0], low[1]));
}

template <class T>
[[gnu::flatten]] void find_outliers(const OutlierJob<T>& shared) {
  using V = Vec<T>;
  const OutlierJob<T> job = shared;
  const auto peaks = [&](const T* corner, int64_t rows, int64_t pixels) {
    const bool adjoining = job.channels == job.pixel_stride;
    V largest{};
    for (int64_t y = 0; y < rows; ++y) {
      for (int64_t x = 0; x < (adjoining ? 1 : pixels); ++x) {
        const T* run = corner + y * job.row_stride + x * job.pixel_stride;
        largest = max(largest, run_peaks(run, (adjoining ? pixels : 1) * job.channels));
      }
    }
    return largest;
  };
  // A few values from the middle of a window nearly always settle it.
  constexpr int64_t kGlance = int64_t{2} * kLanes<T>;
  const int64_t middle = job.down.taps / 2 * job.row_stride + job.across.taps / 2 * job.pixel_stride;
  const int64_t glance = smaller(kGlance, job.channels);

  for (int64_t left = 0, tile = 0; left < job.width; left += job.across.output, ++tile) {
    const T* corner = job.input + left * job.across.stride * job.pixel_stride;
    const V least = splat<V>(largest_lane(peaks(corner, job.down.input, job.across.input)) / kLargestSpread);
    const auto suffices = [&](V magnitudes) { return any(bits_as<Ints>(magnitudes >= least)); };
    bool even = true;
    for (int64_t y = 0; y < job.down.output; ++y) {
      const T* window = corner + y * job.down.stride * job.row_stride;
      for (int64_t x = smaller(job.across.output, job.width - left); x > 0; --x) {
        if (!suffices(run_peaks(window + middle, glance))) [[unlikely]]
          even = even && suffices(peaks(window, job.down.taps, job.across.taps));
        window += job.across.stride * job.pixel_stride;
      }
    }
    job.spoiled[tile] = !even;
  }
}

}  // namespace torch_ext::TORCH_EXT_TARGET
