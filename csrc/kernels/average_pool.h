// Channels-last average pooling: each lane is a channel.
#pragma once

#include "kernels/pool_loops.h"

namespace torch_ext::TORCH_EXT_TARGET {

// How many of an output's taps the divisor counts. Taps that ceil_mode adds beyond the padding never count.
inline int64_t counted_taps(const Window& window, int64_t output, int64_t inside, const Averaging& averaging) {
  if (!averaging.count_padding) return inside;
  return smaller(window.taps, window.input + 2 * window.padding - output * window.stride);
}

template <class T>
[[gnu::flatten]] void average_pool(const PoolJob<T>& shared, const Averaging& shared_averaging) {
  using V = std::conditional_t<sizeof(T) == 1, Ints, Floats>;
  constexpr int kWidth = kLanes<float>;
  const PoolJob<T> job = shared;
  const Averaging averaging = shared_averaging;
  each_pooled_row(job, [&](const T* input, int64_t rows, int64_t output, int64_t y) {
    for (int64_t x = 0; x < job.horizontal.output; ++x, output += job.channels) {
      const Taps taps = taps_inside(job.horizontal, x);
      const int64_t divisor =
          counted_taps(job.vertical, y, rows, averaging) * counted_taps(job.horizontal, x, taps.count, averaging);
      const float factor = averaging.scale / static_cast<float>(divisor);
      const auto row_zero = static_cast<Element<V>>(taps.count * averaging.zero_point);
      each_channel_run<kWidth>(job.channels, [&](auto access, auto vectors, int64_t c) {
        // Rows are summed apart, so that a whole image's sum neither overflows nor loses its small terms.
        Tile<Floats, 1, decltype(vectors)::value> total;
        total.clear();
        for (int64_t row = 0; row < rows; ++row) {
          Tile<V, 1, decltype(vectors)::value> line;
          line.clear();
          const T* pixel = input + (row * job.horizontal.input + taps.first) * job.channels + c;
          for (int64_t tap = 0; tap < taps.count; ++tap, pixel += job.channels) {
            line.each([&](V& sum, auto, auto i) {
              if constexpr (sizeof(T) == 1) {
                sum += widen(access.template read<LaneBytes>(pixel + i * kWidth));
              } else {
                sum += access.template read<V>(pixel + i * kWidth);
              }
            });
          }
          total.each([&](Floats& sum, auto, auto i) { sum += convert<Floats>(line.at[0][i] - row_zero); });
        }
        total.each([&](Floats& sum, auto, auto i) {
          const int64_t offset = output + c + i * kWidth;
          if (averaging.bytes) {
            const Ints rounded = bits_as<Ints>(sum * factor + FloatBits<float>::kRounder);
            access.write(static_cast<uint8_t*>(averaging.output) + offset, narrow(rounded + averaging.zero_point));
          } else {
            access.write(static_cast<float*>(averaging.output) + offset, sum * factor);
          }
        });
      });
    }
  });
}

}  // namespace torch_ext::TORCH_EXT_TARGET
